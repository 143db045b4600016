# Section 7.1 of the HPD paper: trains a student with HPD, then aligns it with DPO.
# To compare with other initializations, add
# 'stages.offline.grid.objective.name=[sft, rkld, hpd]'.
output_dir: runs/hpd-dpo
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  data: [configs/examples/questions.jsonl]
  preferences: [configs/examples/preferences.jsonl]
common:
  command: train
  data: {eval_share: 0.1}
  train: {batch_size: 10, microbatch_tokens: 320}
  optimizer: {warmup_steps: 3}
stages:
  offline:
    student: {model: !input student}
    teacher: {model: !input teacher}
    objective: {name: hpd}
    data: {train: !input data}
    train: {steps: 24}
    optimizer: {learning_rate: 3e-4}
  dpo:
    student: {model: !from offline}
    objective: {name: dpo, beta: 0.1}
    data: {train: !input preferences}
    train: {epochs: 2}
    optimizer: {learning_rate: 1e-5}
