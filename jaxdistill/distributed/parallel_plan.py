"""Enumerates the parallel plans of a run, fastest first. The plan does not change the result."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from jaxdistill.config.schema import MeshConfig, TrainConfig
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.sharding import MESH_AXES, MeshShape
from jaxdistill.utils.errors import UserError, format_key, has_training_keys


class ModelDimensions(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def num_kv_heads(self) -> int: ...


type ModelsByKey = Mapping[str, ModelDimensions]


class ParallelPlan(NamedTuple):
    shape: MeshShape
    packed_length: int
    remat: bool
    offloads_teachers: bool


def list_mesh_shapes(
    config: MeshConfig, hardware: Hardware, models: ModelsByKey
) -> list[MeshShape]:
    """Return the valid shapes that match `config`. The keys of `models` appear in errors."""
    device_count = hardware.device_count
    divisors = [size for size in range(1, device_count + 1) if device_count % size == 0]
    candidates = itertools.product(divisors, repeat=len(MESH_AXES))
    shapes = [MeshShape(*sizes) for sizes in candidates if math.prod(sizes) == device_count]
    shapes.sort(key=lambda shape: (shape.tensor, -shape.fsdp))
    expected = config.model_dump(exclude_none=True)
    if -1 in expected.values():
        expected = dict.fromkeys(MESH_AXES, 1) | expected
    fixed = {axis: size for axis, size in expected.items() if size != -1}
    matching = [shape for shape in shapes if shape._replace(**fixed) == shape]
    errors = {shape: _find_shape_error(shape, hardware, models) for shape in shapes}
    if valid_shapes := [shape for shape in matching if not errors[shape]]:
        return valid_shapes
    setting, advice = f"{format_key('mesh.tensor')} {config.tensor}", ""
    if has_training_keys():
        setting = "mesh: " + ", ".join(f"{axis}={size}" for axis, size in expected.items())
        example = next(shape for shape in shapes if not errors[shape])
        advice = f" Leave mesh unset to have one chosen, such as {example}."
    count_error = f"{setting} does not fit the {device_count} device(s)"
    raise UserError(f"{errors[matching[0]] if matching else count_error}.{advice}")


def _find_shape_error(shape: MeshShape, hardware: Hardware, models: ModelsByKey) -> str | None:
    if hardware.chip.platform_config.has_torus_topology and shape.data % hardware.slice_count:
        return f"mesh.data={shape.data} must be a multiple of the {hardware.slice_count} TPU slices"
    for key, model in models.items():
        if model.num_kv_heads % shape.tensor:
            setting = f"{format_key('mesh.tensor')}={shape.tensor}"
            return f"{setting} must divide {key}'s {model.num_kv_heads} key/value heads"
        if model.hidden_size % shape.fsdp:
            return f"mesh.fsdp={shape.fsdp} must divide {key}'s hidden size of {model.hidden_size}"
    return None


def list_parallel_plans(
    config: TrainConfig,
    hardware: Hardware,
    shapes: list[MeshShape],
    *,
    sequence_count: int,
    min_packed_length: int,
    teacher_count: int,
) -> Iterator[ParallelPlan]:
    """Vary only what `config` leaves unset. `sequence_count` is per optimizer step."""

    def estimate_cost(shape: MeshShape) -> tuple[int, ...]:
        rows_per_sequence = max(shape.data * shape.fsdp // sequence_count, 1)  # the rest idle
        return rows_per_sequence, shape.tensor, shape.data % hardware.slice_count != 0, -shape.fsdp

    platform = hardware.chip.platform_config
    lengths = [config.microbatch_tokens] if config.microbatch_tokens else platform.packed_lengths
    offloads = [False, True] if teacher_count > 1 and platform.has_device_memory else [False]
    offloads = offloads if config.offload_teachers is None else [config.offload_teachers]
    for shape, offload in itertools.product(sorted(shapes, key=estimate_cost), offloads):
        for remat in [False, True] if config.remat is None else [config.remat]:
            for length in dict.fromkeys(max(length, min_packed_length) for length in lengths):
                yield ParallelPlan(shape, length, remat, offload)
