"""Attention on TPU, with JAX's splash kernel.

Splash separates sequences by segment id, so they cannot share tokens. A window over positions is
therefore also a window over indices in the row.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from jaxdistill.distributed.hardware import get_current_chip
from jaxdistill.kernels.attention.mask import NONE, TreeAttentionMask
from jaxdistill.kernels.attention.softmax import SAVED_NAME

_BLOCK_SIZE = 512


def attend(
    query_BTKGH: jax.Array, key_BTKH: jax.Array, value_BTKH: jax.Array, mask: TreeAttentionMask
) -> jax.Array:
    scaled_BTKGH = query_BTKGH.astype(jnp.float32) * query_BTKGH.shape[-1] ** -0.5
    query_BTAH = jax.lax.collapse(scaled_BTKGH.astype(query_BTKGH.dtype), 2, 4)
    inputs = (array.swapaxes(1, 2) for array in (query_BTAH, key_BTKH, value_BTKH))
    row_masks = (jax.tree.map(operator.itemgetter(row), mask) for row in range(len(mask.ends)))
    output_BATH = jnp.stack(list(map(_attend_row, *inputs, row_masks)))
    return einops.rearrange(output_BATH, "b (k g) t h -> b t k g h", k=key_BTKH.shape[2])


def _attend_row(
    query_ATH: jax.Array, key_KTH: jax.Array, value_KTH: jax.Array, mask: TreeAttentionMask
) -> Any:
    size = math.gcd(len(mask.ends), _BLOCK_SIZE)
    block_kinds = jax.tree.map(lambda x: x[None], mask).classify_blocks(size, size)
    labels_T, mask_function = _create_mask_function(mask)
    query_info, key_info = (_build_mask_info(block_kinds, axis, labels_T) for axis in (2, 1))
    kernel = splash.SplashAttentionKernel(
        query_info,
        query_info,
        key_info,
        block_sizes=splash.BlockSizes(
            size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
        ),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=SAVED_NAME,
        mask_function=mask_function,
        interpret=get_current_chip().platform != "tpu",
    )
    # All tokens of a sequence have the same subtree end, which serves as the segment id.
    return kernel(query_ATH, key_KTH, value_KTH, splash.SegmentIds(mask.ends, mask.ends))


def _create_mask_function(
    mask: TreeAttentionMask,
) -> tuple[jax.Array, Callable[[Any, Any], jax.Array]]:
    """Return a label for each query, and a predicate of a label and a key's index."""
    indices_T, window = jnp.arange(len(mask.ends)), mask.window
    if mask.starts is None or window is None:
        return indices_T, jax.lax.ge

    def is_in_window(label: jax.Array, key: jax.Array) -> jax.Array:
        query, is_local = label >> 1, label & 1 == 1
        return (key <= query) & (~is_local | (query - key < window))

    # The label is the predicate's only run-time input, so its lowest bit encodes `is_local`.
    is_local = (mask.starts > 0).any()
    return 2 * indices_T + is_local, is_in_window


def _build_mask_info(block_kinds: jax.Array, axis: int, labels_T: Any) -> MaskInfo:
    """Make the kernel neither compute nor fetch the fully masked blocks along `axis`."""
    block, count = jnp.indices(block_kinds.shape)[axis], block_kinds.shape[axis]
    first = jnp.where(block_kinds != NONE, block, count).min(axis=axis, keepdims=True)
    last = jnp.where(block_kinds != NONE, block, 0).max(axis=axis, keepdims=True)
    return MaskInfo(jnp.clip(block, first, last), None, block_kinds, None, labels_T)
