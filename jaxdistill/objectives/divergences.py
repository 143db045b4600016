"""Exact divergences over the whole vocabulary. q is the student and p the teacher."""

import math

import chex
import jax
import jax.numpy as jnp

from jaxdistill.objectives.targets import Loss, Targets


def kl(log_p_NV: jax.Array, log_q_NV: jax.Array) -> jax.Array:
    """KL(p || q), as the sum of p log(p/q) - p + q.

    No term of that sum is negative, and rounding in either normalizer cancels, so near-equal
    distributions get an accurate result where the sum of p log(p/q) gives noise.
    """
    chex.assert_equal_shape([log_p_NV, log_q_NV])
    p, log_ratio = jnp.exp(log_p_NV), log_p_NV - log_q_NV
    small = jnp.clip(log_ratio, -1, 1)  # keeps the unused branch, and its gradient, finite
    near = p * (jnp.expm1(-small) + small)
    far = p * (log_ratio - 1) + jnp.exp(log_q_NV)
    return jnp.maximum(jnp.where(jnp.abs(log_ratio) < 1, near, far).sum(axis=1), 0)


def generalized_jsd(log_p_NV: jax.Array, log_q_NV: jax.Array, beta: float) -> jax.Array:
    """beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q."""
    log_m_NV = jnp.logaddexp(log_p_NV + math.log(beta), log_q_NV + math.log1p(-beta))
    return beta * kl(log_p_NV, log_m_NV) + (1 - beta) * kl(log_q_NV, log_m_NV)


def kd(
    targets: Targets,
    *,
    divergence: str = "forward_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    sft_weight: float = 0.0,
) -> Loss:
    """temperature^2 * divergence - sft_weight * log q(a*)."""
    log_p, log_q = targets.teacher.log_probs(temperature), targets.student.log_probs(temperature)
    divergence_N = {
        "forward_kl": lambda: kl(log_p, log_q),
        "reverse_kl": lambda: kl(log_q, log_p),
        "jsd": lambda: generalized_jsd(log_p, log_q, beta),
    }[divergence]()
    nll_N = -targets.student.log_prob(targets.token_N)
    return Loss(temperature**2 * divergence_N + sft_weight * nll_N)


def compute_eval_metrics(targets: Targets) -> Loss:
    """Compute the student's entropy, and both KLs if there is a teacher."""
    log_q = targets.student.log_probs()
    metrics = {"entropy": -(jnp.exp(log_q) * log_q).sum(axis=1)}
    if targets.optional_teacher is not None:
        log_p = targets.teacher.log_probs()
        metrics |= {"kl": kl(log_p, log_q), "reverse_kl": kl(log_q, log_p)}
    return Loss(jnp.zeros(len(log_q)), metrics)
