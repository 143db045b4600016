# Section 6 of the HPD paper: ablations of HPD's two components. See docs/paper.md.
# In report.html, the stage `offline` has the curves of the validation score and validation KL.
# The table is not in the paper.
base: parts/figures.yaml
output_dir: runs/paper/ablation
stages:
  offline:
    grid:
      objective:
        sft: null
        no-sampling: {objective: {name: hpd, student_sampling: false}}
        no-reinforce: {objective: {name: hpd, reinforce: false}}
tables:  # `published` lists the authors' results from their Table 2
  "Ablation: Qwen2.5 7B to 1.5B":
    columns:
      AIME24: aime24
      AIME25: aime25
      AMC: amc
      MATH: math500
      Olympiad: olympiadbench
      GPQA: gpqa
      Avg: [aime24, aime25, amc, math500, olympiadbench, gpqa]
    against: HPD
    rows:
      HPD:
        cells: scores/objective=hpd
        published: [7.71, 9.89, 39.84, 63.40, 32.53, 28.09, 30.24]
      No student sampling: {cells: scores/objective=no-sampling}
      No reinforce: {cells: scores/objective=no-reinforce}
