"""The batch and KV cache limits of each batch shard of the mesh."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxdistill.distributed.hardware import GIB, Chip
from jaxdistill.distributed.sharding import count_batch_shards
from jaxdistill.kernels.attention import supports_prefix_sharing
from jaxdistill.models.config import DecoderConfig
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.errors import UserError

_CACHE_MEMORY_FRACTION = 0.25


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int  # sequences in one decode batch
    attention_group_size: int  # sequences in one call of the plain JAX paged attention
    page_size: int
    max_prefill_tokens: int  # exceeded only by a single prompt
    num_decode_steps: int  # between the host's checks for finished sequences
    cache_bytes: int = 4 * GIB  # per device; an upper limit until `fit_to_workload`
    shares_prefixes: bool = True  # whether prompts are prefilled as a prefix tree
    page_count: int = 0
    max_pages_per_seq: int = 0

    @classmethod
    def for_chip(cls, chip: Chip) -> Self:
        platform = chip.platform_config
        return cls(
            platform.max_num_seqs,
            platform.attention_group_size,
            platform.page_size,
            platform.max_prefill_tokens,
            platform.num_decode_steps,
            platform.kv_cache_bytes or int(_CACHE_MEMORY_FRACTION * chip.memory),
            supports_prefix_sharing(chip),
        )

    def fit_to_workload(
        self,
        model: DecoderConfig,
        mesh: Mesh,
        dtype: DTypeLike,
        completion_count: int,
        max_prompt_length: int,
        max_new_tokens: int,
        cache_gib: float | None,
    ) -> Self:
        """Size the KV cache for a full batch of the longest sequences, within `cache_gib`."""
        values_per_token = 2 * model.num_layers * model.num_kv_heads * model.head_dim
        token_bytes = values_per_token * jnp.dtype(dtype).itemsize
        page_bytes = self.page_size * token_bytes // mesh.shape["tensor"]
        max_bytes = cache_gib * GIB if cache_gib else self.cache_bytes
        completions_per_shard = ceil_div(completion_count, count_batch_shards(mesh))
        max_num_seqs = min(self.max_num_seqs, round_up_to_bucket(completions_per_shard))
        max_pages_per_seq = sum(self.count_pages(max_prompt_length, max_new_tokens))
        page_count = min(max_num_seqs * max_pages_per_seq, int(max_bytes // page_bytes))
        if page_count < max_pages_per_seq:
            raise UserError(
                f"{max_prompt_length:,} prompt tokens and {max_new_tokens:,} new tokens need "
                f"{max_pages_per_seq * page_bytes / GIB:.3g} GiB of KV cache per device, "
                f"but the limit is {max_bytes / GIB:.3g} GiB"
            )
        return dataclasses.replace(
            self,
            max_num_seqs=max_num_seqs,
            cache_bytes=page_count * page_bytes,
            page_count=page_count,
            max_pages_per_seq=max_pages_per_seq,
        )

    def count_pages(self, prompt_length: int, max_new_tokens: int) -> tuple[int, int]:
        """Return the number of pages shared by a prompt's samples, and private to each sample."""
        return ceil_div(prompt_length - 1, self.page_size), ceil_div(max_new_tokens, self.page_size)


def round_up_to_bucket(size: int) -> int:
    """Round up to 1, 2, 4, 8, 16, 32, 48, 64, 96, 128 and so on, to limit recompilation."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power >= 64 and size <= power * 3 // 4 else power
