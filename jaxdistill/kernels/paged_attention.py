"""Attention from each sequence's last token to its KV cache, reading only the visible pages."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdistill.distributed.hardware import get_current_chip
from jaxdistill.kernels.attention import FUSED, select_backend
from jaxdistill.kernels.attention.fused import Ref, Tiling, create_pallas_call
from jaxdistill.kernels.attention.softmax import OnlineSoftmax, compute_scores
from jaxdistill.kernels.kv_cache import DecodeBatch, KVPages, shard_by_head
from jaxdistill.utils.arithmetic import ceil_div

_TILING = Tiling(outer=16, inner=64, warps=4, stages=3)  # tensor cores need at least 16 queries
_TARGET_PROGRAM_COUNT = 1024  # enough to saturate a GPU's memory bandwidth
_MAX_SPLITS = 32


def attend_paged(
    query_BTKGH: jax.Array, pages: KVPages, batch: DecodeBatch, group_size: int, window: int | None
) -> jax.Array:
    def attend_shard(query_BTKGH: jax.Array, pages: KVPages, batch: DecodeBatch) -> jax.Array:
        query_TKGH, batch = jax.tree.map(lambda x: x[0], (query_BTKGH, batch))
        batch, start_T = _apply_window(batch, window, pages.page_size) if window else (batch, None)
        if select_backend(get_current_chip(), query_TKGH.dtype, query_TKGH.shape[-1]) is FUSED:
            output_TKGH = _attend_fused(query_TKGH, batch, start_T, pages)
        else:
            size = math.gcd(len(query_TKGH), group_size)
            output_TKGH = _attend_in_groups(query_TKGH, batch, start_T, pages, size)
        return output_TKGH.astype(query_TKGH.dtype).reshape(query_BTKGH.shape)

    return shard_by_head(attend_shard)(query_BTKGH, pages, batch)


def _apply_window(batch: DecodeBatch, window: int, page_size: int) -> tuple[DecodeBatch, jax.Array]:
    """Return `batch` without the pages before each window, and the window's offset in its page."""
    position_T = jnp.maximum(batch.position_BT + 1 - window, 0)
    private_index_T = batch._replace(position_BT=position_T).get_table_position(page_size)
    index_T = jnp.where(position_T < batch.shared_length_BT, position_T, private_index_T)
    skipped_pages_T, start_T = jnp.divmod(index_T, page_size)
    entries_TJ = skipped_pages_T[:, None] + jnp.arange(batch.page_table_BTJ.shape[1])
    shifted_batch = batch._replace(
        position_BT=batch.position_BT - skipped_pages_T * page_size,
        shared_length_BT=batch.shared_length_BT - skipped_pages_T * page_size,
        page_table_BTJ=jnp.take_along_axis(batch.page_table_BTJ, entries_TJ, axis=1, mode="clip"),
    )
    return shifted_batch, start_T


def _is_visible(
    index: jax.Array, start: jax.Array | None, shared: jax.Array, last: jax.Array, page_size: int
) -> jax.Array:
    private_start = shared + -shared % page_size
    is_filled = (index < shared) | (private_start <= index) & (index <= last)
    return is_filled if start is None else is_filled & (start <= index)


def _attend_in_groups(
    query_TKGH: jax.Array, batch: DecodeBatch, start_T: Any, pages: KVPages, group_size: int
) -> jax.Array:
    """Loop over pages for `group_size` sequences at a time, up to the longest in the group."""
    page_size = pages.page_size

    def attend_group(inputs: tuple[jax.Array, DecodeBatch, jax.Array | None]) -> jax.Array:
        query_TKGH, batch, start_T = inputs
        start_T1 = None if start_T is None else start_T[:, None]
        shared_T1 = batch.shared_length_BT[:, None]
        last_T1 = batch.get_table_position(page_size)[:, None]

        def add_page(entry: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            page_T = batch.page_table_BTJ[:, entry]
            key_TKHS, value_TKSH = (x.at[0, page_T].get(mode="clip") for x in pages)
            index_S = entry * page_size + jnp.arange(page_size)
            visible_TS = _is_visible(index_S, start_T1, shared_T1, last_T1, page_size)
            scores_TKGS = compute_scores(query_TKGH, key_TKHS, visible_TS[:, None, None])
            return state.add_block(scores_TKGS, value_TKSH)

        page_count = last_T1.max() // page_size + 1
        return jax.lax.fori_loop(0, page_count, add_page, OnlineSoftmax.init(query_TKGH)).output_QH

    inputs = query_TKGH, batch, start_T
    groups = jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), inputs)
    return jax.lax.map(attend_group, groups)


def _attend_fused(
    query_TKGH: jax.Array, batch: DecodeBatch, start_T: jax.Array | None, pages: KVPages
) -> jax.Array:
    """Run a program per sequence and KV head, and in small batches also per split of the keys."""
    batch_size, heads, group_size, _ = query_TKGH.shape
    page_count, page_size = pages.keys_BPKHS.shape[1], pages.page_size
    block_size = math.gcd(page_size, _TILING.inner)
    splits = min(ceil_div(_TARGET_PROGRAM_COUNT, batch_size * heads), _MAX_SPLITS)
    padding = max(_TILING.outer, pl.next_power_of_2(group_size)) - group_size
    query_TKQH = jnp.pad(query_TKGH, ((0, 0), (0, 0), (0, padding), (0, 0)))

    def attend_split(query: Ref, start_T: Ref, shared_T: Ref, last_T: Ref, *refs: Ref) -> None:
        table, keys, values, *outputs = refs
        sequence, head, split = map(pl.program_id, range(3))
        query_QH, shared, last = query[sequence, head], shared_T[sequence], last_T[sequence]
        start = None if start_T is None else start_T[sequence]

        def add_keys(step: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
            first = (step * splits + split) * block_size
            page = table[sequence, jax.lax.div(first, page_size)]
            span = pl.ds(pl.multiple_of(jax.lax.rem(first, page_size), block_size), block_size)
            visible_S = _is_visible(first + jnp.arange(block_size), start, shared, last, page_size)
            scores_QS = compute_scores(query_QH, keys[0, page, head, :, span], visible_S[None])
            return state.add_block(scores_QS, values[0, page, head, span])

        step_count = jax.lax.div(jax.lax.div(last, block_size) - split + splits, splits)
        state = jax.lax.fori_loop(0, step_count, add_keys, OnlineSoftmax.init(query_QH))
        for output, value in zip(outputs, state, strict=True):
            output[split, sequence, head] = value

    shapes: Any = jax.eval_shape(OnlineSoftmax.init, jnp.stack([query_TKQH] * splits))
    grid = batch_size, heads, splits
    call = create_pallas_call(attend_split, _TILING, grid=grid, out_shape=[*shapes])
    # A finished sequence is decoded for all `num_decode_steps`, possibly beyond its pages.
    table_length = batch.page_table_BTJ.shape[1] * page_size
    last_T = jnp.minimum(batch.get_table_position(page_size), table_length - 1)
    table_TJ = jnp.minimum(batch.page_table_BTJ, page_count - 1)
    partials = call(query_TKQH, start_T, batch.shared_length_BT, last_T, table_TJ, *pages)
    return OnlineSoftmax(*partials).merge_first_axis().output_QH[:, :, :group_size]
