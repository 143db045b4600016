# Table 6 of the HPD paper: DPO after SFT, after RKLD and after HPD. See docs/paper.md.
base: parts/alignment.yaml
output_dir: runs/paper/table6
inputs:
  teacher_base: Qwen/Qwen2.5-7B
  teacher: !from teacher-dpo
stages:
  teacher-sft:
    base: parts/chat-training.yaml
    student: {model: !input teacher_base}
    objective: {name: sft}
    data: {train: !input data}
  teacher-dpo: {base: parts/dpo.yaml, student: {model: !from teacher-sft}}
  references:
    base: parts/chat-scores.yaml
    grid:
      role: {teacher: {model: !input teacher}, student: {model: !input student}}
  offline:
    base: parts/chat-training.yaml
    student: {model: !input student}
    teacher:
      model: !input teacher
      cache_dir: !input cache_dir
      cache_max_gib: !input cache_max_gib
    data: {train: !input data}
    grid: {objective.name: [sft, rkld, hpd], seed: !input seeds}
  dpo: {base: parts/dpo.yaml, student: {model: !from offline}}
  scores:
    base: parts/chat-scores.yaml
    grid:
      after: {offline: {model: !from offline}, dpo: {model: !from dpo}}
tables:  # `published` lists the authors' results
  "Table 6: Qwen2.5 7B to 3B, then DPO":
    columns:
      AE-LC: alpaca_eval/lc
      AE-WR: alpaca_eval/wr
      Arena-WR: arena_hard/wr
    against: SFT
    rows:
      Teacher: {cells: references/role=teacher, published: [18.46, 14.35, 26.80]}
      Untrained: {cells: references/role=student}
      SFT: {cells: scores/after=offline/objective.name=sft, published: [10.10, 7.36, 7.20]}
      SFT+DPO: {cells: scores/after=dpo/objective.name=sft, published: [10.42, 9.27, 10.40]}
      RKLD: {cells: scores/after=offline/objective.name=rkld, published: [11.13, 9.35, 13.80]}
      RKLD+DPO: {cells: scores/after=dpo/objective.name=rkld, published: [15.45, 16.78, 21.80]}
      HPD: {cells: scores/after=offline/objective.name=hpd, published: [13.78, 10.88, 15.80]}
      HPD+DPO: {cells: scores/after=dpo/objective.name=hpd, published: [17.68, 17.65, 25.10]}
