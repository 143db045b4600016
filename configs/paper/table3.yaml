# Table 3 of the HPD paper: distillation on the teacher's chat completions. See docs/paper.md.
base: parts/inputs.yaml
output_dir: runs/paper/table3
inputs:
  teacher: Qwen/Qwen2.5-7B-Instruct
  student: Qwen/Qwen2.5-1.5B-Instruct
  prompts: openbmb/UltraFeedback
  judge: Qwen/Qwen3-30B-A3B-Instruct-2507  # the model's name at the endpoint that you serve
  judge_url: http://localhost:8000/v1
common:
  benchmarks: {mt_bench: {}}
  judge: !input judge
  judge_url: !input judge_url
stages:
  references:  # runs first, so that an unreachable judge is detected early
    base: parts/chat-scores.yaml
    grid:
      role: {teacher: {model: !input teacher}, student: {model: !input student}}
  replies: {base: parts/replies.yaml, model: !input teacher}
  offline:
    base: parts/chat-training.yaml
    student: {model: !input student}
    teacher:
      model: !input teacher
      cache_dir: !input cache_dir
      cache_max_gib: !input cache_max_gib
    data: {train: !from replies}
    grid: {objective.name: [sft, seqkd, rkld, jsd, hpd], seed: !input seeds}
  scores: {base: parts/chat-scores.yaml, model: !from offline}
tables:  # `published` lists the authors' results
  "Table 3: Qwen2.5 7B to 1.5B":
    columns:
      AE-LC: alpaca_eval/lc
      AE-WR: alpaca_eval/wr
      Arena-WR: arena_hard/wr
      MT-1T: mt_bench/turn1
      MT-2T: mt_bench/turn2
    against: SFT
    rows:
      Teacher: {cells: references/role=teacher, published: [36.04, 34.95, 60.00, 9.00, 7.44]}
      Untrained: {cells: references/role=student, published: [8.67, 7.47, 9.90, 6.64, 5.00]}
      SFT: {cells: scores/objective.name=sft, published: [12.74, 13.72, 18.10, 6.80, 4.81]}
      SeqKD: {cells: scores/objective.name=seqkd, published: [7.83, 9.51, 15.40, 6.24, 4.15]}
      RKLD: {cells: scores/objective.name=rkld, published: [11.26, 12.00, 17.80, 6.96, 5.19]}
      JSD: {cells: scores/objective.name=jsd, published: [13.48, 13.89, 20.20, 6.96, 5.21]}
      HPD: {cells: scores/objective.name=hpd, published: [13.75, 14.25, 21.80, 7.23, 5.84]}
