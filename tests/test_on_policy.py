"""End-to-end on-policy runs."""

import json
import re
import shutil

import chex
import pytest

from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import make_echo_rows, make_job, read_jsonl, read_outcome, write_jsonl


@pytest.fixture
def on_policy_config(configure, fixture_directory):
    settings = (
        f"student.model={fixture_directory}/rollout_model",
        "objective.name=mopd",
        "rollout={max_new_tokens: 10, samples_per_prompt: 2}",
        "train.saved_samples=2",
        "train={steps: 3, batch_size: 4}",
    )
    return lambda *overrides: configure(*settings, *overrides)


def list_step_metrics(result):
    return [line for line in result.metrics if "loss" in line]


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
def test_importance_ratio_is_1_at_any_temperature_and_generation_config(
    on_policy_config, fixture_directory, tmp_path, temperature
):
    model = shutil.copytree(fixture_directory / "rollout_model", tmp_path / "with_defaults")
    defaults = {"top_k": 1, "top_p": 0.1, "temperature": 0.2, "repetition_penalty": 2.0}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    settings = f"student.model={model}", f"rollout.temperature={temperature}", "data.eval=null"
    result = train(on_policy_config(*settings, "optimizer.learning_rate=0.1"))
    for line in list_step_metrics(result):
        assert line["ratio_mean"] == pytest.approx(1, abs=1e-4)
        assert line["ratio_spread"] < 1e-4
        assert line["dropped_fraction"] == 0
    before, after = (builders.read_weights(path) for path in (model, result.model_dir))
    assert abs(after["model.norm.weight"] - before["model.norm.weight"]).max() > 0.1


STALE_ROLLOUT_SETTINGS = (
    "rollout.updates_per_batch=3",
    "train.steps=5",
    "reward.name=tests.custom_rewards:short",
    "checkpoint={every: 1, keep: 9}",
    # Adam's first updates are the gradient's sign, which would amplify rounding errors.
    "optimizer={learning_rate: 0.03, options: {eps: 1e-2}}",
)


@pytest.mark.slow
def test_reused_rollouts_resume_bit_for_bit_and_match_on_eight_devices(
    on_policy_config, tmp_path, eight_devices
):
    uninterrupted = read_outcome(result := train(on_policy_config(*STALE_ROLLOUT_SETTINGS)))
    is_fresh = [line["ratio_spread"] < 1e-4 for line in list_step_metrics(result)]
    assert is_fresh == [True, False, False, True, False]
    assert list_step_metrics(result)[2]["dropped_fraction"] > 0
    samples = read_jsonl(tmp_path / "run/samples/4.jsonl")
    assert [sample["reward"] for sample in samples] == [-len(sample["reply"]) for sample in samples]
    assert len(samples) == 2
    for step in 3, 1:  # between two batches of rollouts, and inside one
        builders.rewind(tmp_path / "run", step)
        chex.assert_trees_all_equal(
            read_outcome(train(on_policy_config(*STALE_ROLLOUT_SETTINGS))), uninterrupted
        )
    assert read_jsonl(tmp_path / "run/samples/4.jsonl") == samples

    eight_devices()
    mesh = "mesh={data: 2, fsdp: 2, tensor: 2}"
    eight_device = read_outcome(
        train(on_policy_config(*STALE_ROLLOUT_SETTINGS, mesh, f"output_dir={tmp_path}/eight"))
    )
    chex.assert_trees_all_close(eight_device, uninterrupted, atol=1e-4, rtol=1e-3)


def test_gkd_interleaves_on_policy_steps_with_offline_kd_steps(
    on_policy_config, fixture_directory, tmp_path
):
    for role in (
        "rollout_model",
        "teacher",
    ):  # one stop token, so that kd and gkd compute the same loss
        model = shutil.copytree(fixture_directory / role, tmp_path / role)
        (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    common = f"student.model={tmp_path}/rollout_model", f"teacher.model={tmp_path}/teacher"
    common += "data.eval=null", "train.steps=4", "optimizer.learning_rate=1e-12"
    mixed = list_step_metrics(
        train(on_policy_config(*common, "objective={name: gkd, on_policy_fraction: 0.5}"))
    )
    kd = "objective={name: kd, divergence: jsd}", f"output_dir={tmp_path}/kd"
    offline = list_step_metrics(train(on_policy_config(*common, *kd)))
    assert ["ratio_mean" in line for line in mixed] == [True, False, True, False]
    is_equal = [
        actual["loss"] == pytest.approx(expected["loss"])
        for actual, expected in zip(mixed, offline, strict=True)
    ]
    assert is_equal == [False, True, False, True]


def test_custom_objective_and_reward_raise_the_reward_on_prompt_only_data(
    on_policy_config, tmp_path
):
    prompts = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": row["prompt"]} for row in make_echo_rows(40)]
    )
    result = train(
        on_policy_config(
            "objective.name=tests.custom_objectives:reinforce",
            "reward={name: 'tests.custom_rewards:short', options: {unit: 10}}",
            f"data={{train: {prompts}, eval_share: 0.2}}",
            "teacher=null",
            "train={steps: 30, eval_every: 30}",
        )
    )
    before, after = (line for line in result.metrics if "eval/nll" in line)
    assert before["eval/reward"] < 2 * after["eval/reward"] <= 0
    assert after["eval/reply_length"] < before["eval/reply_length"]


