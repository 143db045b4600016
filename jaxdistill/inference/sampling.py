"""Samples tokens from logits."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdistill.objectives.targets import Distribution


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """Temperature applies first, then top-k, then top-p, as in `transformers`."""

    vocabulary_size: int  # further rows of the LM head are never sampled
    stop_token_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    def sample_tokens(self, logits_NV: jax.Array, key_N: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return tokens and their log-probabilities under the sampling distribution."""
        logits_NV = logits_NV[:, : self.vocabulary_size]
        if self.temperature == 0:  # the log-probability is 0; the product propagates NaN logits
            return logits_NV.argmax(axis=1), 0 * logits_NV.max(axis=1)
        logits_NV /= self.temperature
        if self.top_k and self.top_k < self.vocabulary_size:
            threshold_N1 = jax.lax.top_k(logits_NV, self.top_k)[0].min(axis=1, keepdims=True)
            logits_NV = jnp.where(logits_NV < threshold_N1, -jnp.inf, logits_NV)
        if self.top_p < 1:
            logits_NV = jnp.where(_is_outside_nucleus(logits_NV, self.top_p), -jnp.inf, logits_NV)
        distribution = Distribution(logits_NV, stop_token_ids=self.stop_token_ids)
        token_N = distribution.sample(key_N)
        return token_N, distribution.log_prob(token_N)


def _is_outside_nucleus(logits_NV: jax.Array, top_p: float) -> jax.Array:
    """Mask all but the smallest set of most likely tokens whose probability reaches `top_p`.

    Sorting the vocabulary would take longer than the forward pass. Positive floats are ordered
    like their bit patterns, so this does a binary search over the bits of the threshold.
    """
    mass_NV = jnp.exp(logits_NV - logits_NV.max(axis=1, keepdims=True))
    required_mass_N = top_p * mass_NV.sum(axis=1)

    def is_below(bits_N: jax.Array) -> jax.Array:
        return mass_NV < jax.lax.bitcast_convert_type(bits_N, jnp.float32)[:, None]

    def try_bit(index: jax.Array, bits_N: jax.Array) -> jax.Array:
        candidate_N = bits_N | 1 << 29 - index  # bit 29 is the highest set bit of 1.0
        kept_mass_N = jnp.where(is_below(candidate_N), 0, mass_NV).sum(axis=1)
        return jnp.where(kept_mass_N >= required_mass_N, candidate_N, bits_N)

    return is_below(jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(mass_NV), jnp.int32)))
