"""The decoder's hyperparameters. `families.py` reads them from a Hugging Face config."""

import dataclasses
from typing import NamedTuple

import jax

from jaxdistill.config.schema import LoraConfig
from jaxdistill.models.rope import RopeFrequencies

ACTIVATIONS = {"silu": jax.nn.silu, "swish": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


class LoRASpec(NamedTuple):
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int  # may exceed the tokenizer's size: some heads are padded
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_frequencies: RopeFrequencies
    norm_eps: float
    init_std: float
    tied_head: bool
    activation: str
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False  # also normalize the outputs of attention and the MLP
    zero_centered_norms: bool = False  # RMSNorm multiplies by 1 + weight
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # in addition to 1 / sqrt(head_dim)
    window: int | None = None  # the sliding window of `local_layers`, including the query token
    local_layers: frozenset[int] = frozenset()
    local_rope_frequencies: RopeFrequencies = dataclasses.field(default_factory=RopeFrequencies)
    is_nested: bool = False  # the checkpoint also has a vision tower
    lora: LoRASpec | None = None


def with_lora(config: DecoderConfig, lora: LoraConfig | None) -> DecoderConfig:
    if lora is None:
        return config
    spec = LoRASpec(lora.rank, lora.alpha or 2 * lora.rank, tuple(sorted(set(lora.targets))))
    return dataclasses.replace(config, lora=spec)