def test_validation_responses_are_scored_as_in_offline_runs(on_policy_config, tmp_path):
    first = train(on_policy_config("train.steps=1", "rollout.temperature=2")).metrics[0]
    offline = "objective.name=hpd", "train.steps=1", f"output_dir={tmp_path}/hpd"
    assert first == pytest.approx(train(on_policy_config(*offline)).metrics[0])
    assert len(read_jsonl(tmp_path / "run/samples/0.jsonl")) == 2


def test_failing_reward_names_the_row_and_saves_completed_steps(on_policy_config, tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", [{"prompt": word} for word in ("up", "dog", "cat")])
    settings = f"data={{train: {rows}, eval: null}}", "train.saved_samples=0"
    settings += "data.shuffle=false", "train.batch_size=1"
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .* raised ZeroDivisionError"):
        train(on_policy_config(*settings, "reward.name=tests.custom_rewards:fails_on_cats"))
    assert builders.list_saved_steps(tmp_path / "run") == [2]


def test_verifier_timeouts_score_0_and_are_counted(on_policy_config):
    reward = "reward={name: 'tests.custom_rewards:endless', timeout_seconds: 0.01}"
    [line] = train(on_policy_config(reward, "train.steps=1", "data.eval=null")).metrics
    assert (line["reward"], line["reward_timeouts"]) == (0, 8)


def test_answer_column_read_by_a_reward_is_not_a_response(on_policy_config, tmp_path):
    rows = [{"prompt": "up", "answer": 1.50}, {"prompt": "dog", "response": "cat"}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    job = make_job(on_policy_config(f"data={{train: {path}, eval: {path}}}", "reward.name=exact"))
    assert [row.answer for row in job.datasets.eval_prompts] == ["1.5", "cat"]
    assert not job.datasets.splits.scores_responses
    write_jsonl(path, [*rows, {"prompt": "one"}])
    with pytest.raises(UserError, match="line 3: the reward has no answer"):
        make_job(on_policy_config(f"data.train={path}", "reward.name=exact"))


def test_answer_column_is_a_response_for_offline_steps_or_without_a_reward(
    on_policy_config, tmp_path
):
    rows = [{"prompt": "up", "answer": "cat", "domain": domain} for domain in "ab"]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    settings = f"data={{train: {path}, eval: {path}}}", "rewards={a: {name: exact}, b: null}"
    job = make_job(on_policy_config(*settings, "objective={name: gkd, on_policy_fraction: 0.5}"))
    actual = [
        (row.answer, builders.decode_targets(job.models.chat, row.example))
        for row in job.datasets.splits.train[0]
    ]
    assert actual == [("cat", ["cat<|im_end|>"]), ("", ["cat<|im_end|>"])]


def test_source_with_custom_columns_inherits_the_answer_column(on_policy_config, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "up", "response": "dog", "final": "7"}])
    data = f"data={{train: {{path: {path}, columns: {{prompt: q}}}}, eval: null}}"
    job = make_job(on_policy_config(data, "data.columns.answer=final", "reward.name=exact"))
    assert job.datasets.splits.train[0][0].answer == "7"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward.name=exact", "data.columns.answer=finall"], "answer: no column named finall"),
        (["rollout.top_p=0.9"], "rollouts sample the full distribution"),
        (["reward.name=exact", "rollout.samples_per_prompt=1"], "=1 must be at least 2"),
        (["objective.alpha=2"], "but reward is unset"),
        (["reward.name=maths"], "reward: 'maths' is not one of exact, math"),
        (["rollout.stop_tokens=[red cat]"], "rollout.stop_tokens: 'red cat' is 2 tokens"),
        (["rollout.max_new_tokens=3000"], "with rollout.max_new_tokens=3000, longer than"),
        (["rollout.cache_gib=1e-6"], "rollout.cache_gib: 17 prompt tokens and 10 new tokens need"),
    ],
)
def test_invalid_config_is_rejected_before_output_directory_is_created(
    on_policy_config, tmp_path, overrides, message
):
    with pytest.raises(UserError, match=re.escape(message)):
        train(on_policy_config(*overrides))
    assert not (tmp_path / "run").exists()
