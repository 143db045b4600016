# The base SmolLM2-135M trains on its own completions, with one teacher for each domain.
output_dir: runs/mopd
student: {model: HuggingFaceTB/SmolLM2-135M}
teachers:
  math: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
  chat: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: mopd}
rollout: {max_new_tokens: 32, samples_per_prompt: 4}
data:
  train: configs/examples/prompts.jsonl
  eval_share: 0.3
train: {steps: 24, batch_size: 8, eval_every: 8, microbatch_tokens: 320}
optimizer: {learning_rate: 4e-5, warmup_steps: 3}
