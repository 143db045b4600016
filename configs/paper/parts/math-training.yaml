# A stage that trains on Table 2's data.
command: train
data:
  train: !input data
  eval: !input validation
  columns: {prompt: prompt, response: target}
  system_prompt: &boxing 'Please reason step by step, and put your final answer within \boxed{}.'
  replace_system_prompt: true  # The rows' own system prompts differ from the benchmarks'.
  max_length: 10240
validation:
  held_out:
    data: !input validation
    kind: math
    system_prompt: *boxing
    replace_system_prompt: true
    max_new_tokens: 10240
train: {epochs: 10, batch_size: 256, eval_every: 156}  # evaluates about once per epoch
optimizer: {warmup_steps: 10, final_rate_ratio: 0.1, weight_decay: 0.1, clip_norm: 1}
export: {checkpoint: best}
