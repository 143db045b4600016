import dataclasses
import functools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from jaxdistill.config.schema import ObjectiveConfig
from jaxdistill.objectives import Distribution, Targets, kl
from jaxdistill.objectives.divergences import kd
from jaxdistill.objectives.registry import BUILT_IN, build_objective_spec
from jaxdistill.objectives.targets import Pair, Rollout
from jaxdistill.objectives.weighted import hpd
from jaxdistill.utils.errors import UserError

CASE = json.loads((Path(__file__).parent / "data/hpd_case.json").read_text())
STUDENT, TEACHER, EXPERT, SAMPLED = (
    np.array(CASE[key])
    for key in ("student_logits", "teacher_logits", "expert_token", "sampled_token")
)
Q, P = scipy.special.softmax(STUDENT, axis=1), scipy.special.softmax(TEACHER, axis=1)


@dataclasses.dataclass(frozen=True)
class FixedSamples(Distribution):
    def sample(self, key_N):
        return jnp.array(SAMPLED)


def run_objective(objective, student=STUDENT, teacher=TEACHER, tokens=EXPERT, cls=FixedSamples):
    """Return the loss and metrics at each target, and the gradient of the losses' sum."""
    keys = jax.random.split(jax.random.key(0), len(tokens))
    teacher = Distribution(jnp.array(teacher, jnp.float32))

    def sum_losses(logits):
        rollout, pair = Rollout(*jnp.zeros((3, len(keys)))), Pair(*jnp.full((3, len(keys)), -1e4))
        result = objective(Targets(jnp.array(tokens), keys, cls(logits), teacher, rollout, pair))
        return result.loss_N.sum(), result

    gradient, result = jax.jit(jax.grad(sum_losses, has_aux=True))(jnp.array(student, jnp.float32))
    return np.array(result.loss_N), result.metrics, np.array(gradient)


def test_hpd_reproduces_the_authors_loss_and_gradient():
    loss, metrics, gradient = run_objective(hpd)
    target_weight = np.array(CASE["is_target"]) / sum(CASE["is_target"])
    assert loss @ target_weight == pytest.approx(CASE["loss"], abs=1e-6)
    chex.assert_trees_all_close(
        gradient * target_weight[:, None], np.array(CASE["grad_student_logits"]), atol=1e-6
    )
    assert all(branch.any() for branch in metrics.values())
    branches = (metrics[f"hpd/{name}"].astype(int) for name in ("doubled", "raised", "lowered"))
    assert (sum(branches) == 1).all()


def compute_hpd_weights(p, q, expert, sampled, student_sampling=True, reinforce=True):
    k = q * np.log(p / q)
    weights = {expert: k[expert] if k[expert] < 0 else p[expert] + k[expert]}
    if student_sampling and sampled != expert and k[sampled] < 0:
        weights[sampled] = k[sampled]
        if reinforce and k[expert] > 0:
            weights[expert] += p[expert]
    return weights


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"name": "sft"}, lambda p, q, a, _: {a: 1}),
        ({"name": "seqkd"}, lambda p, q, a, _: {a: p[a]}),
        ({"name": "rkld"}, lambda p, q, a, _: {a: q[a] * np.log(p[a] / q[a])}),
        ({"name": "jsd"}, lambda p, q, a, _: {a: q[a] / 2 * np.log((p[a] + q[a]) / 2 / q[a])}),
        ({"name": "hpd"}, compute_hpd_weights),
        ({"reinforce": False}, functools.partial(compute_hpd_weights, reinforce=False)),
        (
            {"student_sampling": False},
            functools.partial(compute_hpd_weights, student_sampling=False),
        ),
        (
            {"name": "tests.custom_objectives:powered_seqkd", "options": {"power": 2}},
            lambda p, q, a, _: {a: p[a] ** 2},
        ),
    ],
)
def test_weighted_objectives_follow_their_formulas(settings, weights):
    loss, _, gradient = run_objective(build_objective_spec(ObjectiveConfig(**settings)).objective)
    for index, (p, q) in enumerate(zip(P, Q, strict=True)):
        weighted = weights(p, q, EXPERT[index], SAMPLED[index]).items()
        assert loss[index] == pytest.approx(-sum(w * np.log(q[a]) for a, w in weighted), abs=1e-5)
        expected = sum(w * (q - np.eye(len(q))[a]) for a, w in weighted)
        chex.assert_trees_all_close(gradient[index], expected, atol=1e-5)


def test_hpd_keeps_the_teachers_weight_where_they_agree_or_q_underflows():
    student, teacher = [[0, 0], [-200, 0]], [[0, 0], [0, 0]]
    objective = functools.partial(hpd, student_sampling=False)
    loss, _, _ = run_objective(objective, student, teacher, tokens=[0, 0])
    chex.assert_trees_all_close(loss, np.array([0.5 * np.log(2), 0.5 * 200]))


