"""DPO on pairs of chosen and rejected responses."""

import json

import chex
import jax
import numpy as np
import pyarrow.parquet
import pytest

from jaxdistill.teachers import teacher as teacher_module
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import decode_targets, make_preference_rows, read_outcome, write_jsonl


@pytest.fixture
def dpo_config(configure, fixture_directory, tmp_path):
    rows = make_preference_rows(100)
    files = (
        write_jsonl(tmp_path / "a.jsonl", rows[:70]),
        write_jsonl(tmp_path / "b.jsonl", rows[70:]),
    )
    settings = (
        f"student.model={fixture_directory}/rollout_model",
        "teacher=null",
        "objective.name=dpo",
    )
    data = "data={{train: {}, eval: {}}}".format(*files)
    return lambda *overrides: configure(*settings, data, *overrides)


def test_dpo_raises_validation_accuracy_and_runs_reference_once_per_pair(dpo_config, monkeypatch):
    run, targets = teacher_module._run_forward, []

    def spy(model, head, batch, *rest):
        targets.append(np.count_nonzero(batch.weight_BT))
        return run(model, head, batch, *rest)

    monkeypatch.setattr(teacher_module, "_run_forward", spy)
    config = dpo_config("train={epochs: 3, batch_size: 10, eval_every: 7}", "objective.beta=0.5")
    first, second, *_, last = train(config).metrics
    assert second["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert first["eval/pair/accuracy"] == pytest.approx(0.5)
    assert last["eval/pair/accuracy"] > 0.9
    splits = builders.make_job(config).datasets.splits
    assert sum(targets) <= splits.train[0].loss_token_count + splits.eval[0].loss_token_count


@pytest.mark.slow
def test_loss_is_a_mean_over_pairs_for_any_packing(
    dpo_config, fixture_directory, eight_devices, tmp_path
):
    settings = (
        f"teacher.model={fixture_directory}/teacher",
        "teacher.cache=false",
        "optimizer.name=sgd",
    )
    settings += "train={steps: 2, batch_size: 9}", "data.shuffle=false"
    one_device = read_outcome(train(config := dpo_config(*settings, "train.microbatch_tokens=256")))
    job = builders.make_job(config)

    def compute_log_ratio(sequence):
        with jax.set_mesh(job.mesh):
            models = (spec.load(jax.random.key(0)) for spec in job.models.specs)
            log_q, log_p = (
                builders.compute_log_probs(model, sequence.ids, len(job.models.chat.tokenizer))
                for model in models
            )
        positions = np.flatnonzero(sequence.is_response)
        return (log_q - log_p)[positions - 1, sequence.ids[positions]].sum()

    margins = np.array(
        [
            compute_log_ratio(row.example[0]) - compute_log_ratio(row.example[1])
            for row in job.datasets.rows[0]
        ]
    )
    expected = np.logaddexp(0, -0.1 * margins).mean(), margins.mean(), (margins > 0).mean()
    actual = [one_device[0][1][name] for name in ("loss", "pair/margin", "pair/accuracy")]
    assert actual == pytest.approx(expected, rel=1e-4)

    eight_devices()
    eight_device = train(dpo_config(*settings, "mesh.tensor=2", f"output_dir={tmp_path}/eight"))
    chex.assert_trees_all_close(read_outcome(eight_device), one_device, atol=2e-5, rtol=1e-4)


QUESTION = [{"role": "user", "content": "one"}]
RED, CAT = ([{"role": "assistant", "content": word}] for word in ("red", "cat"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "one", "chosen": "red", "rejected": "cat"},
        {"prompt": QUESTION, "chosen": RED, "rejected": CAT},
        {
            "prompt": [{"role": "system", "content": "up"}],
            "chosen": QUESTION + RED,
            "rejected": QUESTION + CAT,
        },
        {"prompt": "one", "chosen": "red", "rejected": "cat", "finish_reason": "length"},
        {"Chosen": QUESTION + RED, "Rejected": QUESTION + CAT},
        {"prompt": "one", "chosen": QUESTION + RED, "rejected": QUESTION + CAT},
        {"messages": QUESTION, "chosen": RED[0], "rejected": CAT[0]},
        {"prompt": json.dumps(QUESTION), "chosen": json.dumps(RED), "rejected": json.dumps(CAT)},
    ],
)
def test_preference_formats_give_the_same_pair(dpo_config, tmp_path, row):
    blank = {"prompt": "two", "chosen": "red", "rejected": ""}
    data = write_jsonl(tmp_path / "shape.jsonl", [row, blank, blank | {"rejected": "red"}])
    job = builders.make_job(
        dpo_config(f"data={{train: {data}, allow_truncation: true, system_prompt: up}}")
    )
    [split] = job.datasets.splits.train
    assert (len(split), split.empty_count) == (1, 2)
    assert decode_targets(job.models.chat, split[0].example) == ["red<|im_end|>", "cat<|im_end|>"]
    turns = "system\nup<|im_end|>\n<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\ncat"
    assert job.models.chat.decode(split[0].example[1].ids, [2]) == f"<|im_start|>{turns}"


def test_numeric_zero_response_is_not_blank(dpo_config, tmp_path):
    table = pyarrow.table({"prompt": ["one"], "chosen": [0], "rejected": [1]})
    pyarrow.parquet.write_table(table, data := tmp_path / "numbers.parquet")
    job = builders.make_job(dpo_config(f"data.train={data}"))
    assert decode_targets(job.models.chat, job.datasets.splits.train[0][0].example) == [
        "0<|im_end|>",
        "1<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "one", "response": "red"}, "no column named chosen"),
        (
            {"chosen": QUESTION + RED, "rejected": QUESTION * 2 + CAT},
            "only in their last assistant turn",
        ),
        (
            {"prompt": QUESTION + RED, "chosen": "red", "rejected": "cat"},
            "not end with an assistant",
        ),
        ({"chosen": "red", "rejected": "cat"}, "needs a prompt too"),
    ],
)
def test_invalid_pair_is_rejected(dpo_config, tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        train(dpo_config(f"data.train={write_jsonl(tmp_path / 'bad.jsonl', [row])}"))
