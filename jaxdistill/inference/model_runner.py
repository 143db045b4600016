"""Prefill and decode steps on the devices.

The host loops over the layers. `scan` would copy each layer's weights at every step, and unrolling
would multiply the compile time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxdistill.distributed import sharding
from jaxdistill.inference.sampling import SamplingParams
from jaxdistill.kernels.attention import attend
from jaxdistill.kernels.attention.mask import TreeAttentionMask
from jaxdistill.kernels.kv_cache import DecodeBatch, KVPages, SlotMapping, write_kv_cache
from jaxdistill.kernels.matmul import apply_weight
from jaxdistill.kernels.paged_attention import attend_paged
from jaxdistill.models.config import DecoderConfig
from jaxdistill.models.decoder import Decoder, DecoderLayer
from jaxdistill.models.lora import get_base_model, merge_lora_weight
from jaxdistill.models.rope import RotaryEmbedding
from jaxdistill.models.weights import get_named_weights, is_stacked, replace_weights

KVCache = list[KVPages]  # by layer
Leaves = tuple[jax.Array, ...]  # of a layer; flattening the module takes longer than a GPU runs it


class DecodeWeights(NamedTuple):
    """A copy of a model in the compute dtype, with LoRA merged and the layers unstacked.

    It is sharded on `tensor` only, because FSDP would gather every weight for every token.
    """

    layers: list[Leaves]
    non_layer: Decoder  # the embedding, the final norm and the LM head

    @classmethod
    def from_model(cls, model: Decoder, dtype: DTypeLike, donate: bool = False) -> Self:
        """With `donate`, free each weight of `model` after copying it."""
        base = get_base_model(model)
        stacks, non_layer = [], dict.fromkeys(get_named_weights(base))
        for name, weight in get_named_weights(base).items():
            spec = get_decode_spec(weight, is_stacked(name))
            copy = _copy_weight(merge_lora_weight(model, name), spec, dtype, is_stacked(name))
            if is_stacked(name):
                stacks.append(copy)
            else:
                non_layer[name] = copy
            if donate:
                jax.block_until_ready(copy)
                weight.delete()
        return cls(list(zip(*stacks, strict=True)), replace_weights(base, non_layer))


def get_decode_spec(weight: Any, unstack: bool) -> PartitionSpec:
    axes = weight.sharding.spec[unstack:]
    return PartitionSpec(*(axis if axis == "tensor" else None for axis in axes))


@functools.partial(jax.jit, static_argnames=("spec", "dtype", "unstack"))
def _copy_weight(weight: jax.Array, spec: PartitionSpec, dtype: DTypeLike, unstack: bool) -> Any:
    copy = jnp.array(weight, dtype)
    return jax.lax.with_sharding_constraint(jnp.unstack(copy) if unstack else copy, spec)


class PrefillBatch(NamedTuple):
    """Rows of prompts, each a prefix tree. On the host, the fields are NumPy arrays."""

    token_BT: Any
    position_BT: Any
    slot_mapping: SlotMapping


type _Batch = PrefillBatch | DecodeBatch


@dataclasses.dataclass(frozen=True)
class ModelRunner:
    config: DecoderConfig
    dtype: DTypeLike
    sampling_params: SamplingParams
    attention_group_size: int

    def allocate_cache(self, shard_count: int, page_count: int, page_size: int) -> KVCache:
        shape = shard_count, page_count, self.config.num_kv_heads, page_size, self.config.head_dim
        return [self._allocate_pages(shape) for _ in range(self.config.num_layers)]

    def prefill(self, weights: DecodeWeights, cache: KVCache, batch: PrefillBatch) -> None:
        self._run_layers(weights, cache, sharding.to_devices(batch, "B"))

    def decode(
        self, weights: DecodeWeights, cache: KVCache, batch: DecodeBatch, key: jax.Array, steps: int
    ) -> list[tuple[Any, Any]]:
        """Return each step's tokens and log-probabilities on the host, ignoring stop tokens."""
        batch, outputs = sharding.to_devices(batch, "B"), []
        for _ in range(steps):
            x_BTD = self._run_layers(weights, cache, batch)
            batch, log_mu_BT = self._sample_tokens(weights.non_layer, x_BTD, batch, key)
            outputs.append((batch.token_BT, log_mu_BT))
        return sharding.to_hosts(outputs)

    def _run_layers(self, weights: DecodeWeights, cache: KVCache, batch: _Batch) -> jax.Array:
        x_BTD = self._embed_tokens(weights.non_layer, batch.token_BT)
        for index, layer in enumerate(weights.layers):
            is_local = index in self.config.local_layers
            x_BTD, cache[index] = self._run_layer(layer, cache[index], x_BTD, batch, is_local)
        return x_BTD

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _allocate_pages(self, shape: tuple[int, ...]) -> KVPages:
        zeros_BPKSH = sharding.constrain(jnp.zeros(shape, self.dtype), "B_K")
        return KVPages(zeros_BPKSH.mT, zeros_BPKSH)

    @functools.partial(jax.jit, static_argnums=0)
    def _embed_tokens(self, model: Decoder, tokens_BT: jax.Array) -> jax.Array:
        return model.embed(tokens_BT, self.dtype)

    @functools.partial(jax.jit, static_argnums=(0, 5), donate_argnames="pages")
    def _run_layer(
        self, weights: Leaves, pages: KVPages, x_BTD: jax.Array, batch: _Batch, is_local: bool
    ) -> tuple[jax.Array, KVPages]:
        config = self.config
        window = config.window if is_local else None
        frequencies = config.local_rope_frequencies if is_local else config.rope_frequencies

        def attention_fn(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            nonlocal pages
            if isinstance(batch, DecodeBatch):
                pages = write_kv_cache(pages, key, value, batch.map_slots(pages))
                return attend_paged(query, pages, batch, self.attention_group_size, window)
            pages = write_kv_cache(pages, key, value, batch.slot_mapping)
            mask = TreeAttentionMask.from_positions(batch.position_BT, window)
            return attend(query, key, value, mask)

        layer = jax.tree.unflatten(jax.tree.structure(DecoderLayer(config)), weights)
        rope = RotaryEmbedding.from_positions(batch.position_BT, frequencies)
        x_BTD = layer(x_BTD, rope, attention_fn)
        return x_BTD, pages

    @functools.partial(jax.jit, static_argnums=0)
    def _sample_tokens(
        self, model: Decoder, x_BTD: jax.Array, batch: DecodeBatch, key: jax.Array
    ) -> tuple[DecodeBatch, jax.Array]:
        logits_BTV = apply_weight(model.norm(x_BTD), model.head_VD, jnp.float32)
        logits_BTV = jax.lax.optimization_barrier(sharding.constrain(logits_BTV, "BTV"))

        def sample_row(logits_TV: jax.Array, *indices_T: jax.Array) -> tuple[jax.Array, jax.Array]:
            key_T = sharding.derive_sampling_keys(key, *indices_T)
            return self.sampling_params.sample_tokens(logits_TV, key_T)

        indices_BT = batch.prompt_index_BT, batch.sample_index_BT, batch.position_BT
        token_BT, log_mu_BT = jax.vmap(sample_row)(logits_BTV, *indices_BT)
        outputs = batch._replace(token_BT=token_BT, position_BT=batch.position_BT + 1), log_mu_BT
        return jax.lax.with_sharding_constraint(outputs, sharding.get_activation_spec("B"))
