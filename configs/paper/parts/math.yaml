# The base recipe of Tables 2 and 5, the figures and the ablation. Trials with the same name are
# identical in all of them, so you can copy a trial's directory from one recipe to another.
base: inputs.yaml
inputs:
  qwen_teacher: wh-zhu/Qwen2.5-7B-PSFT-RL-DAPO-90  # the authors' teacher
  qwen_small: Qwen/Qwen2.5-1.5B-Instruct
  llama_base: meta-llama/Llama-3.1-8B
  llama_teacher: !from teacher-rl
  llama_small: meta-llama/Llama-3.2-1B-Instruct
  # A fixed date. The template defaults to today's, which causes teacher cache misses on later days.
  llama_template_args: {date_string: 26 Jul 2024}
  # The paper trains on 40k rows. We chose which rows, and the validation split.
  data: {path: Elliott/Openr1-Math-46k-8192, split: "train[:40000]"}
  validation: {path: Elliott/Openr1-Math-46k-8192, split: "train[-1000:]"}
  rl_data: {path: open-r1/DAPO-Math-17k-Processed, subset: all}  # DAPO-Math-17k, deduplicated
stages:
  teacher-sft:
    base: math-training.yaml
    student: {model: !input llama_base, tokenizer: !input llama_small}  # provides the chat template
    objective: {name: sft}
    data: {template_args: !input llama_template_args}
    optimizer: {learning_rate: 2e-5}  # our choice
  teacher-rl:  # DAPO with GPPO
    base: math-training.yaml
    student: {model: !from teacher-sft}
    objective:
      name: grpo
      clip_low: 0.2
      clip_high: 0.28
      keep_clipped_gradient: true
      skip_equal_rewards: true
      overlong_buffer: 2048
    reward: {name: math}
    data:
      train: !input rl_data
      eval: null
      columns: {response: null}
      template_args: !input llama_template_args
      max_length: 12288
    # The paper's 100 steps have 256 prompts each, in mini-batches of 32.
    rollout: {samples_per_prompt: 8, max_new_tokens: 10240, updates_per_batch: 8}
    train: {batch_size: 32, steps: 800, eval_every: 80}
    optimizer: {learning_rate: 1e-6, final_rate_ratio: 1}
  references:  # the teachers, and the students before training
    base: math-scores.yaml
    grid:
      model:
        qwen-teacher: {model: !input qwen_teacher}
        qwen-1.5b: {model: !input qwen_small}
        llama-teacher: {model: !input llama_teacher}
        llama-1b: {model: !input llama_small}
  offline:
    base: math-training.yaml
    teacher: {cache_dir: !input cache_dir, cache_max_gib: !input cache_max_gib}
    grid:
      model:
        qwen-1.5b:
          student: {model: !input qwen_small}
          teacher: {model: !input qwen_teacher}
          optimizer: {learning_rate: 1e-4}
        llama-1b:
          student: {model: !input llama_small}
          teacher: {model: !input llama_teacher}
          data: {template_args: !input llama_template_args}
          optimizer: {learning_rate: 8e-5}
      objective:
        sft: {objective: {name: sft}}
        hpd: {objective: {name: hpd}}
      seed: !input seeds
  scores:
    base: math-scores.yaml
    model: !from offline
