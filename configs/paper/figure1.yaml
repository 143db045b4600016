# Figure 1 of the HPD paper: SFT compared with HPD. See docs/paper.md.
# In report.html, the stage `offline` has (a) validation entropy, (b) validation KL and (c) the
# validation score. The stage `generating` has (d) entropy by token position.
base: parts/figures.yaml
output_dir: runs/paper/figure1
stages:
  scores: null
  generating:
    base: parts/entropy.yaml
    grid:
      role:
        student: {model: !from offline}
tables:
  "Figure 1: while answering the validation prompts":
    columns: {Entropy: held_out/entropy, KL: held_out/kl, Tokens: held_out/reply_tokens}
    against: SFT
    rows:
      Teacher: {cells: generating/role=teacher}
      SFT: {cells: generating/objective=sft}
      HPD: {cells: generating/objective=hpd}
