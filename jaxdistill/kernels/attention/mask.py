"""The attention mask of a packed row.

A row is a prefix tree of sequences in depth-first order, so a shared prefix is stored once. The
positions define the tree: 0 1 2 3 4 2 3 is two sequences that share two tokens, and 0 1 2 0 1 is
two that share none. A token attends to itself and its ancestors, or to the last `window` of them.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

NONE, SOME, ALL = 0, 1, 2  # how many query-key pairs of a block are visible


class TreeAttentionMask(struct.PyTreeNode):
    """A key is visible if `starts[query] <= key <= query < ends[key]`, as indices in the row."""

    ends: jax.Array
    starts: jax.Array | None  # None without a window
    window: int | None = struct.field(pytree_node=False)

    @classmethod
    def from_positions(cls, positions_BT: jax.Array, window: int | None = None) -> Self:
        starts_BT = _find_window_starts(positions_BT, window) if window else None
        return cls(_find_subtree_ends(positions_BT), starts_BT, window)

    def apply_window_if(self, is_local: jax.Array) -> Self:
        """Select the window at run time, so that local and global layers share one program."""
        assert self.starts is not None
        return self.replace(starts=self.starts * is_local)

    def classify_blocks(self, query_size: int, key_size: int) -> jax.Array:
        """Return NONE, SOME or ALL by row, query block and key block. SOME is conservative."""
        row_count, length = self.ends.shape
        ends = self.ends.reshape(row_count, 1, -1, key_size)
        first_query, first_key = jnp.arange(0, length, query_size), jnp.arange(0, length, key_size)
        first_query, end_query = first_query[:, None], first_query[:, None] + query_size
        any_visible = (first_key < end_query) & (first_query < ends.max(axis=-1))
        all_visible = (first_key + key_size - 1 <= first_query) & (end_query <= ends.min(axis=-1))
        if self.starts is not None:
            starts = self.starts.reshape(row_count, -1, 1, query_size)
            any_visible &= starts.min(axis=-1) < first_key + key_size
            all_visible &= starts.max(axis=-1) <= first_key
        return any_visible.astype(jnp.int32) + all_visible


def is_visible(
    query_index: jax.Array, key_index: jax.Array, key_end: jax.Array, query_start: jax.Array | None
) -> jax.Array:
    is_ancestor = (key_index <= query_index) & (query_index < key_end)
    return is_ancestor if query_start is None else is_ancestor & (query_start <= key_index)


@jax.jit
def _find_subtree_ends(positions_BT: jax.Array) -> jax.Array:
    """Return the index after each token's last descendant."""
    return _find_next_at_most(positions_BT, positions_BT)


@functools.partial(jax.jit, static_argnames="window")
def _find_window_starts(positions_BT: jax.Array, window: int) -> jax.Array:
    """Return the index after each token's nearest ancestor outside `window`, or 0 if none is."""
    reversed_BT = positions_BT[:, ::-1]
    bounds_BT = jnp.maximum(reversed_BT - window, -1)
    return positions_BT.shape[1] - _find_next_at_most(reversed_BT, bounds_BT)[:, ::-1]


def _find_next_at_most(positions_BT: jax.Array, bounds_BT: jax.Array) -> jax.Array:
    """Return for each index the next whose position is at most its bound, or the row's length."""
    length = positions_BT.shape[1]
    minima = [jnp.pad(positions_BT, ((0, 0), (0, 1)), constant_values=-1)]
    while 2 ** len(minima) < length:  # entry i: the minimum over the next 2^i positions
        shifted = jnp.roll(minima[-1], -(2 ** (len(minima) - 1)), axis=1)
        minima.append(jnp.minimum(minima[-1], shifted))
    next_BT = jnp.broadcast_to(jnp.arange(1, length + 1), positions_BT.shape)
    for power, minimum_BT in reversed(list(enumerate(minima))):
        next_BT += 2**power * (jnp.take_along_axis(minimum_BT, next_BT, axis=1) > bounds_BT)
    return next_BT
