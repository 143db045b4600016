# Table 2 of the HPD paper: offline distillation on mathematics data. See docs/paper.md.
base: parts/math.yaml
output_dir: runs/paper/table2
inputs:
  qwen_large: Qwen/Qwen2.5-3B-Instruct
  llama_large: meta-llama/Llama-3.2-3B-Instruct
stages:
  references:
    grid:
      model:
        qwen-3b: {model: !input qwen_large}
        llama-3b: {model: !input llama_large}
  offline:
    grid:
      model:
        qwen-3b:
          student: {model: !input qwen_large}
          teacher: {model: !input qwen_teacher}
          optimizer: {learning_rate: 8e-5}
        llama-3b:
          student: {model: !input llama_large}
          teacher: {model: !input llama_teacher}
          data: {template_args: !input llama_template_args}
          optimizer: {learning_rate: 5e-5}
      objective:
        seqkd: {objective: {name: seqkd}}
        rkld: {objective: {name: rkld}}
        jsd: {objective: {name: jsd}}
tables:  # `published` lists the authors' results
  "Table 2: Qwen2.5 7B to 1.5B":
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
      SeqKD:
        cells: scores/model=qwen-1.5b/objective=seqkd
        published: [5.31, 5.31, 33.83, 60.28, 29.48, 23.42, 26.27]
      RKLD:
        cells: scores/model=qwen-1.5b/objective=rkld
        published: [5.00, 3.85, 34.45, 58.78, 27.41, 27.40, 26.15]
      JSD:
        cells: scores/model=qwen-1.5b/objective=jsd
        published: [5.73, 4.90, 35.31, 59.63, 27.30, 25.69, 26.43]
      HPD:
        cells: scores/model=qwen-1.5b/objective=hpd
        published: [7.71, 9.89, 39.84, 63.40, 32.53, 28.09, 30.24]
  "Table 2: Qwen2.5 7B to 3B":
    columns: *columns
    against: SFT
    rows:
      Teacher:
        cells: references/model=qwen-teacher
        published: [28.13, 27.19, 71.72, 87.48, 58.50, 43.43, 52.74]
      Untrained:
        cells: references/model=qwen-3b
        published: [6.67, 2.50, 38.20, 64.08, 28.17, 29.86, 28.25]
      SFT:
        cells: scores/model=qwen-3b/objective=sft
        published: [10.10, 12.60, 46.33, 69.78, 36.89, 20.33, 32.67]
      SeqKD:
        cells: scores/model=qwen-3b/objective=seqkd
        published: [11.56, 14.48, 47.66, 74.48, 40.48, 24.62, 35.55]
      RKLD:
        cells: scores/model=qwen-3b/objective=rkld
        published: [9.38, 12.29, 46.25, 69.58, 37.35, 19.51, 32.39]
      JSD:
        cells: scores/model=qwen-3b/objective=jsd
        published: [10.31, 14.90, 50.70, 73.88, 40.69, 29.17, 36.61]
      HPD:
        cells: scores/model=qwen-3b/objective=hpd
        published: [13.75, 18.13, 54.14, 76.30, 45.33, 31.31, 39.83]
  "Table 2: Llama 8B to 1B":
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
      SeqKD:
        cells: scores/model=llama-1b/objective=seqkd
        published: [0.42, 0.94, 21.09, 36.45, 12.94, 20.01, 15.31]
      RKLD:
        cells: scores/model=llama-1b/objective=rkld
        published: [0.42, 0.63, 17.81, 34.10, 12.56, 23.86, 15.07]  # as printed; the mean is 14.90
      JSD:
        cells: scores/model=llama-1b/objective=jsd
        published: [0.31, 0.83, 18.98, 35.95, 14.72, 22.92, 15.62]
      HPD:
        cells: scores/model=llama-1b/objective=hpd
        published: [1.25, 2.08, 21.80, 41.73, 17.24, 23.93, 18.01]
  "Table 2: Llama 8B to 3B":
    columns: *columns
    against: SFT
    rows:
      Teacher:
        cells: references/model=llama-teacher
        published: [14.27, 18.02, 55.23, 77.78, 47.74, 36.23, 41.55]
      Untrained:
        cells: references/model=llama-3b
        published: [7.08, 0.73, 23.35, 46.95, 15.11, 23.35, 19.43]
      SFT:
        cells: scores/model=llama-3b/objective=sft
        published: [8.13, 10.73, 41.25, 65.23, 33.69, 17.67, 29.45]
      SeqKD:
        cells: scores/model=llama-3b/objective=seqkd
        published: [9.06, 12.71, 42.89, 67.25, 36.78, 22.35, 31.84]
      RKLD:
        cells: scores/model=llama-3b/objective=rkld
        published: [7.19, 6.56, 42.66, 65.63, 33.48, 26.96, 30.41]
      JSD:
        cells: scores/model=llama-3b/objective=jsd
        published: [6.67, 7.40, 41.56, 64.75, 33.65, 25.69, 29.95]
      HPD:
        cells: scores/model=llama-3b/objective=hpd
        published: [10.94, 12.71, 48.28, 69.25, 39.02, 27.15, 34.56]
