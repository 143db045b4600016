# Both papers' comparisons, on synthetic tasks with models trained from scratch. Run make.py first.
output_dir: runs/small
inputs:
  seeds: [1, 2, 3]  # learning rates are chosen with seed 0
  offline_rates: [0.001, 0.003, 0.01]
  on_policy_rates: [0.0003, 0.001, 0.003]
common:
  command: train
  data: {eval: runs/small-tasks/validation-*.jsonl}
  validation:
    all: {data: runs/small-tasks/validation-*.jsonl, kind: exact, samples: 2, max_new_tokens: 32}
  train: {log_every: 10, microbatch_tokens: 1280}
  optimizer: {weight_decay: 0.1}
  rollout: {max_new_tokens: 32, samples_per_prompt: 4}
  checkpoint: {keep: 1}
  export: {checkpoint: best}
  benchmarks:
    add: {data: runs/small-tasks/test-add.jsonl}
    sort: {data: runs/small-tasks/test-sort.jsonl}
    shift: {data: runs/small-tasks/test-shift.jsonl}
  kind: exact
  samples: 2
  max_new_tokens: 32

stages:
  # These stages replace the papers' pretrained models. They train a general teacher, a teacher for
  # each domain, and a weak base model.
  teacher:
    student: {model: runs/small-tasks/teacher, init: random}
    objective: {name: sft}
    data: {train: runs/small-tasks/pretrain-*.jsonl}
    train: {steps: 3000, batch_size: 32, eval_every: 1000}
    optimizer: {learning_rate: 0.004}
  specialists:
    student: {model: !from teacher}
    objective: {name: sft}
    train: {steps: 300, batch_size: 32, eval_every: 300}
    optimizer: {learning_rate: 0.001}
    grid:
      domain:
        add: {data: {train: runs/small-tasks/pretrain-add.jsonl}}
        sort: {data: {train: runs/small-tasks/pretrain-sort.jsonl}}
        shift: {data: {train: runs/small-tasks/pretrain-shift.jsonl}}
  base:
    student: {model: runs/small-tasks/student, init: random}
    objective: {name: sft}
    data:
      train:  # the base model should learn each task only partly
        - {path: runs/small-tasks/pretrain-add.jsonl, weight: 7}
        - {path: runs/small-tasks/pretrain-sort.jsonl, weight: 6}
        - {path: runs/small-tasks/pretrain-shift.jsonl, weight: 15}
    train: {steps: 800, batch_size: 32, eval_every: 800}
    optimizer: {learning_rate: 0.01}

  # HPD's Table 2 and its ablation: ten offline epochs on 1,200 rows.
  offline-rates:
    <<: &offline
      student: {model: !from base}
      teacher: {model: !from teacher}
      data: {train: runs/small-tasks/distil-*.jsonl}
      train: {epochs: 10, batch_size: 30, eval_every: 80}
    grid:
      method: &methods
        sft: {objective: {name: sft}}
        seqkd: {objective: {name: seqkd}}
        rkld: {objective: {name: rkld}}
        jsd: {objective: {name: jsd}}
        kd: {objective: {name: kd}}
        hpd: {objective: {name: hpd}}
        hpd-no-sampling: {objective: {name: hpd, student_sampling: false}}
        hpd-no-reinforce: {objective: {name: hpd, reinforce: false}}
      optimizer.learning_rate: !input offline_rates
  offline:
    <<: *offline
    optimizer: {learning_rate: !best offline-rates}
    grid: {method: *methods, seed: !input seeds}

  # HPD's Table 5: on-policy distillation on the same prompts, starting from two of those students.
  opd-rates:
    <<: &opd
      teacher: {model: !from teacher}
      objective: {name: opd}
      data: {train: runs/small-tasks/distil-*.jsonl}
      train: {steps: 100, batch_size: 16, eval_every: 50}
    student: {model: !from offline/seed=1}
    grid: {method: &starts {sft: {}, hpd: {}}, optimizer.learning_rate: !input on_policy_rates}
  opd:
    <<: *opd
    student: {model: !from offline}
    optimizer: {learning_rate: !best opd-rates}
    grid: {method: *starts}

  # MiMo-V2-Flash's Table 7 and Figure 6.
  mopd-rates:
    <<: &mopd
      student: {model: !from base}
      teachers:
        add: {model: !from specialists/domain=add}
        sort: {model: !from specialists/domain=sort}
        shift: {model: !from specialists/domain=shift}
      data: {train: runs/small-tasks/prompts-*.jsonl}
      train: {steps: 150, batch_size: 16, eval_every: 75}
    grid:
      signal: &signals
        reward: {objective: {name: grpo}, reward: {name: exact}}
        teachers: {objective: {name: mopd}}
        both: {objective: {name: mopd}, reward: {name: exact}}
      optimizer.learning_rate: !input on_policy_rates
  mopd:
    <<: *mopd
    optimizer: {learning_rate: !best mopd-rates}
    grid: {signal: *signals, seed: !input seeds}

  # Only these stages read the test problems.
  test-teacher: {<<: &test {command: evaluate, kl_teacher: !from teacher}, model: !from teacher}
  test-base: {<<: *test, model: !from base}
  test-offline: {<<: *test, model: !from offline}
  test-opd: {<<: *test, model: !from opd}
  test-specialists: {command: evaluate, model: !from specialists}
  test-mopd: {command: evaluate, model: !from mopd}

tables:
  Hybrid Policy Distillation:
    columns:
      Accuracy: [add, sort, shift]
      KL: [add/kl, sort/kl, shift/kl]
      Entropy: [add/entropy, sort/entropy, shift/entropy]
    against: sft
    rows:
      Teacher: {cells: test-teacher}
      Untrained: {cells: test-base}
      sft: {cells: test-offline/method=sft}
      seqkd: {cells: test-offline/method=seqkd}
      rkld: {cells: test-offline/method=rkld}
      jsd: {cells: test-offline/method=jsd}
      kd: {cells: test-offline/method=kd}
      hpd: {cells: test-offline/method=hpd}
      hpd, no student sampling: {cells: test-offline/method=hpd-no-sampling}
      hpd, no reinforcing: {cells: test-offline/method=hpd-no-reinforce}
      sft + opd: {cells: test-opd/method=sft}
      hpd + opd: {cells: test-opd/method=hpd}
  Multi-Teacher On-Policy Distillation:
    columns: {add: add, sort: sort, shift: shift, Mean: [add, sort, shift]}
    against: Outcome reward alone
    rows:
      Student before: {cells: test-base}
      Teacher of add: {cells: test-specialists/domain=add}
      Teacher of sort: {cells: test-specialists/domain=sort}
      Teacher of shift: {cells: test-specialists/domain=shift}
      Outcome reward alone: {cells: test-mopd/signal=reward}
      MOPD alone: {cells: test-mopd/signal=teachers}
      Both: {cells: test-mopd/signal=both}
