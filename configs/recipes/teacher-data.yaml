# Sequence-level distillation: fine-tunes the student on completions that the teacher generates.
output_dir: runs/teacher-data
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  prompts: configs/examples/prompts.jsonl
stages:
  replies:
    command: generate
    model: !input teacher
    prompts: !input prompts
    max_new_tokens: 64
    temperature: 0.7
  sft:
    command: train
    student: {model: !input student, tokenizer: !input teacher}
    objective: {name: sft}
    # Many completions exceed 64 tokens. They are trained on without an end-of-turn token.
    data: {train: !from replies, eval_share: 0.1, allow_truncation: true}
    train: {epochs: 2, batch_size: 10, microbatch_tokens: 320}
    optimizer: {learning_rate: 3e-4, warmup_steps: 3}
