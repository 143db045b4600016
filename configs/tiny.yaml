# Distills a tiny bundled teacher into a randomly initialized student. It needs no network.
output_dir: runs/tiny
student: {model: configs/examples/tiny-student, init: random}
teacher: {model: configs/examples/tiny-teacher}
objective: {name: hpd}
data:
  train: configs/examples/questions.jsonl
  eval_share: 0.1
train: {steps: 200, batch_size: 16, log_every: 20, eval_every: 100, microbatch_tokens: 64}
optimizer: {learning_rate: 5e-3}
