"""FlashAttention's online softmax (Dao et al., 2022).

Q and S are the queries and keys of a block; leading axes are batch axes. Scores are in base 2,
because GPUs implement `exp2` in hardware.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

SAVED_NAME = "attention"  # the residuals' name in remat policies
_MASKED = -1e30  # finite, so that a block with no visible key gives no NaN

matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def compute_scores(query_QH: jax.Array, key_HS: jax.Array, mask_QS: jax.Array | None) -> jax.Array:
    scores_QS = matmul(query_QH, key_HS) * (query_QH.shape[-1] ** -0.5 / math.log(2))
    return scores_QS if mask_QS is None else jnp.where(mask_QS, scores_QS, _MASKED)


class OnlineSoftmax(NamedTuple):
    """The running state of a softmax-weighted mean of values."""

    row_max_Q: jax.Array
    denominator_Q: jax.Array
    numerator_QH: jax.Array

    @classmethod
    def init(cls, query_QH: jax.Array) -> "OnlineSoftmax":
        zeros_Q = jnp.zeros(query_QH.shape[:-1], jnp.float32)
        return cls(zeros_Q + _MASKED, zeros_Q, jnp.zeros(query_QH.shape, jnp.float32))

    def add_block(self, scores_QS: jax.Array, value_SH: jax.Array) -> "OnlineSoftmax":
        row_max_Q = jnp.maximum(self.row_max_Q, scores_QS.max(-1))
        weights_QS = jnp.exp2(scores_QS - row_max_Q[..., None])
        scale_Q = jnp.exp2(self.row_max_Q - row_max_Q)
        denominator_Q = scale_Q * self.denominator_Q + weights_QS.sum(-1)
        numerator_QH = scale_Q[..., None] * self.numerator_QH
        numerator_QH += matmul(weights_QS.astype(value_SH.dtype), value_SH)
        return OnlineSoftmax(row_max_Q, denominator_Q, numerator_QH)

    def merge_first_axis(self) -> "OnlineSoftmax":
        """Combine states computed over disjoint sets of keys."""
        row_max_Q = self.row_max_Q.max(0)
        scale = jnp.exp2(self.row_max_Q - row_max_Q)
        denominator_Q = (scale * self.denominator_Q).sum(0)
        numerator_QH = (scale[..., None] * self.numerator_QH).sum(0)
        return OnlineSoftmax(row_max_Q, denominator_Q, numerator_QH)

    @property
    def output_QH(self) -> jax.Array:
        return self.numerator_QH / self.denominator_Q[..., None]

    @property
    def logsumexp_Q(self) -> jax.Array:
        return self.row_max_Q + jnp.log2(self.denominator_Q)
