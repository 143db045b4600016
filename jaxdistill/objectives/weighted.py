"""Objectives of the form -sum stop_gradient(w) log q(a), over one or two tokens a at a target.

q is the student, p the teacher and a* the data set's token. The source is Zhu et al., "Hybrid
Policy Distillation for LLMs" (arXiv 2604.20244): its Table 1 and Algorithm 1.
"""

import chex
import jax
import jax.numpy as jnp

from jaxdistill.objectives.targets import Loss, Targets


def weighted_nll(weight_N: jax.Array, log_q_N: jax.Array) -> jax.Array:
    chex.assert_equal_shape([weight_N, log_q_N])
    return -jax.lax.stop_gradient(weight_N) * log_q_N


def _get_log_p_and_q(targets: Targets, token_N: jax.Array) -> tuple[jax.Array, jax.Array]:
    return targets.teacher.log_prob(token_N), targets.student.log_prob(token_N)


def _compute_gap(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """k = q (log p - log q): positive where q < p."""
    return jnp.exp(log_q) * (log_p - log_q)


def sft(targets: Targets) -> Loss:
    """w(a*) = 1."""
    return Loss(-targets.student.log_prob(targets.token_N))


def seqkd(targets: Targets) -> Loss:
    """w(a*) = p."""
    log_p, log_q = _get_log_p_and_q(targets, targets.token_N)
    return Loss(weighted_nll(jnp.exp(log_p), log_q))


def rkld(targets: Targets) -> Loss:
    """w(a*) = q (log p - log q)."""
    log_p, log_q = _get_log_p_and_q(targets, targets.token_N)
    return Loss(weighted_nll(_compute_gap(log_p, log_q), log_q))


def jsd(targets: Targets) -> Loss:
    """w(a*) = q (log m - log q) / 2, with m = (p + q) / 2."""
    log_p, log_q = _get_log_p_and_q(targets, targets.token_N)
    log_m = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    return Loss(weighted_nll(_compute_gap(log_m, log_q) / 2, log_q))


def hpd(targets: Targets, *, student_sampling: bool = True, reinforce: bool = True) -> Loss:
    """Weights a*, and one token a sampled from the student:

    w(a*) = 2 p + k   if k(a*) > 0 and k(a) < 0
          = k         if k(a*) < 0
          = p + k     otherwise
    w(a)  = k(a)      if a is not a* and k(a) < 0, else 0
    """
    # Sampling a* itself triggers neither rule on a, which leaves equation 12.
    sampled = targets.student.sample(targets.key_N) if student_sampling else targets.token_N
    log_p, log_q = _get_log_p_and_q(targets, targets.token_N)
    log_p_sampled, log_q_sampled = _get_log_p_and_q(targets, sampled)
    # Branch on log p - log q, because k itself underflows to 0 where q is tiny.
    q_below_p, q_above_p = log_p > log_q, log_p < log_q
    is_penalized = (log_p_sampled < log_q_sampled) & (sampled != targets.token_N)
    doubled = q_below_p & is_penalized & reinforce
    p_coefficient = jnp.select([doubled, q_above_p], [2, 0], default=1)
    weight = p_coefficient * jnp.exp(log_p) + _compute_gap(log_p, log_q)
    weight_sampled = jnp.where(is_penalized, _compute_gap(log_p_sampled, log_q_sampled), 0)
    return Loss(
        weighted_nll(weight, log_q) + weighted_nll(weight_sampled, log_q_sampled),
        {
            "hpd/doubled": doubled,
            "hpd/raised": p_coefficient == 1,
            "hpd/lowered": q_above_p,
            "hpd/draw_lowered": is_penalized,
        },
    )
