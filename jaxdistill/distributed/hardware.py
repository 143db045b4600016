"""The devices of a run: detected, or described by name for a plan."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh, create_hybrid_device_mesh
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from jaxdistill.distributed import hosts
from jaxdistill.distributed.platforms import PLATFORM_CONFIGS, PlatformConfig
from jaxdistill.distributed.sharding import AXIS_TYPES, MESH_AXES, MeshShape
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.errors import UserError

GIB = 2**30
_GPUS_PER_HOST = 8
_NAME = re.compile(r"(?:(?P<count>[1-9]\d{0,4})x)?(?P<chip>.+?)(?:-(?P<size>[1-9]\d{0,4}))?")


class Chip(NamedTuple):
    kind: str  # JAX's `device_kind`
    platform: str
    memory: float  # usable bytes
    flops: float = 0  # dense bfloat16 FLOP/s; 0 if unknown
    bandwidth: float = 0  # of the memory, in bytes/s
    capability: float = 0  # NVIDIA's compute capability
    cores: int = 1  # per chip, as counted in the name of a TPU slice

    @classmethod
    def from_device(cls, device: Any) -> "Chip":
        if device.platform == "cpu":
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            return cls(device.device_kind, "cpu", memory / jax.local_device_count())
        capability = getattr(device, "compute_capability", "")
        unknown_chip = cls(device.device_kind, device.platform, 0)
        return _CHIPS_BY_KIND.get(device.device_kind, unknown_chip)._replace(
            memory=(device.memory_stats() or {}).get("bytes_limit", math.inf),
            capability=float(capability) if "." in capability else 0,
        )

    @property
    def platform_config(self) -> PlatformConfig:
        return PLATFORM_CONFIGS.get(self.platform, PLATFORM_CONFIGS["gpu"])


def _define_tpu(kind: str, gib: int, tflops: int, gb_per_second: int, cores: int) -> Chip:
    return Chip(kind, "tpu", 0.95 * gib * GIB, tflops * 1e12, gb_per_second * 1e9, cores=cores)


def _define_gpu(kind: str, gib: int, tflops: int, gb_per_second: int, capability: int) -> Chip:
    return Chip(kind, "gpu", 0.89 * gib * GIB, tflops * 1e12, gb_per_second * 1e9, capability)


# The vendors' specifications. The runtime reserves part of the memory.
CHIPS = {
    "v4": _define_tpu("TPU v4", 32, 275, 1200, cores=2),
    "v5e": _define_tpu("TPU v5 lite", 16, 197, 819, cores=1),
    "v5p": _define_tpu("TPU v5", 95, 459, 2765, cores=2),
    "v6e": _define_tpu("TPU v6 lite", 32, 918, 1640, cores=1),
    "a100-40gb": _define_gpu("NVIDIA A100-SXM4-40GB", 40, 312, 1555, capability=8),
    "a100": _define_gpu("NVIDIA A100-SXM4-80GB", 80, 312, 2039, capability=8),
    "h100": _define_gpu("NVIDIA H100 80GB HBM3", 80, 989, 3350, capability=9),
    "h200": _define_gpu("NVIDIA H200", 140, 989, 4800, capability=9),
}
_CHIPS_BY_KIND = {chip.kind: chip for chip in CHIPS.values()}


def get_current_chip() -> Chip:
    """Return the chip of the current mesh, which may be abstract."""
    device, local_device = jax.sharding.get_abstract_mesh().abstract_device, jax.local_devices()[0]
    if device is None or device.device_kind == local_device.device_kind:
        return Chip.from_device(local_device)
    return _CHIPS_BY_KIND[device.device_kind]


@dataclasses.dataclass(frozen=True)
class Hardware:
    chip: Chip
    device_count: int
    slice_count: int = 1  # TPU slices or GPU hosts, connected by a slower network
    devices: Sequence[Any] = ()  # empty after `from_name`

    @classmethod
    def detect(cls) -> Self:
        """Return the same value on every host, so that all choose the same plan."""
        devices, chip = jax.devices(), Chip.from_device(jax.local_devices()[0])
        chip = chip._replace(memory=min(hosts.all_gather(chip.memory)))
        return cls(chip, len(devices), len(set(map(_get_slice_index, devices))), devices)

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse the name of a TPU slice (v5e-64), several slices (2xv6e-256) or GPUs (8xH100)."""
        text = name.lower().replace("\N{MULTIPLICATION SIGN}", "x").replace("v5litepod", "v5e")
        match = _NAME.fullmatch("".join(text.split()))
        if match and (chip := CHIPS.get(match["chip"])):
            count, size = int(match["count"] or 1), int(match["size"] or 0)
            if chip.platform == "tpu" and size and size % chip.cores == 0:
                return cls(chip, count * size // chip.cores, slice_count=count)
            has_equal_hosts = count < _GPUS_PER_HOST or count % _GPUS_PER_HOST == 0
            if chip.platform == "gpu" and not size and has_equal_hosts:
                return cls(chip, count, slice_count=ceil_div(count, _GPUS_PER_HOST))
        raise UserError(
            f"invalid hardware {name!r}: expected a TPU slice (v5e-64), several (2xv6e-256), or "
            f"GPUs in hosts of {_GPUS_PER_HOST} (4xH100, 16xH100). Known: {', '.join(CHIPS)}."
        )

    def create_mesh(self, shape: MeshShape) -> Any:
        """If `slice_count` divides `shape.data`, only that axis spans slices."""
        if not self.devices:
            device = AbstractDevice(self.chip.kind, self.chip.cores, self.chip.platform)
            return AbstractMesh(tuple(shape), MESH_AXES, AXIS_TYPES, abstract_device=device)
        if not self.chip.platform_config.has_torus_topology:
            grid = np.reshape(sorted(self.devices, key=_get_slice_index), shape)
        elif self.slice_count == 1:
            grid = create_device_mesh(shape, self.devices, allow_split_physical_axes=True)
        else:
            slice_shape = shape._replace(data=shape.data // self.slice_count)
            dcn_shape = MeshShape(data=self.slice_count)
            grid = create_hybrid_device_mesh(
                slice_shape, dcn_shape, self.devices, allow_split_physical_axes=True
            )
        return Mesh(grid, MESH_AXES, AXIS_TYPES)


def _get_slice_index(device: Any) -> int:
    return getattr(device, "slice_index", 0)
