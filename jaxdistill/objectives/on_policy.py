"""Objectives on the student's own rollouts.

q is the student, p the teacher, and mu the distribution that the token a was sampled from.
"""

import jax
import jax.numpy as jnp

from jaxdistill.objectives.divergences import kd
from jaxdistill.objectives.targets import Loss, Targets
from jaxdistill.objectives.weighted import weighted_nll


def mopd(
    targets: Targets, *, alpha: float = 1.0, ratio_low: float = 0.5, ratio_high: float = 5.0
) -> Loss:
    """w(a) = omega (log p - log q + alpha A_outcome): the MiMo-V2-Flash report, section 4.4."""
    advantage_N = compute_log_prob_gap(targets) + alpha * targets.rollout.outcome_N
    return _compute_policy_loss(targets, advantage_N, ratio_low, ratio_high)


def gkd(targets: Targets, *, divergence: str = "jsd", beta: float = 0.5) -> Loss:
    """An exact divergence at each position (Agarwal et al., arXiv 2306.13649)."""
    return kd(targets, divergence=divergence, beta=beta)


def minillm(targets: Targets, *, ratio_low: float = 0.5, ratio_high: float = 5.0) -> Loss:
    """KL(q || p), plus w(a) = omega R for the later tokens (Gu et al., arXiv 2306.08543)."""
    later = _compute_policy_loss(targets, targets.rollout.later_gap_N, ratio_low, ratio_high)
    return Loss(kd(targets, divergence="reverse_kl").loss_N + later.loss_N, later.metrics)


def grpo(
    targets: Targets,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    keep_clipped_gradient: bool = False,
    kl_weight: float = 0.0,
) -> Loss:
    """w(a) = r A_outcome, and 0 once r has passed the bound that A pushes it towards.

    The bounds are DAPO's (arXiv 2503.14476). GPPO (arXiv 2508.07629) keeps bound x A there.
    """
    ratio_N, advantage_N = targets.ratio_N, targets.rollout.outcome_N
    bound_N = jnp.where(advantage_N > 0, 1 + clip_high, 1 - clip_low)
    clipped_N = (ratio_N - bound_N) * advantage_N > 0
    weight_N = jnp.where(clipped_N, bound_N * keep_clipped_gradient, ratio_N) * advantage_N
    loss_N = weighted_nll(weight_N, targets.student.log_prob(targets.token_N))
    metrics = {"clipped_fraction": clipped_N}
    if not keep_clipped_gradient:
        metrics["dropped_fraction"] = clipped_N
    if kl_weight:
        gap_N = compute_log_prob_gap(targets)
        metrics["reference_kl"] = ratio_N * (jnp.expm1(gap_N) - gap_N)  # its mean is KL(q || p)
        loss_N += kl_weight * metrics["reference_kl"]
    return Loss(loss_N, metrics)


def _compute_policy_loss(targets: Targets, advantage_N: jax.Array, low: float, high: float) -> Loss:
    """omega is the ratio q / mu inside the bounds, and 0 outside: dropped, not clamped."""
    ratio_N = targets.ratio_N
    kept_N = (low <= ratio_N) & (ratio_N <= high)
    weight_N = jnp.where(kept_N, ratio_N, 0) * advantage_N
    loss_N = weighted_nll(weight_N, targets.student.log_prob(targets.token_N))
    return Loss(loss_N, {"advantage": advantage_N, "dropped_fraction": ~kept_N})


def compute_log_prob_gap(targets: Targets) -> jax.Array:
    return targets.teacher.log_prob(targets.token_N) - targets.student.log_prob(targets.token_N)


def average_future_values(value_BT: jax.Array, positions_BT: jax.Array) -> jax.Array:
    """Return the mean of `value_BT` over each target's later tokens in its response, or 0."""

    def combine[T: tuple[jax.Array, ...]](later: T, earlier: T) -> tuple[jax.Array, ...]:
        continues, total, count = earlier
        return continues * later[0], total + continues * later[1], count + continues * later[2]

    continues_BT = (jnp.diff(positions_BT, append=0) == 1).astype(jnp.float32)
    next_BT = continues_BT * jnp.roll(value_BT, -1, axis=1)
    _, total_BT, count_BT = jax.lax.associative_scan(
        combine, (continues_BT, next_BT, continues_BT), reverse=True, axis=1
    )
    return total_BT / jnp.maximum(count_BT, 1)
