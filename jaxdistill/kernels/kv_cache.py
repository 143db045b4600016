"""One layer's paged KV cache.

Each batch shard has P pages of S tokens and decodes T sequences. A sequence's page table has J
entries: the prompt's pages, shared by all its samples, and then private pages. The last prompt
token is the first token of the private pages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdistill.distributed.sharding import get_activation_spec


class KVPages(NamedTuple):
    keys_BPKHS: jax.Array  # transposed for the product with the queries
    values_BPKSH: jax.Array

    @property
    def page_size(self) -> int:
        return self.keys_BPKHS.shape[-1]


class SlotMapping(NamedTuple):
    """For each of W writes, a token's index in its row and its slot in the cache."""

    source_BW: Any
    slot_BW: Any  # page * S + offset


class DecodeBatch(NamedTuple):
    """The running sequences, longest first. On the host, the fields are NumPy arrays."""

    token_BT: Any  # the last token, which is not yet in the cache
    position_BT: Any
    shared_length_BT: Any  # the number of tokens in the shared pages
    page_table_BTJ: Any  # padded with P; writes to page P are dropped
    prompt_index_BT: Any
    sample_index_BT: Any

    def get_table_position(self, page_size: int) -> jax.Array:
        """Return the last token's position plus the padding of the last shared page."""
        return self.position_BT + -self.shared_length_BT % page_size

    def map_slots(self, pages: KVPages) -> SlotMapping:
        page_count, page_size = pages.keys_BPKHS.shape[1], pages.page_size
        entry_BT, offset_BT = jnp.divmod(self.get_table_position(page_size), page_size)
        page_BT = jnp.take_along_axis(
            self.page_table_BTJ, entry_BT[..., None], axis=2, mode="fill", fill_value=page_count
        )[..., 0]
        return SlotMapping(jnp.indices(page_BT.shape)[1], page_BT * page_size + offset_BT)


def write_kv_cache(
    pages: KVPages, key_BTKH: jax.Array, value_BTKH: jax.Array, mapping: SlotMapping
) -> KVPages:
    def write_shard(pages: KVPages, kv: tuple[jax.Array, ...], mapping: SlotMapping) -> KVPages:
        page_W, offset_W = jnp.divmod(mapping.slot_BW[0], pages.page_size)
        key_WKH, value_WKH = (array[0, mapping.source_BW[0]] for array in kv)
        return KVPages(
            pages.keys_BPKHS.at[0, page_W, :, :, offset_W].set(key_WKH, mode="drop"),
            pages.values_BPKSH.at[0, page_W, :, offset_W].set(value_WKH, mode="drop"),
        )

    return shard_by_head(write_shard)(pages, (key_BTKH, value_BTKH), mapping)


def shard_by_head(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `shard_map` to a function of two arguments with a head axis and one without."""
    by_row, by_head = get_activation_spec("B"), get_activation_spec("B_K")
    specs = by_head, by_head, by_row
    return jax.shard_map(function, in_specs=specs, out_specs=by_head, check_vma=False)
