"""Access to a decoder's weights by name, their shardings, and their random initialization."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxdistill.distributed.sharding import get_weight_spec
from jaxdistill.models.config import DecoderConfig
from jaxdistill.models.decoder import Decoder


def get_named_weights(model: Decoder) -> dict[str, Any]:
    """Return a flat mapping, with names such as `layers.mlp.up_proj.weight`."""
    return {name: param.get_raw_value() for name, param in _get_named_params(model).items()}


def replace_weights(model: Decoder, weights: Mapping[str, Any]) -> Decoder:
    """Return a copy of `model` with `weights` substituted. Other weights are unchanged."""
    leaves = [weights.get(name, weight) for name, weight in get_named_weights(model).items()]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)


def is_stacked(name: str) -> bool:
    """Return whether the weight's leading axis indexes the layers."""
    return name.startswith("layers.")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def is_matrix(name: str) -> bool:
    return not name.endswith(("norm.weight", ".bias"))


def build_abstract_model(
    config: DecoderConfig, mesh: Mesh | AbstractMesh, dtype: DTypeLike
) -> Decoder:
    """Return a decoder that holds each weight's shape, dtype and sharding, but no values."""
    model, weights = Decoder(config), {}
    for name, param in _get_named_params(model).items():
        shape = param.get_raw_value().shape
        dims = f"L{param.dims}" if is_stacked(name) else param.dims
        sharding = NamedSharding(mesh, get_weight_spec(dims, shape, mesh))
        weight_dtype = jnp.float32 if is_adapter(name) else dtype
        weights[name] = jax.ShapeDtypeStruct(shape, weight_dtype, sharding=sharding)
    return replace_weights(model, weights)


def count_parameters(weights: Any) -> int:
    return sum(weight.size for weight in jax.tree.leaves(weights))


def get_shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def initialize_weights(
    shapes: Mapping[str, jax.ShapeDtypeStruct], config: DecoderConfig, key: jax.Array
) -> dict[str, jax.Array]:
    """Initialize as `transformers` and PEFT do. The values are the same on every mesh."""

    def initialize(name: str, struct: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        if not is_matrix(name):
            is_one = name.endswith("norm.weight") and not config.zero_centered_norms
            return jnp.full_like(struct, is_one)
        key = jax.random.fold_in(key, zlib.crc32(name.encode()))
        if is_adapter(name):  # lora_B starts at 0, so the adapter starts as a no-op
            bound = struct.shape[-1] ** -0.5 if ".lora_A." in name else 0.0
            return jax.random.uniform(key, struct.shape, minval=-bound, maxval=bound)
        return (jax.random.normal(key, struct.shape) * config.init_std).astype(struct.dtype)

    return jax.jit(
        lambda key: {name: initialize(name, struct, key) for name, struct in shapes.items()},
        out_shardings=get_shardings(shapes),
    )(key)


def _get_named_params(model: Decoder) -> dict[str, nnx.Param]:
    params = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return {jax.tree_util.keystr(path, simple=True, separator="."): param for path, param in params}
