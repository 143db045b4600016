"""Estimates the memory that training needs on each device, from shapes alone."""

import dataclasses
from typing import NamedTuple

from jaxdistill.distributed.hardware import GIB, Chip
from jaxdistill.distributed.parallel_plan import ParallelPlan
from jaxdistill.distributed.sharding import count_bytes_per_device
from jaxdistill.models.config import DecoderConfig
from jaxdistill.models.lora import get_trainable_weights
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.weights import count_parameters, get_named_weights, is_stacked
from jaxdistill.training.train_step import TrainStep

_SAFETY_FACTOR = 1.15  # covers the estimate's error and fragmentation


class MemoryEstimate(NamedTuple):
    """Bytes on one device. The first three are resident; training and sampling alternate."""

    weights: float
    optimizer: float
    teachers: float
    gradient: float
    activations: float
    scoring_head: float
    sampler_weights: float
    kv_cache: float

    @property
    def peak(self) -> float:
        step = self.gradient + self.activations + self.scoring_head
        sampling = self.sampler_weights + self.kv_cache
        return self.weights + self.optimizer + self.teachers + max(step, sampling)

    def fits(self, chip: Chip) -> bool:
        return _SAFETY_FACTOR * self.peak <= chip.memory

    def __str__(self) -> str:
        names = (name.replace("_", " ").replace("kv", "KV") for name in self._fields)
        terms = (f"{name} {size / GIB:.3g}" for name, size in zip(names, self, strict=True) if size)
        return f"{self.peak / GIB:.3g} GiB ({', '.join(terms)})"


def estimate_memory(
    models: ModelSet, step: TrainStep, plan: ParallelPlan, kv_cache_bytes: int
) -> MemoryEstimate:
    """`models` must be on the mesh of `plan`. `kv_cache_bytes` is 0 if the run never samples."""
    student, *teachers = models.specs
    state = dataclasses.replace(step, student=student.abstract).abstract_state
    teacher_bytes = [
        0 if models.shares_student_weights(teacher) else teacher.bytes_per_device
        for teacher in teachers
    ]
    row_bytes, tensor = plan.packed_length * step.dtype.itemsize, plan.shape.tensor
    saved_bytes = count_saved_bytes(step, plan)
    layer_bytes = [_count_layer_bytes(spec, tensor, row_bytes) for spec in models.specs]
    layer_bytes[0] = saved_bytes + 2 * layer_bytes[0]  # the student's values and their gradients
    head_bytes = _count_head_bytes(models, step, plan)
    decode_bytes = count_parameters(student.abstract) * step.dtype.itemsize / tensor
    return MemoryEstimate(
        weights=student.bytes_per_device,
        optimizer=count_bytes_per_device(state.optimizer),
        teachers=max(teacher_bytes, default=0) if plan.offloads_teachers else sum(teacher_bytes),
        gradient=count_bytes_per_device(get_trainable_weights(student.abstract)),
        activations=max(saved_bytes, max(layer_bytes) - head_bytes),  # layers reuse the head's
        scoring_head=head_bytes,
        sampler_weights=decode_bytes if kv_cache_bytes else 0,
        kv_cache=kv_cache_bytes,
    )


def count_saved_bytes(step: TrainStep, plan: ParallelPlan) -> float:
    """Return the size of the activations that a device saves for the backward pass."""
    config, row_bytes = step.student.config, plan.packed_length * step.dtype.itemsize
    replicated, sharded = config.hidden_size, config.num_heads * config.head_dim
    if not plan.remat:
        replicated *= 2 + config.output_norms  # an output norm also needs the MLP's output
        sharded += _get_qkv_size(config) + 2 * config.intermediate_size
    return config.num_layers * (replicated + sharded / plan.shape.tensor) * row_bytes


def _count_layer_bytes(spec: ModelSpec, tensor: int, row_bytes: int) -> float:
    """Return the gathered weights and the activations of the layer that is running."""
    config, weights = spec.abstract.config, get_named_weights(spec.abstract)
    stacked = [weight for name, weight in weights.items() if is_stacked(name)]
    weight_bytes = 4 * count_parameters(stacked) / config.num_layers / tensor
    replicated = (6 + 2 * config.output_norms) * config.hidden_size
    sharded = 2 * _get_qkv_size(config) + 3 * config.intermediate_size
    return weight_bytes + (replicated + sharded / tensor) * row_bytes


def _count_head_bytes(models: ModelSet, step: TrainStep, plan: ParallelPlan) -> float:
    """Return the gathered LM heads, two float32 gradients of the student's, and a logit chunk."""
    student_size, *teacher_sizes = (spec.abstract.head_VD.size for spec in models.specs)
    head, itemsize = step.head, step.dtype.itemsize
    is_sharded = plan.shape.fsdp * plan.shape.tensor > 1
    copied_size = max(teacher_sizes, default=0) if is_sharded else 0
    copied_size += student_size if is_sharded or itemsize < 4 else 0
    logit_arrays = 6 if step.objective_spec.needs_teacher_logits else 3
    chunk_size = min(head.chunk_size, plan.packed_length // plan.shape.tensor)
    gradients = 0 if models.student.abstract.config.lora else 2 * student_size
    return copied_size * itemsize + 4 * (gradients + logit_arrays * chunk_size * head.vocab_size)


def _get_qkv_size(config: DecoderConfig) -> int:
    return (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
