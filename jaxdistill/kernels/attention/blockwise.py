"""Blockwise prefix-tree attention in plain JAX, for CPU and for float32 on GPU.

A query block skips fully masked key blocks. Arrays are split into blocks along a leading axis:
S is the positions of a block, and Q its G x S queries that share a KV head.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import einops
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxdistill.distributed.hardware import Chip, get_current_chip
from jaxdistill.kernels.attention.mask import NONE, TreeAttentionMask, is_visible
from jaxdistill.kernels.attention.softmax import SAVED_NAME, OnlineSoftmax, compute_scores, matmul

Arrays = tuple[jax.Array, ...]
_Residuals = tuple[jax.Array, jax.Array, jax.Array, TreeAttentionMask, jax.Array, jax.Array]


def select_block_size(chip: Chip, packed_length: int) -> int:
    config = chip.platform_config
    return config.short_block_size if packed_length <= 1024 else config.long_block_size


def attend(
    query_BTKGH: jax.Array, key_BTKH: jax.Array, value_BTKH: jax.Array, mask: TreeAttentionMask
) -> jax.Array:
    length = mask.ends.shape[1]
    size = math.gcd(length, select_block_size(get_current_chip(), length))
    output = _attend_blocks(
        einops.rearrange(query_BTKGH, "b (n s) k g h -> n b k (g s) h", s=size),
        einops.rearrange(key_BTKH, "b (n s) k h -> n b k s h", s=size),
        einops.rearrange(value_BTKH, "b (n s) k h -> n b k s h", s=size),
        jax.tree.map(lambda x: einops.rearrange(x, "b (n s) -> n b s", s=size), mask),
    )
    return einops.rearrange(output, "n b k (g s) h -> b (n s) k g h", s=size)


class _BlockSchedule(NamedTuple):
    """The key blocks that one query block attends to."""

    block: jax.Array
    key_blocks: jax.Array  # visible blocks first
    visible_count: jax.Array

    @classmethod
    def from_mask(cls, mask: TreeAttentionMask) -> Self:
        count, _, size = mask.ends.shape
        row_mask = jax.tree.map(lambda x: einops.rearrange(x, "n b s -> b (n s)"), mask)
        is_needed = (row_mask.classify_blocks(size, size) != NONE).any(axis=0)
        return cls(jnp.arange(count), jnp.argsort(~is_needed, axis=1), is_needed.sum(axis=1))

    def fold_blocks[T](self, add_keys: Callable[[jax.Array, T], T], initial: T) -> T:
        blocks, count = self.key_blocks, self.visible_count
        return jax.lax.fori_loop(0, count, lambda i, state: add_keys(blocks[i], state), initial)

    def score_block(
        self, query_BKQH: jax.Array, keys: jax.Array, mask: TreeAttentionMask, key_block: jax.Array
    ) -> jax.Array:
        size = mask.ends.shape[-1]
        query_S, key_S = (block * size + jnp.arange(size) for block in (self.block, key_block))
        start_BS1 = None if mask.starts is None else mask.starts[self.block][..., None]
        visible_BSS = is_visible(query_S[:, None], key_S, mask.ends[key_block][:, None], start_BS1)
        visible_BQS = jnp.tile(visible_BSS, (1, query_BKQH.shape[-2] // size, 1))
        return compute_scores(query_BKQH, keys[key_block].mT, visible_BQS[:, None])


def _run_forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: TreeAttentionMask
) -> tuple[jax.Array, _Residuals]:
    def attend_block(inputs: tuple[_BlockSchedule, jax.Array]) -> Arrays:
        schedule, query_BKQH = inputs

        def add_keys(key_block: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            scores_BKQS = schedule.score_block(query_BKQH, keys, mask, key_block)
            return state.add_block(scores_BKQS, values[key_block])

        state = schedule.fold_blocks(add_keys, OnlineSoftmax.init(query_BKQH))
        return state.output_QH.astype(values.dtype), state.logsumexp_Q

    results = jax.lax.map(attend_block, (_BlockSchedule.from_mask(mask), queries))
    outputs, logsumexps = checkpoint_name(results, SAVED_NAME)
    return outputs, (queries, keys, values, mask, outputs, logsumexps)


def _run_backward(residuals: _Residuals, d_outputs: jax.Array) -> tuple[jax.Array | None, ...]:
    queries, keys, values, mask, outputs, logsumexps = residuals
    dtype, scale = queries.dtype, queries.shape[-1] ** -0.5

    def differentiate_block(d_keys_values: Arrays, inputs: Any) -> tuple[Arrays, jax.Array]:
        schedule, (query_BKQH, d_output_BKQH, logsumexp_BKQ, mean_d_weight_BKQ) = inputs

        def add_keys(key_block: jax.Array, state: Arrays) -> Arrays:
            d_query_BKQH, d_keys, d_values = state
            key_BKSH = keys[key_block]
            scores_BKQS = schedule.score_block(query_BKQH, keys, mask, key_block)
            weights_BKQS = jnp.exp2(scores_BKQS - logsumexp_BKQ[..., None])
            d_weights_BKQS = matmul(d_output_BKQH, values[key_block].mT)
            centered_BKQS = d_weights_BKQS - mean_d_weight_BKQ[..., None]
            d_scores_BKQS = (weights_BKQS * centered_BKQS * scale).astype(dtype)
            d_key = matmul(d_scores_BKQS.mT, query_BKQH)
            d_value = matmul(weights_BKQS.astype(dtype).mT, d_output_BKQH)
            return (
                d_query_BKQH + matmul(d_scores_BKQS, key_BKSH),
                d_keys.at[key_block].add(d_key),
                d_values.at[key_block].add(d_value),
            )

        initial = (jnp.zeros(query_BKQH.shape, jnp.float32), *d_keys_values)
        d_query, d_keys, d_values = schedule.fold_blocks(add_keys, initial)
        return (d_keys, d_values), d_query.astype(dtype)

    mean_d_weights = (d_outputs.astype(jnp.float32) * outputs).sum(-1)
    zeros = jnp.zeros(keys.shape, jnp.float32)
    initial: Arrays = zeros, zeros
    inputs = _BlockSchedule.from_mask(mask), (queries, d_outputs, logsumexps, mean_d_weights)
    (d_keys, d_values), d_queries = jax.lax.scan(differentiate_block, initial, inputs)
    return d_queries, d_keys.astype(dtype), d_values.astype(dtype), None


_attend_blocks = jax.custom_vjp(lambda *inputs: _run_forward(*inputs)[0])
_attend_blocks.defvjp(_run_forward, _run_backward)
