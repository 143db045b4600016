# The inputs that all of the paper's recipes share.
inputs:
  seeds: [0, 1, 2]     # The students' seeds. Teachers and their completions are created once.
  cache_dir: null      # The teacher cache's directory, which needs terabytes. See docs/paper.md.
  cache_max_gib: 3000
