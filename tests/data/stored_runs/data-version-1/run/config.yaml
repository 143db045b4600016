output_dir: run
seed: 0
dtype: auto
student:
  model: base
  revision: null
  tokenizer: null
  init: pretrained
lora: null
teacher: null
teachers:
  chat:
    model: base
    revision: null
    tokenizer: null
    init: pretrained
    system_prompt: null
    chat_template: teacher.jinja
    cache: false
    cache_dir: null
    cache_max_gib: 100.0
  math:
    model: base
    revision: null
    tokenizer: null
    init: pretrained
    system_prompt: null
    chat_template: teacher.jinja
    cache: false
    cache_dir: null
    cache_max_gib: 100.0
objective:
  name: hpd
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
  - path: rows.jsonl
    name: null
    weight: null
    columns: null
    split: null
    subset: null
    file: null
    revision: null
  - path: rows.tsv
    name: chat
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
  chat_template: student.jinja
  template_args: {}
  max_length: 96
  allow_truncation: false
  shuffle: true
validation: {}
train:
  steps: 4
  epochs: null
  batch_size: 6
  log_every: 1
  eval_every: 4
  saved_samples: 0
  microbatch_tokens: 256
  remat: null
  profile_step: null
  offload_teachers: null
optimizer:
  name: adamw
  learning_rate: 0.01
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
  every: 2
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
