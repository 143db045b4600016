# The base recipe of the figures and the ablation. It keeps only Table 2's Qwen2.5 1.5B student.
base: math.yaml
stages:
  teacher-sft: null
  teacher-rl: null
  references: null
  offline:
    grid:
      model: {llama-1b: null}
