# Section 5.4 of the HPD paper: trains a student with HPD, then with on-policy distillation.
# To compare with an SFT initialization, add 'stages.offline.grid.objective.name=[sft, hpd]'.
output_dir: runs/hpd-opd
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  data: [configs/examples/questions.jsonl]
common:
  command: train
  teacher: {model: !input teacher}
  data: {train: !input data, eval_share: 0.08}
  train: {steps: 24, batch_size: 10, microbatch_tokens: 320}
  optimizer: {warmup_steps: 3}
stages:
  offline:
    student: {model: !input student}
    objective: {name: hpd}
    optimizer: {learning_rate: 3e-4}
  opd:
    student: {model: !from offline}
    objective: {name: opd}
    rollout: {max_new_tokens: 32, samples_per_prompt: 4}
    optimizer: {learning_rate: 4e-5}
