"""GRPO: training on a reward, without a teacher."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.inference import Completion
from jaxdistill.objectives.on_policy import grpo
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.test_on_policy_objectives import make_targets


@pytest.mark.parametrize(
    ("ratio", "advantage", "clipped_weight", "gppo_weight"),
    [
        (1.1, 2, 2.2, 2.2),
        (1.5, 2, 0, 2.56),  # 1.28 x 2
        (0.5, 2, 1, 1),  # clipping applies only in the direction of the advantage
        (0.5, -2, 0, -1.6),  # 0.8 x -2
        (1.5, -2, -3, -3),
        (1.5, 0, 0, 0),
    ],
)
def test_token_weights_with_and_without_gppo(ratio, advantage, clipped_weight, gppo_weight):
    def compute_loss(logits, keep):
        targets = make_targets(logits, logits, [0], [np.log(0.5 / ratio)], float(advantage))
        return grpo(targets, keep_clipped_gradient=keep).loss_N.sum()

    for keep, weight in (False, clipped_weight), (True, gppo_weight):
        expected = [-weight / 2, weight / 2]  # -w (onehot - q), at q = (1/2, 1/2)
        assert jax.grad(compute_loss)(jnp.zeros(2), keep).tolist() == pytest.approx(
            expected, abs=1e-6
        )


@pytest.fixture
def grpo_config(configure, fixture_directory):
    settings = (
        f"student.model={fixture_directory}/rollout_model",
        "teacher=null",
        "objective.name=grpo",
    )
    reward = "reward.name=tests.custom_rewards:share_of_cats"
    return lambda *overrides: configure(*settings, reward, "rollout.max_new_tokens=8", *overrides)


def test_equal_reward_groups_are_skipped_and_long_completions_are_penalized(grpo_config, mesh):
    options = "objective={skip_equal_rewards: true, overlong_buffer: 4}"
    job = builders.make_job(
        grpo_config(
            options, "train.batch_size=2", "rollout={samples_per_prompt: 3, max_new_tokens: 9}"
        )
    )

    def make_completion(prompt_index, sample_index, text):
        ids = np.array([*job.models.chat.tokenizer.encode(text), 2])
        return Completion(
            prompt_index, sample_index, ids, np.zeros(len(ids), np.float32), ids >= 0, "stop"
        )

    texts = ["up", "up up", "up" + " up" * 7], ["cat cat", "up" + " up" * 5, "cat" + " cat" * 7]
    rollouts = [
        make_completion(index, sample_index, text)
        for index, group_texts in enumerate(texts)
        for sample_index, text in enumerate(group_texts)
    ]
    batch, metrics = job.create_rollout_worker(StopRequest(), rollouts).get_batch(0, None)
    assert (metrics["skipped_fraction"], metrics["reward"]) == (0.5, pytest.approx(2.5 / 6))
    assert batch.loss_token_count == 3 + 7 + 9
    shaped_rewards = np.array([0.5 - 0, 0 - 0.5, 2 - 1])
    [packed] = batch.microbatches
    actual = [
        packed.outcome_BT[(packed.sequence_BT == index) & (packed.weight_BT > 0)][0]
        for index in range(3)
    ]
    assert actual == pytest.approx(
        (shaped_rewards - shaped_rewards.mean()) / (shaped_rewards.std(ddof=1) + 1e-4)
    )


def test_grpo_raises_the_reward_on_a_verifiable_task(grpo_config, tmp_path):
    """Each prompt has one correct word, which the initial model samples 40% of the time."""
    words = builders.WORDS[:4]
    sft_rows = [
        {"prompt": prompt, "response": word}
        for i, prompt in enumerate(words)
        for word in (*words, words[i - 1])
    ]
    data = builders.write_jsonl(tmp_path / "guesses.jsonl", sft_rows)
    sft = "objective.name=sft", f"data={{train: {data}, eval: null}}", f"output_dir={tmp_path}/sft"
    sft_result = train(grpo_config(*sft, "train={steps: 150, batch_size: 20}"))
    tasks = [{"prompt": word, "answer": words[i - 1]} for i, word in enumerate(words)] * 8
    data = builders.write_jsonl(tmp_path / "tasks.jsonl", tasks)
    result = train(
        grpo_config(
            f"student.model={sft_result.model_dir}",
            f"data={{train: {data}, eval: {data}}}",
            "reward.name=exact",
            "rollout={samples_per_prompt: 8, updates_per_batch: 2}",
            "objective={kl_weight: 0.01, skip_equal_rewards: true}",
            "train={steps: 60, batch_size: 4, eval_every: 60}",
            "optimizer.learning_rate=1e-3",
        )
    )
    first, second, *_, last = result.metrics
    assert first["eval/reward"] < 0.6 < 0.9 < last["eval/reward"]
    assert second["reference_kl"] < 1e-6 < last["eval/kl"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("reward=null", "reward.name: objective grpo needs a reward"),
        ("rewards={a: {name: exact}, b: null}", "rewards.b: objective grpo needs a reward"),
        ("checkpoint.best_metric=eval/pair/accuracy", "this run does not log eval/pair/accuracy"),
        ("rollout.samples_per_prompt=1", "samples_per_prompt=1 must be at least 2"),
        ("objective.overlong_buffer=9", "=9 must be at most rollout.max_new_tokens=8"),
    ],
)
def test_invalid_grpo_config_is_rejected(grpo_config, setting, message):
    with pytest.raises(UserError, match=message):
        train(grpo_config(setting))
