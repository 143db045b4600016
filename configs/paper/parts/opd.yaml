# An on-policy distillation stage that starts from each model of the stage `offline`.
base: math-training.yaml
student: {model: !from offline}
teacher: {cache_dir: !input cache_dir}
objective: {name: opd}
rollout: {samples_per_prompt: 4, max_new_tokens: 8192}  # the length is our choice
train: {batch_size: 64, steps: 200, eval_every: 20}     # the step count is our choice
optimizer: {learning_rate: 3e-6, final_rate_ratio: 1}   # the constant schedule is our choice
grid:
  model:
    qwen-1.5b: {teacher: {model: !input qwen_teacher}}
    llama-1b:
      teacher: {model: !input llama_teacher}
      data: {template_args: !input llama_template_args}
