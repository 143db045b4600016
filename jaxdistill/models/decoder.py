"""The decoder-only transformer that implements every supported model family.

Parameters have their Hugging Face names and layouts, except that the layers are stacked along a
leading axis and scanned. A new module holds only parameter shapes: `weights.py` and
`safetensors_io.py` supply the values. `distributed/sharding.py` defines the dimension letters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxdistill.distributed.sharding import constrain
from jaxdistill.kernels.attention import attend as attend_packed
from jaxdistill.kernels.attention.mask import TreeAttentionMask
from jaxdistill.kernels.attention.softmax import SAVED_NAME
from jaxdistill.kernels.matmul import project
from jaxdistill.models.config import ACTIVATIONS, DecoderConfig, LoRASpec
from jaxdistill.models.rope import RotaryEmbedding

# (query, key, value) -> output. Training attends within packed sequences; decoding uses a KV cache.
AttentionFn = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _declare_param(dims: str, *shape: int) -> nnx.Param:
    """`dims` has a letter for each axis, which selects its sharding. "_" is never sharded."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), dims=dims)


class Linear(nnx.Module):
    def __init__(self, dims: str, out_features: int, in_features: int, bias: bool = False):
        self.weight = _declare_param(dims, out_features, in_features)
        self.bias = _declare_param(dims[0], out_features) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...].astype(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class LoRALinear(Linear):
    def __init__(self, base: Linear, lora: LoRASpec):
        out_features, in_features = base.weight.get_raw_value().shape
        out_dim, in_dim = base.weight.dims
        self.weight, self.bias, self.scale = base.weight, base.bias, lora.scale
        self.lora_A = Linear(f"_{in_dim}", lora.rank, in_features)
        self.lora_B = Linear(f"{out_dim}_", out_features, lora.rank)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x) + self.lora_B(self.scale * self.lora_A(x))


class RMSNorm(nnx.Module):
    def __init__(self, config: DecoderConfig, size: int):
        self.weight = _declare_param("_", size)
        self.eps, self.zero_centered = config.norm_eps, config.zero_centered_norms

    def __call__(self, x: jax.Array) -> jax.Array:
        x_f32 = x.astype(jnp.float32)
        normalized = x_f32 * jax.lax.rsqrt(jnp.square(x_f32).mean(-1, keepdims=True) + self.eps)
        if self.zero_centered:  # in bfloat16, 1 + weight would round away a small weight
            return (normalized * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)
        return normalized.astype(x.dtype) * self.weight[...].astype(x.dtype)


