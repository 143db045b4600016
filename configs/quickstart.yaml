# Distills SmolLM2-360M-Instruct into the base SmolLM2-135M. It takes minutes on two CPU cores.
output_dir: runs/quickstart
student: {model: HuggingFaceTB/SmolLM2-135M}
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
objective: {name: hpd}
data:
  train: configs/examples/questions.jsonl
  eval_share: 0.08
train: {steps: 24, batch_size: 10, microbatch_tokens: 320}
optimizer: {learning_rate: 3e-4, warmup_steps: 3}
