# MiMo-V2-Flash's pipeline: fine-tunes a model, trains a teacher for each domain with RL, then
# distills all the teachers into one student.
output_dir: runs/mimo
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # the base model has no chat template
  data: [configs/examples/questions.jsonl]
  math: configs/examples/math.jsonl
  capitals: configs/examples/capitals.jsonl
common:
  command: train
  data: {eval_share: 0.1}
  rollout: {max_new_tokens: 24, samples_per_prompt: 4}
  train: {steps: 16, batch_size: 8, microbatch_tokens: 320}
  optimizer: {learning_rate: 1e-5, warmup_steps: 2}
stages:
  sft:
    student: {model: !input student, tokenizer: !input tokenizer}
    objective: {name: sft}
    data: {train: !input data}
    optimizer: {learning_rate: 3e-4}
  grpo:
    student: {model: !from sft}
    objective: {name: grpo}
    grid:
      domain:
        math: {data: {train: !input math}, reward: {name: math}}
        capitals: {data: {train: !input capitals}, reward: {name: exact}}
  mopd:
    student: {model: !from sft}
    teachers:
      math: {model: !from grpo/domain=math}
      capitals: {model: !from grpo/domain=capitals}
    objective: {name: mopd}
    rewards: {math: {name: math}, capitals: {name: exact}}
    data:
      train:
        - {path: !input math, name: math}
        - {path: !input capitals, name: capitals}
