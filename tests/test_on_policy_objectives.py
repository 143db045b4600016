"""The on-policy losses, against worked examples and reference implementations of their formulas."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.models.weights import get_named_weights
from jaxdistill.objectives import Distribution, Targets
from jaxdistill.objectives.on_policy import average_future_values, gkd, minillm, mopd
from jaxdistill.objectives.targets import Rollout
from jaxdistill.rollouts.batching import pack_rollouts
from jaxdistill.teachers import Teacher
from tests.builders import make_job

KEY = jax.random.key(0)


def make_targets(logits, teacher_logits, tokens, log_mu, outcome=0.0, stop_token_ids=()):
    count = len(tokens)
    student, teacher = (
        Distribution(jnp.tile(values, (count, 1)), stop_token_ids=stop_token_ids)
        for values in (logits, teacher_logits)
    )
    rollout = Rollout(jnp.array(log_mu), jnp.full(count, outcome), jnp.zeros(count))
    return Targets(jnp.array(tokens), jax.random.split(KEY, count), student, teacher, rollout)


@pytest.mark.parametrize("objective", [mopd, minillm])
@pytest.mark.parametrize("staleness", [0, 0.2])
def test_the_enumerated_expected_gradient_is_that_of_reverse_kl(objective, staleness):
    logits, teacher, drift = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    log_mu, log_p = jax.nn.log_softmax(logits + staleness * drift), jax.nn.log_softmax(teacher)

    def compute_expected_loss(logits):
        targets = make_targets(logits, teacher, np.arange(5), log_mu)
        return jnp.exp(log_mu) @ objective(targets).loss_N

    def compute_reverse_kl(logits):
        return jax.nn.softmax(logits) @ (jax.nn.log_softmax(logits) - log_p)

    gradient = jax.grad(compute_expected_loss)(logits)
    forward_kl_gradient = jax.nn.softmax(logits) - jnp.exp(log_p)
    chex.assert_trees_all_close(gradient, jax.grad(compute_reverse_kl)(logits), atol=1e-6)
    assert np.abs(gradient - forward_kl_gradient).max() > 0.01


def test_mopd_drops_out_of_bounds_ratios_and_adds_the_outcome_advantage():
    ratios = np.array([0.49, 0.51, 4.9, 5.1])
    q, p = jnp.log(jnp.array([0.2, 0.8])), jnp.log(jnp.array([0.6, 0.4]))
    loss, metrics = mopd(make_targets(q, p, [0] * 4, np.log(0.2 / ratios), -0.5), alpha=2)
    # A = ln 3 - 1 = 0.098612, and -ln q = 1.609438.
    np.testing.assert_allclose(loss, [0, 0.080942, 0.777680, 0], rtol=1e-4)
    assert metrics["dropped_fraction"].tolist() == [True, False, False, True]


@pytest.mark.parametrize("objective", [mopd, gkd, minillm])
def test_choice_of_stop_token_does_not_affect_the_loss(objective):
    q, p = np.log([0.59, 0.3, 0.01, 0.1]), np.log([0.01, 0.3, 0.59, 0.1])

    def compute_loss_and_gradient(stop_token_ids, log_mu):
        def compute_loss(q):
            return objective(
                make_targets(q, p, [0], [log_mu], stop_token_ids=stop_token_ids)
            ).loss_N.sum()

        return jax.value_and_grad(compute_loss)(jnp.float32(q))

    merged = compute_loss_and_gradient((2, 0), np.log(0.6))
    chex.assert_trees_all_close(merged, (0.0, np.zeros(4)), atol=1e-6)
    assert np.abs(compute_loss_and_gradient((), np.log(0.59))[1]).max() > 0.05


def test_future_average_does_not_cross_completions():
    positions = np.array([[0, 1, 2, 3, 1, 2, 1, 0]])
    values = np.array([[0, 1, 2, 6, 10, 20, 7, 0]], np.float32)
    assert average_future_values(values, positions)[0, 1:7].tolist() == [4, 6, 0, 20, 0, 0]


def compute_reference_loss(name, student, teacher, groups, vocab_size, temperature):
    """Apply the formulas to one completion at a time, with stop token 0 merged into token 2."""

    def compute_log_probs(model, ids):
        hidden = model(np.resize(ids, (1, 32)), np.arange(32)[None], jnp.float32)[0]
        mass = jax.nn.softmax(hidden @ model.head_VD[:vocab_size].T / temperature)
        return jnp.log(mass.at[:, 2].add(mass[:, 0])[:, 1:])

    losses = []
    for group in groups:
        rewards = np.array(group.scores)
        outcomes = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for completion, outcome in zip(group.completions, outcomes, strict=True):
            ids, count = np.concatenate([group.row.prompt, completion.ids]), len(completion.ids)
            positions = len(group.row.prompt) - 1 + np.arange(count)
            log_q, log_p = (
                compute_log_probs(model, ids)[positions] for model in (student, teacher)
            )
            sampled = np.arange(count), np.where(completion.ids == 0, 2, completion.ids) - 1
            ratio = jnp.exp(log_q[sampled] - completion.log_mu)
            omega, gap = ratio * ((ratio >= 0.5) & (ratio <= 5)), log_p[sampled] - log_q[sampled]
            future_mask = np.triu(np.ones((count, count)), 1)
            future_gap = future_mask @ gap / np.maximum(future_mask.sum(axis=1), 1)
            mopd_weight = jax.lax.stop_gradient(omega * (gap + outcome))
            minillm_weight = jax.lax.stop_gradient(omega * future_gap)
            q, p = jnp.exp(log_q), jnp.exp(log_p)
            log_m = jnp.log((p + q) / 2)
            losses.append(
                {
                    "mopd": -(mopd_weight * log_q[sampled]).mean(keepdims=True),
                    "gkd": (p * (log_p - log_m) + q * (log_q - log_m)).sum(axis=1) / 2,
                    "minillm": (q * (log_q - log_p)).sum(1) - minillm_weight * log_q[sampled],
                }[name]
            )
    return jnp.concatenate(losses).mean()


@pytest.mark.parametrize("name", ["mopd", "gkd", "minillm"])
def test_packed_step_on_stale_rollouts_equals_the_reference_loss(
    configure, fixture_directory, mesh, name
):
    job = make_job(
        configure(
            f"student.model={fixture_directory}/rollout_model",
            f"objective.name={name}",
            "rollout={max_new_tokens: 14, samples_per_prompt: 3, temperature: 0.8}",
            "reward.name=tests.custom_rewards:short",
            "train.batch_size=2",
        )
    )
    stale_student, teacher = job.models.student.load(KEY), job.models.teachers[None].load(KEY)
    rows = dict(enumerate(job.datasets.rows[0]))
    key, stop = jax.random.key(1), StopRequest()
    rollouts = job.environment.sample_rollouts(job.engines.train, stale_student, rows, 3, key, stop)
    groups = job.environment.score_rollouts(rows, rollouts, stop)
    assert len({len(completion.ids) for group in groups for completion in group.completions}) > 2
    student = jax.tree.map(lambda weight: weight + 0.06 * jnp.sin(99 * weight), stale_student)
    packer = dataclasses.replace(job.packer, packed_lengths=(32,))
    batch = pack_rollouts(packer, groups, job.train_step.objective_spec.per_sequence)
    gradient, metrics = job.train_step.compute_gradient(
        student, {None: Teacher(lambda: teacher)}, batch.microbatches, KEY
    )
    assert len(batch.microbatches) > 1
    assert (0 < metrics["dropped_fraction"] < 1) == (name != "gkd")

    def compute_loss(student):
        return compute_reference_loss(
            name, student, teacher, groups, job.train_step.head.vocab_size, 0.8
        )

    value, expected_gradient = jax.jit(jax.value_and_grad(compute_loss))(student)
    expected = value, get_named_weights(expected_gradient)
    chex.assert_trees_all_close((metrics["loss"], gradient), expected, atol=2e-5, rtol=1e-4)
