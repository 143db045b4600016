"""Objectives on pairs of a chosen and a rejected response. The teacher is the reference model."""

import jax
import jax.numpy as jnp

from jaxdistill.objectives.targets import Loss, Pair, Targets
from jaxdistill.objectives.weighted import weighted_nll

PER_PAIR = "pair/"  # starts the name of a metric that is a mean over pairs, not targets
_TIE_TOLERANCE = 1e-3


def dpo(targets: Targets, *, beta: float = 0.1) -> Loss:
    """-log sigmoid(beta margin) for each pair (Rafailov et al., arXiv 2305.18290)."""
    margin_N, sign_N, share_N = targets.pair
    weight_N = sign_N * beta * jax.nn.sigmoid(-beta * margin_N)
    surrogate_N = weighted_nll(weight_N, targets.student.log_prob(targets.token_N))
    value_N = -share_N * jax.nn.log_sigmoid(beta * margin_N)
    return Loss(value_N + (surrogate_N - jax.lax.stop_gradient(surrogate_N)))


def compute_pair_metrics(pair: Pair) -> dict[str, jax.Array]:
    is_tie_N = jnp.abs(pair.margin_N) < _TIE_TOLERANCE
    return {
        "pairs": pair.share_N,
        f"{PER_PAIR}accuracy": pair.share_N * jnp.where(is_tie_N, 0.5, pair.margin_N > 0),
        f"{PER_PAIR}margin": pair.share_N * pair.margin_N,
    }


@jax.vmap
def find_pairs(gap_T: jax.Array, sequence_T: jax.Array, weight_T: jax.Array) -> Pair:
    """`gap_T` is log p - log q. A pair is contiguous, and its chosen response has an even index."""
    sign_T, is_target_T = 1.0 - 2 * (sequence_T % 2), weight_T > 0
    segment_T = jnp.cumsum(jnp.diff(sequence_T // 2, prepend=sequence_T[:1] // 2) != 0)

    def sum_by_pair(value_T: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(is_target_T * value_T, segment_T, len(value_T))[segment_T]

    return Pair(sum_by_pair(-sign_T * gap_T), sign_T, 1 / sum_by_pair(jnp.ones_like(gap_T)).clip(1))
