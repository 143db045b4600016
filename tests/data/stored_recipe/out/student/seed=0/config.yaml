output_dir: out/student/seed=0
seed: 0
dtype: auto
student:
  model: base
  revision: null
  tokenizer: null
  init: pretrained
lora: null
teacher: null
teachers: null
objective:
  name: sft
  student_sampling: true
  reinforce: true
  divergence: null
  beta: null
  temperature: 1.0
  sft_weight: 0.0
  alpha: 1.0
  ratio_low: 0.5
  ratio_high: 5.0
  clip_low: 0.2
  clip_high: 0.28
  keep_clipped_gradient: false
  kl_weight: 0.0
  skip_equal_rewards: false
  overlong_buffer: 0
  on_policy_fraction: null
  options: {}
rollout:
  max_new_tokens: 512
  samples_per_prompt: 4
  temperature: 1.0
  updates_per_batch: 1
  stop_tokens: []
  max_turns: 4
  tool_seconds: 10.0
  cache_gib: null
reward: null
rewards: null
tools: []
data:
  train:
  - path: train.jsonl
    name: null
    weight: null
    columns: null
    split: null
    subset: null
    file: null
    revision: null
  eval: null
  eval_share: 0.25
  columns:
    messages: null
    prompt: null
    response: null
    chosen: null
    rejected: null
    context: null
    text: null
    domain: null
    answer: null
    ignore: []
  system_prompt: null
  chat_template: null
  template_args: {}
  max_length: 2048
  allow_truncation: false
  shuffle: true
validation:
  mine:
    kind: exact
    samples: null
    max_new_tokens: 2
    temperature: null
    top_p: null
    system_prompt: null
    columns: null
    limit: null
    kl_teacher: null
    data:
      path: test.jsonl
      name: null
      weight: null
      columns: null
      split: null
      subset: null
      file: null
      revision: null
train:
  steps: 1
  epochs: null
  batch_size: 3
  log_every: 1
  eval_every: 100
  saved_samples: 0
  microbatch_tokens: null
  remat: null
  profile_step: null
  offload_teachers: null
optimizer:
  name: adamw
  learning_rate: 1e-05
  warmup_steps: null
  final_rate_ratio: 0.1
  weight_decay: 0.0
  clip_norm: 1.0
  options: {}
mesh:
  data: null
  fsdp: null
  tensor: null
checkpoint:
  every: null
  every_minutes: 15.0
  keep: 2
  best_metric: null
export:
  checkpoint: last
  dtype: float32
  adapter: false
distributed:
  coordinator: null
  num_processes: null
  process_id: null
