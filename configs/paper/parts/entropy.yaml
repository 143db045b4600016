# A stage that measures entropy at each position of the completions for the validation prompts.
# The teacher is one of the stage's trials, so that its curve appears in the same chart.
command: evaluate
benchmarks:
  held_out: {data: !input validation, kind: entropy, kl_teacher: !input qwen_teacher}
system_prompt: 'Please reason step by step, and put your final answer within \boxed{}.'
replace_system_prompt: true
max_new_tokens: 10240
grid:
  role:
    teacher: {model: !input qwen_teacher}
