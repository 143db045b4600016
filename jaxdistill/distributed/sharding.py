"""The mapping from array dimensions to mesh axes, and transfers between hosts and devices.

An array's dimensions are named by letters, here and in variable names such as `hidden_BTD`:

    B  packed rows        T  positions in a row    N  loss tokens in a chunk
    D  hidden size        F  MLP width             V  vocabulary
    K  key/value heads    G  queries per KV head   H  head size
    A  heads x head size  L  layers
    R, W  rows and hidden size of an embedding lookup, sharded on `data` and `fsdp` respectively
"""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec


class MeshShape(NamedTuple):
    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{axis}={size}" for axis, size in self._asdict().items())


MESH_AXES = MeshShape._fields
AXIS_TYPES = (AxisType.Auto,) * len(MESH_AXES)  # the default differs between JAX's releases
ROW_AXES = ("data", "fsdp")
_ACTIVATION_AXES = {"B": ROW_AXES, "K": "tensor", "F": "tensor", "R": "data", "W": "fsdp"}
_WEIGHT_AXES = {"D": "fsdp", "A": "tensor", "F": "tensor", "V": "tensor"}


def count_batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """Return the number of rows in a microbatch: one per tensor-parallel group."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def count_bytes_per_device(arrays: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(arrays)
    )


def to_devices(arrays: Any, dims: str) -> Any:
    """Shard NumPy arrays that every host has. Each host transfers only its addressable shards."""
    sharding = NamedSharding(jax.sharding.get_mesh(), get_activation_spec(dims))
    if sharding.is_fully_addressable:
        return jax.device_put(arrays, sharding)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), arrays
    )


def to_hosts(arrays: Any) -> Any:
    """Gather `arrays` to every host as NumPy arrays."""
    arrays = jax.tree.map(lambda x: x if x.is_fully_addressable else _replicate(x), arrays)
    return jax.device_get(arrays)


@jax.jit
def _replicate(array: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, PartitionSpec())


def derive_sampling_keys(key: jax.Array, *indices_N: jax.Array) -> jax.Array:
    """Fold `indices_N` into `key`, so that samples do not depend on packing or on the mesh."""
    return jax.vmap(lambda *indices: functools.reduce(jax.random.fold_in, indices, key))(*indices_N)


def get_activation_spec(dims: str) -> PartitionSpec:
    return PartitionSpec(*(_ACTIVATION_AXES.get(dim) for dim in dims))


def constrain(activation: jax.Array, dims: str) -> jax.Array:
    """Fix an activation's sharding, so that the compiler reshards the weights instead."""
    return jax.lax.with_sharding_constraint(activation, get_activation_spec(dims))


def get_weight_spec(dims: str, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """Replicate any dimension that its mesh axis does not divide, such as an odd V."""
    axes = zip(map(_WEIGHT_AXES.get, dims), shape, strict=True)
    spec = (axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in axes)
    return PartitionSpec(*spec)
