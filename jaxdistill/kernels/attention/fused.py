"""Prefix-tree attention as Pallas GPU kernels: one forward and two backward.

cuDNN's kernel cannot express a tree mask. Each program computes one block of one head and loops
over the visible blocks, applying the mask only to partially visible ones. No sum depends on the
order in which programs run, so results are deterministic. A is the number of query heads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxdistill.distributed.hardware import get_current_chip
from jaxdistill.kernels.attention.mask import ALL, NONE, TreeAttentionMask, is_visible
from jaxdistill.kernels.attention.softmax import SAVED_NAME, OnlineSoftmax, compute_scores, matmul

Ref = Any


class Tiling(NamedTuple):
    outer: int  # the tokens that a program computes
    inner: int  # the tokens that it reads per loop iteration
    warps: int
    stages: int


def _select_tiling() -> Tiling:
    """Hopper and data-center Blackwell have 227 KB of shared memory, others as little as 99 KB."""
    has_large_memory = 9 <= get_current_chip().capability < 11
    return Tiling(128, 64, 8, 3) if has_large_memory else Tiling(64, 32, 4, 2)


def create_pallas_call(kernel: Callable[..., None], tiling: Tiling, **options: Any) -> Any:
    """On any platform but GPU, the kernel is interpreted."""
    params = triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    interpret = get_current_chip().platform != "gpu"
    return pl.pallas_call(kernel, compiler_params=params, interpret=interpret, **options)


def attend(
    query_BTKGH: jax.Array, key_BTKH: jax.Array, value_BTKH: jax.Array, mask: TreeAttentionMask
) -> jax.Array:
    """Fastest if the row length is a multiple of 128."""
    query_BTAH = jax.lax.collapse(query_BTKGH, 2, 4)
    return _attend(query_BTAH, key_BTKH, value_BTKH, mask).reshape(query_BTKGH.shape)


class _Schedule(NamedTuple):
    """The span of tokens that one program computes, and the blocks that it loops over."""

    span: Any
    size: int
    get_block: Callable[[jax.Array], jax.Array]  # fully visible blocks, then partially visible ones
    counts: tuple[jax.Array, jax.Array]  # the end index of each kind

    def fold_blocks[T](self, add_block: Callable[[Any, bool, T], T], state: T) -> T:
        """Call `add_block(span, is_masked, state)` for each block."""

        def visit_block(is_masked: bool, index: jax.Array, state: T) -> T:
            first = pl.multiple_of(self.get_block(index) * self.size, self.size)
            return add_block(pl.ds(first, self.size), is_masked, state)

        state = jax.lax.fori_loop(0, self.counts[0], functools.partial(visit_block, False), state)
        return jax.lax.fori_loop(*self.counts, functools.partial(visit_block, True), state)


def _get_indices(span: Any) -> jax.Array:
    return span.start + jnp.arange(span.size)


def _get_starts(mask: TreeAttentionMask, span: Any, new_axis: int) -> jax.Array | None:
    return None if mask.starts is None else jnp.expand_dims(mask.starts[span], new_axis)


def _score_block(
    query_QH: Any, outer: Any, key: Ref, mask: TreeAttentionMask, inner: Any, is_masked: bool
) -> Any:
    visible_QS = None
    if is_masked:
        indices = _get_indices(outer)[:, None], _get_indices(inner)[None]
        visible_QS = is_visible(*indices, mask.ends[inner][None], _get_starts(mask, outer, 1))
    return compute_scores(query_QH, key[inner].T, visible_QS)


def _attend_queries(schedule: _Schedule, mask: TreeAttentionMask, *refs: Ref) -> None:
    query, key, value, output, logsumexp = refs
    query_QH = query[schedule.span]

    def add_keys(inner: Any, is_masked: bool, state: OnlineSoftmax) -> OnlineSoftmax:
        scores_QS = _score_block(query_QH, schedule.span, key, mask, inner, is_masked)
        return state.add_block(scores_QS, value[inner])

    state = schedule.fold_blocks(add_keys, OnlineSoftmax.init(query_QH))
    output[schedule.span] = state.output_QH.astype(output.dtype)
    logsumexp[schedule.span] = state.logsumexp_Q


def _differentiate_queries(schedule: _Schedule, mask: TreeAttentionMask, *refs: Ref) -> None:
    query, key, value, d_output, logsumexp, mean_d_weight, d_query = refs
    query_QH, d_output_QH = query[schedule.span], d_output[schedule.span]
    logsumexp_Q1, mean_Q1 = logsumexp[schedule.span][:, None], mean_d_weight[schedule.span][:, None]

    def add_keys(inner: Any, is_masked: bool, d_query_QH: jax.Array) -> jax.Array:
        scores_QS = _score_block(query_QH, schedule.span, key, mask, inner, is_masked)
        weights_QS = jnp.exp2(scores_QS - logsumexp_Q1)
        d_scores_QS = weights_QS * (matmul(d_output_QH, value[inner].T) - mean_Q1)
        return d_query_QH + matmul(d_scores_QS.astype(key.dtype), key[inner])

    d_query_QH = schedule.fold_blocks(add_keys, jnp.zeros(query_QH.shape, jnp.float32))
    d_query[schedule.span] = (d_query_QH * query_QH.shape[1] ** -0.5).astype(d_query.dtype)


def _differentiate_keys(schedule: _Schedule, mask: TreeAttentionMask, *refs: Ref) -> None:
    query, key, value, d_output, logsumexp, mean_d_weight, d_key, d_value = refs
    key_SH, value_SH = key[schedule.span], value[schedule.span]
    index_S1, end_S1 = _get_indices(schedule.span)[:, None], mask.ends[schedule.span][:, None]

    def add_queries(inner: Any, is_masked: bool, state: tuple[Any, Any]) -> tuple[Any, Any]:
        query_QH, d_output_QH = query[inner], d_output[inner]
        mask_SQ = None
        if is_masked:
            index_1Q = _get_indices(inner)[None]
            mask_SQ = is_visible(index_1Q, index_S1, end_S1, _get_starts(mask, inner, 0))
        weights_SQ = jnp.exp2(compute_scores(key_SH, query_QH.T, mask_SQ) - logsumexp[inner][None])
        d_value_SH = state[1] + matmul(weights_SQ.astype(key.dtype), d_output_QH)
        d_scores_SQ = weights_SQ * (matmul(value_SH, d_output_QH.T) - mean_d_weight[inner][None])
        return state[0] + matmul(d_scores_SQ.astype(key.dtype), query_QH), d_value_SH

    zeros_SH = jnp.zeros(key_SH.shape, jnp.float32)
    d_key_SH, d_value[schedule.span] = schedule.fold_blocks(add_queries, (zeros_SH, zeros_SH))
    d_key[schedule.span] = d_key_SH * key_SH.shape[1] ** -0.5


def _launch_kernel(
    kernel: Callable[..., None],
    mask: TreeAttentionMask,
    inputs: tuple[jax.Array, ...],
    outputs: tuple[Any, ...],
    over_keys: bool = False,
) -> Any:
    """Run `kernel` on one head of one row of each array: [B, T, heads, H] or [B, A, T]."""
    (rows, length, heads, _), tiling = inputs[0].shape, _select_tiling()
    outer, inner = math.gcd(length, tiling.outer), math.gcd(length, tiling.inner)
    classify_blocks = mask.classify_blocks
    kinds = classify_blocks(inner, outer).mT if over_keys else classify_blocks(outer, inner)
    lists = jnp.argsort(-kinds, axis=-1), (kinds == ALL).sum(axis=-1), (kinds != NONE).sum(axis=-1)

    def run_program(blocks: Ref, full_counts: Ref, visible_counts: Ref, *refs: Ref) -> None:
        # Start the longest loops first, so that the last programs to finish are short.
        block = pl.program_id(1) if over_keys else length // outer - 1 - pl.program_id(1)
        span = pl.ds(pl.multiple_of(block * outer, outer), outer)
        counts = full_counts[block], visible_counts[block]
        kernel(_Schedule(span, inner, lambda index: blocks[block, index], counts), *refs)

    def get_row_spec(array: jax.Array) -> pl.BlockSpec:
        shape = array.shape[1:]
        return pl.BlockSpec((None, *shape), lambda head, block, row: (row, *(0 for _ in shape)))

    def get_head_spec(array: Any) -> pl.BlockSpec:
        if array.ndim == 3:
            return pl.BlockSpec((None, None, length), lambda head, block, row: (row, head, 0))
        shape, group = (None, length, None, array.shape[3]), heads // array.shape[2]
        return pl.BlockSpec(shape, lambda head, block, row: (row, 0, jax.lax.div(head, group), 0))

    return create_pallas_call(
        run_program,
        tiling,
        name=kernel.__name__,
        grid=(heads, length // outer, rows),
        in_specs=[*jax.tree.map(get_row_spec, (*lists, mask)), *map(get_head_spec, inputs)],
        out_specs=tuple(map(get_head_spec, outputs)),
        out_shape=outputs,
    )(*lists, mask, *inputs)


def _run_forward(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: TreeAttentionMask
) -> tuple[jax.Array, tuple[Any, ...]]:
    rows, length, heads, _ = query.shape
    logsumexp_shape = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    shapes = jax.ShapeDtypeStruct(query.shape, query.dtype), logsumexp_shape
    results = _launch_kernel(_attend_queries, mask, (query, key, value), shapes)
    output, logsumexp_BAT = checkpoint_name(results, SAVED_NAME)
    return output, (query, key, value, mask, output, logsumexp_BAT)


def _run_backward(residuals: tuple[Any, ...], d_output: jax.Array) -> tuple[Any, ...]:
    query, key, value, mask, output, logsumexp_BAT = residuals
    mean_d_weight_BAT = (d_output.astype(jnp.float32) * output).sum(axis=-1).mT
    inputs = query, key, value, d_output, logsumexp_BAT, mean_d_weight_BAT
    shape, shape_f32 = (jax.ShapeDtypeStruct(query.shape, t) for t in (query.dtype, jnp.float32))
    [d_query] = _launch_kernel(_differentiate_queries, mask, inputs, (shape,))
    by_head = _launch_kernel(_differentiate_keys, mask, inputs, (shape_f32,) * 2, over_keys=True)
    grouped = (gradient.reshape(*key.shape[:3], -1, key.shape[3]) for gradient in by_head)
    return d_query, *(gradient.sum(axis=3).astype(key.dtype) for gradient in grouped), None


_attend = jax.custom_vjp(lambda *inputs: _run_forward(*inputs)[0])
_attend.defvjp(_run_forward, _run_backward)
