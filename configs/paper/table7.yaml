# Table 7 of the HPD paper: iterative self-distillation. See docs/paper.md.
# In each round, the previous aligned model is distilled into the base model.
base: parts/alignment.yaml
output_dir: runs/paper/table7
stages:
  sft: &from-base
    base: parts/chat-training.yaml
    student: {model: !input student}
    objective: {name: sft}
    data: {train: !input data}
    grid: {seed: !input seeds}
  dpo-0: {base: parts/dpo.yaml, student: {model: !from sft}}
  hpd-1: &distil
    <<: *from-base
    objective: {name: hpd}
    teacher: &teacher
      model: !from dpo-0
      cache_dir: !input cache_dir
      cache_max_gib: !input cache_max_gib
  dpo-1: {base: parts/dpo.yaml, student: {model: !from hpd-1}}
  hpd-2: {<<: *distil, teacher: {<<: *teacher, model: !from dpo-1}}
  dpo-2: {base: parts/dpo.yaml, student: {model: !from hpd-2}}
  scores:
    base: parts/chat-scores.yaml
    grid:
      after:
        nothing: {model: !input student}
        sft: {model: !from sft}
        dpo-0: {model: !from dpo-0}
        hpd-1: {model: !from hpd-1}
        dpo-1: {model: !from dpo-1}
        hpd-2: {model: !from hpd-2}
        dpo-2: {model: !from dpo-2}
tables:  # `published` lists the authors' results
  "Table 7: Qwen2.5 3B, distilled from itself":
    columns:
      AE-LC: alpaca_eval/lc
      AE-WR: alpaca_eval/wr
      Arena-WR: arena_hard/wr
    against: SFT
    rows:
      Untrained: {cells: scores/after=nothing}
      SFT: {cells: scores/after=sft, published: [10.10, 7.36, 7.20]}
      SFT+DPO: {cells: scores/after=dpo-0, published: [10.42, 9.27, 10.40]}
      HPD-iter1: {cells: scores/after=hpd-1, published: [11.77, 9.76, 12.50]}
      HPD-iter1+DPO: {cells: scores/after=dpo-1, published: [13.67, 13.83, 16.30]}
      HPD-iter2: {cells: scores/after=hpd-2, published: [13.31, 13.30, 19.00]}
      HPD-iter2+DPO: {cells: scores/after=dpo-2, published: [14.06, 13.82, 20.60]}
