"""An objective's input: a chunk of targets, and each model's distribution at them.

An objective runs under `jax.jit`, so a value that it does not read is never computed.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

_SAMPLING_BLOCK_SIZE = 256
_MASKED_LOGIT = -1e30  # a logit whose probability is 0, but whose differences stay finite


@dataclasses.dataclass(frozen=True)
class Distribution:
    """One model's next-token distribution at each of N targets, in float32.

    All `stop_token_ids` count as one event, so the loss ignores which of them ends a response.
    """

    logits_NV: jax.Array
    stop_token_ids: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)

    def log_probs(self, temperature: float = 1.0) -> jax.Array:
        """Return [N, V] log-probabilities, with all stop tokens merged into the first."""
        logits_NV = self.logits_NV / temperature
        if len(self.stop_token_ids) > 1:
            stop_token_ids, token_V = jnp.array(self.stop_token_ids), jnp.arange(logits_NV.shape[1])
            any_stop_N1 = jax.nn.logsumexp(logits_NV[:, stop_token_ids], axis=1, keepdims=True)
            logits_NV = jnp.where(jnp.isin(token_V, stop_token_ids), _MASKED_LOGIT, logits_NV)
            logits_NV = jnp.where(token_V == stop_token_ids[0], any_stop_N1, logits_NV)
        # Not `log_softmax`: XLA's CPU backend fuses that with the head's product, which it slows.
        return logits_NV - jax.nn.logsumexp(logits_NV, axis=1, keepdims=True)

    def log_prob(self, token_N: jax.Array) -> jax.Array:
        """Return the log-probability of `token_N` at each target."""
        chex.assert_shape(token_N, self.logits_NV.shape[:1])
        if len(self.stop_token_ids) <= 1:
            return self._gather_log_probs(token_N[:, None])[:, 0]
        stops_NS = jnp.tile(jnp.array(self.stop_token_ids), (len(token_N), 1))
        log_probs = self._gather_log_probs(jnp.column_stack([token_N, stops_NS]))
        is_stop_N = (token_N[:, None] == stops_NS).any(axis=1)
        return jnp.where(is_stop_N, jax.nn.logsumexp(log_probs[:, 1:], axis=1), log_probs[:, 0])

    def _gather_log_probs(self, tokens_NS: jax.Array) -> jax.Array:
        row_max_N1, blocks = self._compute_block_mass()
        logits_NS = jnp.take_along_axis(self.logits_NV, tokens_NS, axis=1)
        return logits_NS - row_max_N1 - jnp.log(blocks.sum(axis=2).sum(axis=1, keepdims=True))

    def sample(self, key_N: jax.Array) -> jax.Array:
        """Sample one token at each target: first a block of the vocabulary, then a token in it.

        That takes two random numbers per target, where `jax.random.categorical` takes V.
        """
        blocks = jax.lax.stop_gradient(self._compute_block_mass()[1])
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(key_N)
        block_N = _invert_cdf(blocks.sum(axis=2), uniforms[:, 0])
        offset_N = _invert_cdf(blocks[jnp.arange(len(blocks)), block_N], uniforms[:, 1])
        return block_N * _SAMPLING_BLOCK_SIZE + offset_N

    def _compute_block_mass(self) -> tuple[jax.Array, jax.Array]:
        """Sampling and normalizers both start from this, so that XLA computes it once."""
        row_max_N1 = jax.lax.stop_gradient(self.logits_NV.max(axis=1, keepdims=True))
        padding = (0, 0), (0, -self.logits_NV.shape[1] % _SAMPLING_BLOCK_SIZE)
        mass_NV = jnp.pad(jnp.exp(self.logits_NV - row_max_N1), padding)
        return row_max_N1, mass_NV.reshape(len(mass_NV), -1, _SAMPLING_BLOCK_SIZE)


def _invert_cdf(mass: jax.Array, uniform_N: jax.Array) -> jax.Array:
    # A parallel cumulative sum can rise by rounding where the mass is 0; exclude those indices.
    cumulative = jnp.where(mass > 0, jnp.cumsum(mass, axis=1), 0)
    return jnp.argmax(cumulative > (uniform_N * cumulative.max(axis=1))[:, None], axis=1)


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Values for targets that the student sampled."""

    log_mu_N: jax.Array  # the token's log-probability when it was sampled
    outcome_N: jax.Array  # its response's advantage in reward over the prompt's other responses
    later_gap_N: jax.Array  # the mean of log p - log q over its response's later tokens


class Pair(NamedTuple):
    """Values for targets in a chosen or a rejected response."""

    margin_N: jax.Array  # the chosen response's summed log q - log p, minus the rejected one's
    sign_N: jax.Array  # 1 in the chosen response, and -1 in the rejected one
    share_N: jax.Array  # 1 over the pair's number of targets


@dataclasses.dataclass(frozen=True)
class Targets:
    """N positions whose next token is part of a response, in no particular order."""

    token_N: jax.Array  # the response's next token
    key_N: jax.Array  # a random key that depends on seed, step, example and position alone
    student: Distribution
    optional_teacher: Distribution | None = None
    optional_rollout: Rollout | None = None
    optional_pair: Pair | None = None

    @property
    def teacher(self) -> Distribution:
        """An objective that reads this needs a teacher."""
        assert self.optional_teacher is not None
        return self.optional_teacher

    @property
    def rollout(self) -> Rollout:
        """An objective that reads this, or `ratio_N`, trains on the student's own rollouts."""
        assert self.optional_rollout is not None
        return self.optional_rollout

    @property
    def pair(self) -> Pair:
        """An objective that reads this trains on preferences. Its loss is summed over a pair."""
        assert self.optional_pair is not None
        return self.optional_pair

    @property
    def ratio_N(self) -> jax.Array:
        """q / mu: 1 up to rounding, until the student changes."""
        return jnp.exp(self.student.log_prob(self.token_N) - self.rollout.log_mu_N)


class Loss(NamedTuple):
    """A loss and any metrics at each target. The step takes the mean of each over its targets."""

    loss_N: jax.Array
    metrics: dict[str, jax.Array] | None = None


Objective = Callable[[Targets], Loss]
