# Table 4 of the HPD paper: distillation on the teacher's code completions. See docs/paper.md.
base: parts/inputs.yaml
output_dir: runs/paper/table4
inputs:
  deepseek_teacher: deepseek-ai/deepseek-coder-6.7b-instruct
  deepseek_student: deepseek-ai/deepseek-coder-1.3b-instruct
  qwen_teacher: Qwen/Qwen2.5-Coder-7B-Instruct
  qwen_student: Qwen/Qwen2.5-Coder-1.5B-Instruct
  prompts: nickrosh/Evol-Instruct-Code-80k-v1
common:
  benchmarks: {humaneval: {}, mbpp: {}}  # greedy decoding
stages:
  references:  # runs first, so that a missing sandbox is detected early
    command: evaluate
    grid:
      model:
        deepseek-teacher: {model: !input deepseek_teacher}
        deepseek: {model: !input deepseek_student}
        qwen-teacher: {model: !input qwen_teacher}
        qwen: {model: !input qwen_student}
  replies:
    base: parts/replies.yaml
    grid:
      model:
        deepseek: {model: !input deepseek_teacher}
        qwen: {model: !input qwen_teacher}
  offline:
    base: parts/chat-training.yaml
    teacher: {cache_dir: !input cache_dir, cache_max_gib: !input cache_max_gib}
    data: {train: !from replies}
    grid:
      model:
        deepseek:
          student: {model: !input deepseek_student}
          teacher: {model: !input deepseek_teacher}
        qwen:
          student: {model: !input qwen_student}
          teacher: {model: !input qwen_teacher}
      objective.name: [sft, kd, rkld, jsd, hpd]
      seed: !input seeds
  scores: {command: evaluate, model: !from offline}
tables:  # `published` lists the authors' results
  "Table 4: DeepSeek-Coder 6.7B to 1.3B":
    columns: &columns
      HumanEval: humaneval
      MBPP: mbpp
      Avg: [humaneval, mbpp]
    against: SFT
    rows:
      Teacher: {cells: references/model=deepseek-teacher, published: [76.20, 74.90, 75.55]}
      Untrained: {cells: references/model=deepseek, published: [62.80, 61.10, 61.95]}
      SFT: {cells: scores/model=deepseek/objective.name=sft, published: [61.00, 61.90, 61.45]}
      KD: {cells: scores/model=deepseek/objective.name=kd, published: [65.20, 64.00, 64.60]}
      RKLD: {cells: scores/model=deepseek/objective.name=rkld, published: [61.60, 61.60, 61.60]}
      JSD: {cells: scores/model=deepseek/objective.name=jsd, published: [67.10, 61.10, 64.10]}
      HPD: {cells: scores/model=deepseek/objective.name=hpd, published: [69.50, 63.20, 66.35]}
  "Table 4: Qwen2.5-Coder 7B to 1.5B":
    columns: *columns
    against: SFT
    rows:
      Teacher: {cells: references/model=qwen-teacher, published: [91.50, 82.30, 86.90]}
      Untrained: {cells: references/model=qwen, published: [71.30, 68.50, 69.90]}
      SFT: {cells: scores/model=qwen/objective.name=sft, published: [73.80, 67.70, 70.75]}
      KD: {cells: scores/model=qwen/objective.name=kd, published: [77.40, 67.50, 72.45]}
      RKLD: {cells: scores/model=qwen/objective.name=rkld, published: [76.80, 74.90, 75.85]}
      JSD: {cells: scores/model=qwen/objective.name=jsd, published: [77.40, 74.60, 76.00]}
      HPD: {cells: scores/model=qwen/objective.name=hpd, published: [79.30, 75.40, 77.35]}
