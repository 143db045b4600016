# Table 5 of the HPD paper: on-policy distillation after SFT and after HPD. See docs/paper.md.
base: parts/math.yaml
output_dir: runs/paper/table5
stages:
  opd: {base: parts/opd.yaml}
  opd-scores: {base: parts/math-scores.yaml, model: !from opd}
tables:  # `published` lists the authors' results
  "Table 5: Qwen2.5 7B to 1.5B":
    columns: &columns
      AIME24: aime24
      AIME25: aime25
      AMC: amc
      MATH: math500
      Olympiad: olympiadbench
      GPQA: gpqa
      Avg: [aime24, aime25, amc, math500, olympiadbench, gpqa]
    against: SFT
    rows:
      Teacher:
        cells: references/model=qwen-teacher
        published: [28.13, 27.19, 71.72, 87.48, 58.50, 43.43, 52.74]
      Untrained:
        cells: references/model=qwen-1.5b
        published: [2.19, 1.04, 21.17, 46.78, 16.52, 23.04, 18.46]
      SFT:
        cells: scores/model=qwen-1.5b/objective=sft
        published: [2.81, 6.04, 28.83, 55.25, 24.87, 19.02, 22.80]
      HPD:
        cells: scores/model=qwen-1.5b/objective=hpd
        published: [7.71, 9.89, 39.84, 63.40, 32.53, 28.09, 30.24]
      SFT+OPD:
        cells: opd-scores/model=qwen-1.5b/objective=sft
        published: [6.98, 8.33, 39.30, 63.88, 32.94, 25.95, 29.56]
      HPD+OPD:
        cells: opd-scores/model=qwen-1.5b/objective=hpd
        published: [10.63, 10.10, 43.98, 69.93, 38.59, 27.21, 33.41]
  "Table 5: Llama 8B to 1B":
    columns: *columns
    against: SFT
    rows:
      Teacher:
        cells: references/model=llama-teacher
        published: [14.27, 18.02, 55.23, 77.78, 47.74, 36.23, 41.55]
      Untrained:
        cells: references/model=llama-1b
        published: [0.73, 0.10, 8.98, 24.93, 5.02, 9.41, 8.20]
      SFT:
        cells: scores/model=llama-1b/objective=sft
        published: [0.83, 1.04, 17.34, 33.30, 12.52, 18.24, 13.88]
      HPD:
        cells: scores/model=llama-1b/objective=hpd
        published: [1.25, 2.08, 21.80, 41.73, 17.24, 23.93, 18.01]
      SFT+OPD:
        cells: opd-scores/model=llama-1b/objective=sft
        published: [0.63, 1.67, 22.89, 40.93, 15.83, 20.45, 17.06]
      HPD+OPD:
        cells: opd-scores/model=llama-1b/objective=hpd
        published: [1.04, 2.60, 28.68, 46.50, 19.93, 23.67, 20.40]