def compute_reference_kd(student, divergence, beta, temperature, sft_weight):
    p, q = (scipy.special.softmax(x / temperature, axis=1) for x in (TEACHER, student))
    m, relative_entropy = beta * p + (1 - beta) * q, functools.partial(scipy.stats.entropy, axis=1)
    value = {
        "forward_kl": relative_entropy(p, q),
        "reverse_kl": relative_entropy(q, p),
        "jsd": beta * relative_entropy(p, m) + (1 - beta) * relative_entropy(q, m),
    }[divergence]
    nll = -scipy.special.log_softmax(student, axis=1)[np.arange(len(EXPERT)), EXPERT]
    return temperature**2 * value + sft_weight * nll


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(("temperature", "sft_weight"), [(1, 0), (2.5, 0.3)])
def test_kd_equals_scipy_in_value_and_finite_differences(divergence, temperature, sft_weight):
    settings = {"divergence": divergence, "temperature": temperature, "sft_weight": sft_weight}
    loss, _, gradient = run_objective(functools.partial(kd, beta=0.3, **settings))
    reference_kd = functools.partial(compute_reference_kd, beta=0.3, **settings)
    steps = 1e-5 * np.eye(7)
    slopes = [(reference_kd(STUDENT + h) - reference_kd(STUDENT - h)) / 2e-5 for h in steps]
    expected = reference_kd(STUDENT), np.stack(slopes, 1)
    chex.assert_trees_all_close((loss, gradient), expected, atol=2e-5)


@pytest.mark.parametrize(("beta", "expected"), [(0.1, 0.0336030), (0.9, 0.0430741)])
def test_jsd_beta_is_the_teachers_mixture_weight(beta, expected):
    # p = (0.9, 0.1), q = (0.5, 0.5); m is (0.54, 0.46) at 0.1 and (0.86, 0.14) at 0.9.
    objective = build_objective_spec(
        ObjectiveConfig(name="kd", divergence="jsd", beta=beta)
    ).objective
    loss, _, _ = run_objective(objective, np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]), tokens=[0])
    assert loss[0] == pytest.approx(expected, abs=1e-6)


def test_kl_of_nearly_equal_logits_agrees_with_float64():
    rng = np.random.default_rng(0)
    first = rng.normal(0, 3, (64, 5000)).astype(np.float32)
    second = first + rng.normal(0, 1e-3, first.shape).astype(np.float32)
    p, q = (scipy.special.softmax(x.astype(np.float64), axis=1) for x in (first, second))
    actual = kl(jax.nn.log_softmax(first), jax.nn.log_softmax(second))
    chex.assert_trees_all_close(np.array(actual), scipy.stats.entropy(p, q, axis=1), rtol=1e-2)


@pytest.mark.parametrize(
    "objective",
    [*BUILT_IN.values(), *(functools.partial(kd, divergence=d) for d in ("reverse_kl", "jsd"))],
)
def test_probabilities_that_underflow_leave_everything_finite(objective):
    loss, _, gradient = run_objective(objective, STUDENT * 1e4, TEACHER * 1e4, cls=Distribution)
    chex.assert_tree_all_finite((loss, gradient))


def test_samples_follow_the_student_distribution():
    logits = np.random.default_rng(0).normal(size=700)  # two blocks and part of a third
    impossible = [0, 255, 256, 699]
    logits[impossible] = -np.inf
    sample_count = 100_000
    sample = jax.jit(lambda keys: Distribution(jnp.tile(logits, (sample_count, 1))).sample(keys))
    counts = np.bincount(sample(jax.random.split(jax.random.key(0), sample_count)), minlength=700)
    assert len(counts) == 700
    assert not counts[impossible].any()
    expected = sample_count * scipy.special.softmax(logits)
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_objective_requirements_are_inferred_by_tracing():
    specs = {name: build_objective_spec(ObjectiveConfig(name=name)) for name in BUILT_IN}

    def select_names(condition):
        return {name for name, spec in specs.items() if condition(spec)}

    assert select_names(lambda spec: not spec.needs_teacher) == {"sft", "grpo"}
    on_policy = select_names(lambda spec: spec.on_policy_fraction)
    assert on_policy == {"mopd", "opd", "gkd", "minillm", "grpo"}
    assert select_names(lambda spec: spec.needs_future_gap) == {"minillm"}
    assert select_names(lambda spec: spec.needs_teacher_logits) == {"kd", "gkd", "minillm"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "hdp"}, "not one of hpd, sft"),
        ({"name": "nowhere:loss"}, "cannot import 'nowhere:loss'"),
        ({"name": "hpd", "temperature": 2}, "objective.temperature does not apply to hpd"),
        ({"name": "gkd", "temperature": 2}, "set rollout.temperature"),
        ({"name": "mopd", "on_policy_fraction": 0.5}, "on_policy_fraction does not apply to mopd"),
        ({"name": "kd", "options": {"temperature": 2}}, "for a user-defined function"),
        ({"name": "tests.custom_objectives:powered_seqkd"}, "missing a required.*power"),
        ({"name": "tests.custom_objectives.already_averaged"}, "one value for each target"),
    ],
)
def test_invalid_objective_config_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        build_objective_spec(ObjectiveConfig(**settings))