class Attention(nnx.Module):
    """Grouped-query self-attention: each of K key/value heads serves G query heads."""

    def __init__(self, config: DecoderConfig):
        self.config = config
        query_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        self.q_proj = Linear("AD", query_size, config.hidden_size, config.qkv_bias)
        self.k_proj = Linear("AD", kv_size, config.hidden_size, config.qkv_bias)
        self.v_proj = Linear("AD", kv_size, config.hidden_size, config.qkv_bias)
        self.o_proj = Linear("DA", config.hidden_size, query_size, config.output_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config, config.head_dim)
            self.k_norm = RMSNorm(config, config.head_dim)

    def __call__(self, x_BTD: jax.Array, rope: RotaryEmbedding, attend: AttentionFn) -> jax.Array:
        config = self.config
        query, key, value = (  # [B, T, K, G, H], with G = 1 for the key and the value
            projection(x_BTD).reshape(*x_BTD.shape[:2], config.num_kv_heads, -1, config.head_dim)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if config.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        if config.query_scale != 1:
            query = (query.astype(jnp.float32) * config.query_scale).astype(query.dtype)
        output_BTKGH = attend(rope(query), rope(key).squeeze(3), value.squeeze(3))
        return self.o_proj(output_BTKGH.reshape(*x_BTD.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig):
        self.gate_proj = Linear("FD", config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.up_proj = Linear("FD", config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.down_proj = Linear("DF", config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.activation = config.activation

    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        gated_BTF = ACTIVATIONS[self.activation](self.gate_proj(x_BTD)) * self.up_proj(x_BTD)
        return self.down_proj(constrain(gated_BTF, "BTF"))


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig):
        self.input_layernorm = RMSNorm(config, config.hidden_size)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config, config.hidden_size)
        self.mlp = MLP(config)
        self.output_norms = config.output_norms
        if config.output_norms:
            self.pre_feedforward_layernorm = RMSNorm(config, config.hidden_size)
            self.post_feedforward_layernorm = RMSNorm(config, config.hidden_size)
        if config.lora:
            for name in config.lora.targets:
                block = self.mlp if hasattr(self.mlp, name) else self.self_attn
                setattr(block, name, LoRALinear(getattr(block, name), config.lora))

    def __call__(self, x_BTD: jax.Array, rope: RotaryEmbedding, attend: AttentionFn) -> jax.Array:
        attention_BTD = self.self_attn(self.input_layernorm(x_BTD), rope, attend)
        if self.output_norms:  # `post_attention_layernorm` then precedes the residual addition
            x_BTD = constrain(x_BTD + self.post_attention_layernorm(attention_BTD), "BTD")
            mlp_BTD = self.mlp(self.pre_feedforward_layernorm(x_BTD))
            x_BTD += self.post_feedforward_layernorm(mlp_BTD)
        else:
            x_BTD = constrain(x_BTD + attention_BTD, "BTD")
            x_BTD += self.mlp(self.post_attention_layernorm(x_BTD))
        return constrain(x_BTD, "BTD")


class Decoder(nnx.Module):
    """Maps tokens to final hidden states. `ChunkedLossHead` computes logits from `head_VD`."""

    def __init__(self, config: DecoderConfig):
        self.config = config
        vocab_size, hidden_size = config.vocab_size, config.hidden_size
        self.embed_tokens = Linear("VD", vocab_size, hidden_size)
        layer = DecoderLayer(config)
        self.layers = jax.tree.map(lambda x: x.update(shape=(config.num_layers, *x.shape)), layer)
        self.norm = RMSNorm(config, hidden_size)
        self.lm_head = None if config.tied_head else Linear("VD", vocab_size, hidden_size)

    @property
    def head_VD(self) -> jax.Array:
        return (self.lm_head or self.embed_tokens).weight.get_value()

    def embed(self, tokens_BT: jax.Array, dtype: DTypeLike, dims: str = "BTD") -> jax.Array:
        x_BTD = constrain(self.embed_tokens.weight[...][tokens_BT].astype(dtype), dims)
        return x_BTD if self.config.embedding_scale == 1 else x_BTD * self.config.embedding_scale

    def __call__(
        self, tokens_BT: jax.Array, positions_BT: jax.Array, dtype: DTypeLike, remat: bool = False
    ) -> jax.Array:
        """Return the hidden states of packed sequences, which `positions_BT` delimits."""
        config = self.config
        global_rope = RotaryEmbedding.from_positions(positions_BT, config.rope_frequencies)
        tree_mask = TreeAttentionMask.from_positions(positions_BT, config.window)
        is_local_L = None
        if config.window:  # the layer type is a scanned input, so all layers share one program
            local_rope = RotaryEmbedding.from_positions(positions_BT, config.local_rope_frequencies)
            is_local_L = np.array([i in config.local_layers for i in range(config.num_layers)])

        def run_layer(x_BTD: jax.Array, inputs: tuple[DecoderLayer, Any]) -> tuple[jax.Array, None]:
            layer, is_local = inputs
            rope, mask = global_rope, tree_mask
            if config.window:
                rope = jax.tree.map(functools.partial(jnp.where, is_local), local_rope, global_rope)
                mask = tree_mask.apply_window_if(is_local)
            attend = functools.partial(attend_packed, mask=mask)
            return layer(constrain(x_BTD, "BTD"), rope, attend), None

        run_layer = jax.checkpoint(run_layer, prevent_cse=False, policy=_get_remat_policy(remat))
        # Reshard in two steps: in one, XLA would gather the whole batch on every device.
        x_BTD = constrain(self.embed(tokens_BT, dtype, "RTW"), "BTD")
        x_BTD, _ = jax.lax.scan(run_layer, x_BTD, (self.layers, is_local_L))
        return constrain(self.norm(x_BTD), "BTD")


def _get_remat_policy(remat: bool) -> Callable[..., bool]:
    """Save attention outputs and, unless `remat`, matmul outputs. Recomputing the rest is cheap."""
    policies = jax.checkpoint_policies
    attention = policies.save_only_these_names(SAVED_NAME)
    if remat:
        return attention
    return policies.save_from_both_policies(attention, policies.dots_with_no_batch_dims_saveable)
