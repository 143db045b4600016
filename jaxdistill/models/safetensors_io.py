"""Loads and saves sharded weights as safetensors, without a full copy in host memory."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import DTypeLike

from jaxdistill.distributed import hosts
from jaxdistill.distributed.sharding import to_hosts
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.lora import get_base_model, get_trainable_weights, merge_lora_weight
from jaxdistill.models.stored_tensors import HEAD, StoredTensors
from jaxdistill.models.weights import get_named_weights, is_stacked
from jaxdistill.utils.errors import UserError


class _TensorLocation(NamedTuple):
    """The part of a decoder weight that one stored tensor holds."""

    name: str
    layer: tuple[int, ...]  # empty unless the weight is stacked
    shape: tuple[int, ...]


def _locate_tensors(weights: Mapping[str, Any]) -> dict[str, _TensorLocation]:
    """Map the Hugging Face name of each tensor in `weights` to its location."""
    locations = {}
    for name, weight in weights.items():
        if is_stacked(name):
            for layer in range(weight.shape[0]):
                stored_name = f"model.layers.{layer}.{name.removeprefix('layers.')}"
                locations[stored_name] = _TensorLocation(name, (layer,), weight.shape[1:])
        else:
            stored_name = name if name == HEAD else f"model.{name}"
            locations[stored_name] = _TensorLocation(name, (), weight.shape)
    return locations


def check_tensors(tensors: StoredTensors, model: Decoder) -> None:
    """Require that `tensors` has exactly the names and shapes of `model`'s weights."""
    expected, names = _locate_tensors(get_named_weights(model)), tensors.names
    for name, location in expected.items():
        if name not in names:
            raise UserError(f"tensor {name} is missing, but config.json requires it")
        if (shape := tensors.get_shape(name)) != (expected_shape := list(location.shape)):
            raise UserError(f"{name} has shape {shape}; config.json requires {expected_shape}")
    for name in sorted(names - expected.keys() - {HEAD}):
        if not name.endswith("rotary_emb.inv_freq"):
            raise UserError(f"unexpected tensor {name}: config.json defines no such weight")


def load_weights(tensors: StoredTensors, shapes: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Read the shards of this host's devices, one weight at a time."""
    tensors.check_unchanged()  # a cached teacher's layers may be loaded hours later
    return {name: _load_weight(tensors, name, struct) for name, struct in shapes.items()}


def _load_weight(tensors: StoredTensors, name: str, struct: jax.ShapeDtypeStruct) -> jax.Array:
    stored_names = list(_locate_tensors({name: struct}))

    def read_shard(index: Any) -> np.ndarray:
        if not is_stacked(name):
            return tensors.read(stored_names[0], index).astype(struct.dtype)
        layers = [tensors.read(stored_name, index[1:]) for stored_name in stored_names]
        return np.stack(layers, dtype=struct.dtype, casting="unsafe")

    weight = jax.make_array_from_callback(struct.shape, struct.sharding, read_shard)
    return weight.block_until_ready()


def save_weights(
    model: Decoder, directory: Path | None, dtype: DTypeLike, shard_size: str = "4GB"
) -> None:
    """Write safetensors as `transformers` does, one file at a time, with adapters merged.

    Every host must call this. Hosts that do not write pass `directory=None`.
    """
    parts = _locate_tensors(get_named_weights(get_base_model(model)))
    split = huggingface_hub.split_state_dict_into_shards_factory(
        parts,
        get_storage_size=lambda part: math.prod(part.shape) * np.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        # safetensors ignores strides, so a non-contiguous array would be written incorrectly.
        tensors = {
            name: np.ascontiguousarray(to_hosts(merge_lora_weight(model, *parts[name][:2])), dtype)
            for name in names
        }
        _write_tensors(tensors, directory, file)
    if directory and split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_adapter(model: Decoder, directory: Path | None, dtype: DTypeLike) -> None:
    """Write only the adapter weights, in PEFT's format."""
    weights = to_hosts(get_trainable_weights(model))
    prefix = "base_model.model.model." + ("language_model." if model.config.is_nested else "")
    tensors = {
        prefix + stored.removeprefix("model."): np.ascontiguousarray(weights[name][layer], dtype)
        for stored, (name, layer, _) in _locate_tensors(weights).items()
    }
    _write_tensors(tensors, directory, "adapter_model.safetensors")


def _write_tensors(tensors: dict[str, np.ndarray], directory: Path | None, file: str) -> None:
    with hosts.synchronize_errors():
        if directory:
            try:
                safetensors.numpy.save_file(tensors, directory / file, metadata={"format": "pt"})
            except safetensors.SafetensorError as error:
                raise UserError(f"cannot write {directory / file}: {error}") from error
