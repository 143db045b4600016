# The release at cc05123 wrote out/ from this recipe, on a simulated 2020-02-03.
output_dir: out
stages:
  replies: {command: generate, model: base, prompts: prompts.jsonl, max_new_tokens: 2, grid: {seed: [0]}}
  student:
    command: train
    student: {model: base}
    objective: {name: sft}
    data: {train: train.jsonl, eval_share: 0.25}
    validation: {mine: {data: test.jsonl, kind: exact, max_new_tokens: 2}}
    train: {steps: 1, batch_size: 3, saved_samples: 0}
    grid: {seed: [0]}
  scores:
    command: evaluate
    model: !from student
    benchmarks: {mine: {data: test.jsonl, kind: exact, max_new_tokens: 2}}
tables:
  Main: {columns: {Mine: mine}, rows: {Student: {cells: scores}}}
