# Section 7.2 of the HPD paper: aligns a model with DPO, distills it into the base model on the
# original data, and repeats. For another round, add two stages like the last two.
output_dir: runs/self-distillation
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # the base model has no chat template
  data: [configs/examples/questions.jsonl]
  preferences: [configs/examples/preferences.jsonl]
common:
  command: train
  data: {eval_share: 0.1}
  train: {batch_size: 10, microbatch_tokens: 320}
  optimizer: {warmup_steps: 3}
stages:
  sft: &from-base
    student: {model: !input student, tokenizer: !input tokenizer}
    objective: {name: sft}
    data: {train: !input data}
    train: {steps: 24}
    optimizer: {learning_rate: 3e-4}
  dpo-0: &align
    student: {model: !from sft}
    objective: {name: dpo, beta: 0.1}
    data: {train: !input preferences}
    train: {epochs: 2}
    optimizer: {learning_rate: 1e-5}
  hpd-1: {<<: *from-base, objective: {name: hpd}, teacher: {model: !from dpo-0}}
  dpo-1: {<<: *align, student: {model: !from hpd-1}}
  hpd-2: {<<: *from-base, objective: {name: hpd}, teacher: {model: !from dpo-1}}
  dpo-2: {<<: *align, student: {model: !from hpd-2}}
