# The HPD paper's Figure 1 on pretrained models. It compares sft with hpd over ten epochs on the
# teacher's completions.
output_dir: runs/smollm2
inputs:
  student: HuggingFaceTB/SmolLM2-135M
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  prompts: prompts.jsonl  # about 100 prompts, for training and validation
  test: test.jsonl        # different prompts, for evaluation
stages:
  replies:
    command: generate
    model: !input teacher
    prompts: !input prompts
    max_new_tokens: 160
    temperature: 0.7
    top_p: 0.95
  distil:
    command: train
    student: {model: !input student}
    teacher: {model: !input teacher}
    # Completions that exceed 160 tokens are trained on without an end-of-turn token.
    data: {train: !from replies, eval_share: 0.25, allow_truncation: true}
    train: {epochs: 10, batch_size: 8, eval_every: 9}
    optimizer: {learning_rate: 1e-4, warmup_steps: 10, weight_decay: 0.1}
    checkpoint: {keep: 1}
    grid: {objective.name: [sft, hpd]}
  students: &generating
    command: evaluate
    model: !from distil
    benchmarks: {test: {data: !input test, kind: entropy, limit: 32, max_new_tokens: 128}}
    kl_teacher: !input teacher
  teacher: {<<: *generating, model: !input teacher, kl_teacher: null}
tables:
  While generating:
    columns: {Entropy: test/entropy, KL: test/kl, Reverse KL: test/reverse_kl}
    rows:
      Teacher: {cells: teacher}
      sft: {cells: students/objective.name=sft}
      hpd: {cells: students/objective.name=hpd}
