# Figure 2 of the HPD paper: OPD after SFT compared with OPD after HPD. See docs/paper.md.
# In report.html, the stage `opd` has (a) the validation score, (b) the advantage and (c) KL.
# The stage `generating` has (d) entropy by token position.
base: parts/figures.yaml
output_dir: runs/paper/figure2
stages:
  scores: null
  opd:
    base: parts/opd.yaml
    grid:
      model: {llama-1b: null}
  generating:
    base: parts/entropy.yaml
    grid:
      role:
        student: {model: !from opd}
tables:
  "Figure 2: while answering the validation prompts":
    columns: {Entropy: held_out/entropy, KL: held_out/kl, Tokens: held_out/reply_tokens}
    against: SFT+OPD
    rows:
      Teacher: {cells: generating/role=teacher}
      SFT+OPD: {cells: generating/objective=sft}
      HPD+OPD: {cells: generating/objective=hpd}
