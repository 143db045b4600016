"""Causal attention over packed rows, with no length x length array on any platform."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxdistill.distributed.hardware import Chip, get_current_chip
from jaxdistill.distributed.sharding import get_activation_spec
from jaxdistill.kernels.attention import blockwise, fused, splash
from jaxdistill.kernels.attention.mask import TreeAttentionMask


class AttentionBackend(NamedTuple):
    name: str
    attend: Callable[[jax.Array, jax.Array, jax.Array, TreeAttentionMask], jax.Array]
    supports_chip: Callable[[Chip], bool] = lambda chip: True
    supports_inputs: Callable[[DTypeLike, int], bool] = lambda dtype, head_dim: True
    length_multiple: int = 1  # the required alignment of a row's length
    supports_prefix_sharing: bool = True


SPLASH = AttentionBackend(
    "splash",
    splash.attend,
    supports_chip=lambda chip: chip.platform == "tpu",
    length_multiple=128,
    supports_prefix_sharing=False,
)
FUSED = AttentionBackend(
    "fused",
    fused.attend,
    supports_chip=lambda chip: chip.capability >= 8,  # the tensor cores of Ampere or later
    supports_inputs=lambda dtype, head_dim: dtype == jnp.bfloat16 and head_dim in (16, 32, 64, 128),
    length_multiple=16,
)
BLOCKWISE = AttentionBackend("blockwise", blockwise.attend)
BACKENDS = (SPLASH, FUSED, BLOCKWISE)  # in order of preference


def _list_backends(chip: Chip) -> list[AttentionBackend]:
    return [backend for backend in BACKENDS if backend.supports_chip(chip)]


def select_backend(chip: Chip, dtype: DTypeLike, head_dim: int) -> AttentionBackend:
    backends = _list_backends(chip)
    return next(backend for backend in backends if backend.supports_inputs(dtype, head_dim))


def supports_prefix_sharing(chip: Chip) -> bool:
    """Return whether every backend on `chip` accepts rows whose sequences share a prefix."""
    return all(backend.supports_prefix_sharing for backend in _list_backends(chip))


def get_length_multiple(chip: Chip, packed_length: int, tensor_size: int) -> int:
    """Return the alignment of a row's length that suits the mesh and every backend on `chip`."""
    multiples = (backend.length_multiple for backend in _list_backends(chip))
    return math.lcm(blockwise.select_block_size(chip, packed_length), tensor_size, *multiples)


def attend(
    query_BTKGH: jax.Array, key_BTKH: jax.Array, value_BTKH: jax.Array, mask: TreeAttentionMask
) -> jax.Array:
    backend = select_backend(get_current_chip(), key_BTKH.dtype, key_BTKH.shape[-1])
    specs = tuple(map(get_activation_spec, ("BTKGH", "BTKH", "BTKH", "BT")))
    sharded = jax.shard_map(backend.attend, in_specs=specs, out_specs=specs[0], check_vma=False)
    return sharded(query_BTKGH, key_BTKH, value_BTKH, mask)
