"""Builds a `Job` from a config, running every check that does not need weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxdistill.config.schema import Config
from jaxdistill.data.packer_factory import create_packer
from jaxdistill.data.packing import Packer
from jaxdistill.data.splits import DatasetSplit, Splits
from jaxdistill.distributed.hardware import Chip, Hardware
from jaxdistill.distributed.parallel_plan import ParallelPlan, list_mesh_shapes, list_parallel_plans
from jaxdistill.distributed.runtime import resolve_compute_dtype
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.inference import InferenceEngine
from jaxdistill.inference.model import InferenceModel
from jaxdistill.models.lora import get_trainable_weights
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.spec import ModelSpec, find_stop_token_ids, resolve_chat_format
from jaxdistill.models.tokenizer import get_vocabulary_size
from jaxdistill.objectives.chunked_loss import ChunkedLossHead
from jaxdistill.objectives.registry import ObjectiveSpec
from jaxdistill.rollouts.environment import RolloutEnvironment, Tools
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.tools.calls import CallFormat
from jaxdistill.training.datasets import Datasets, load_datasets
from jaxdistill.training.exporting import check_adapter_exportable
from jaxdistill.training.job import Engines, Job
from jaxdistill.training.memory import MemoryEstimate, count_saved_bytes, estimate_memory
from jaxdistill.training.optimizer import build_optimizer, build_schedule
from jaxdistill.training.plugins import resolve_plugins
from jaxdistill.training.train_step import TrainStep
from jaxdistill.utils.errors import prefix_errors


def prepare_training(
    config: Config,
    hardware: Hardware,
    inputs: ResolvedInputs,
    on_rows: Callable[[int], None],
    download_weights: bool = True,
) -> Job:
    """Uses neither the devices of `hardware` nor other hosts."""
    dtype = resolve_compute_dtype(config.dtype, hardware.chip)
    objective, rewards, toolbox = plugins = resolve_plugins(config, inputs.data_version == 1)
    student, teachers = _resolve_models(config, dtype, inputs, download_weights)
    specs = [student, *dict.fromkeys(teachers.values())]
    decoder_configs = {f"{spec.role}.model": spec.abstract.config for spec in specs}
    shapes = list_mesh_shapes(config.mesh, hardware, decoder_configs)
    variables = config.data.template_args | ({"tools": toolbox.schemas} if toolbox else {})
    chat, origin = resolve_chat_format(specs, config.data.chat_template, variables, inputs.date)
    with prefix_errors("tools"):
        tools = Tools(toolbox, CallFormat(chat)) if toolbox else None
    with prefix_errors("rollout.stop_tokens"):
        stop_tokens = config.rollout.stop_tokens if objective.on_policy_fraction else ()
        stop_token_ids = find_stop_token_ids(specs, chat, stop_tokens)
    environment = RolloutEnvironment(config.rollout, chat, stop_token_ids, rewards, tools)
    models = ModelSet(student, teachers, chat, origin, stop_token_ids, config.seed)
    datasets = load_datasets(config, models, plugins, inputs, on_rows)
    step = _build_train_step(config, hardware.chip, objective, models, datasets.step_count)

    plan, memory = _select_plan(config, hardware, shapes, models, datasets, step)
    models = models.with_mesh(hardware.create_mesh(plan.shape))
    step = dataclasses.replace(step, student=models.student.abstract, remat=plan.remat)
    engines = _build_engines(config, hardware.chip, models, datasets, step)
    packer = _build_packer(config, hardware.chip, plan, datasets.splits, objective)
    return Job(config, hardware, plan, memory, models, datasets, environment, engines, packer, step)


def _resolve_models(
    config: Config, dtype: jnp.dtype, inputs: ResolvedInputs, download_weights: bool
) -> tuple[ModelSpec, dict[str | None, ModelSpec]]:
    """Return the student, and the teacher of each domain. Equal teachers share a spec."""
    resolve = functools.partial(ModelSpec.resolve, inputs=inputs, download_weights=download_weights)
    student_dtype = dtype if config.lora else jnp.float32  # a frozen base needs no master copy
    student = resolve("student", config.student, student_dtype, lora=config.lora)
    if config.export.adapter:
        with prefix_errors("export.adapter"):
            check_adapter_exportable(student.hf_config)
    teacher_configs, specs = config.get_domain_settings("teacher"), {}
    for role, settings in teacher_configs.values():
        if settings not in specs:
            specs[settings] = resolve(role, settings, dtype)
    return student, {domain: specs[settings] for domain, (_, settings) in teacher_configs.items()}


def _build_train_step(
    config: Config, chip: Chip, objective: ObjectiveSpec, models: ModelSet, step_count: int
) -> TrainStep:
    head = ChunkedLossHead.for_chip(get_vocabulary_size(models.chat.tokenizer), chip)
    if objective.uses_rollout_temperature:
        temperature, stop_token_ids = config.rollout.temperature, models.stop_token_ids
        head = dataclasses.replace(head, temperature=temperature, stop_token_ids=stop_token_ids)
    student, schedule = models.student.abstract, build_schedule(config.optimizer, step_count)
    optimizer = build_optimizer(config.optimizer, schedule, get_trainable_weights(student))
    clip_norm, dtype = config.optimizer.clip_norm, resolve_compute_dtype(config.dtype, chip)
    return TrainStep(student, objective, optimizer, schedule, clip_norm, head, dtype, remat=False)


def _select_plan(
    config: Config,
    hardware: Hardware,
    shapes: list[MeshShape],
    models: ModelSet,
    datasets: Datasets,
    step: TrainStep,
) -> tuple[ParallelPlan, MemoryEstimate]:
    """Return the fastest plan that fits, or else the smallest, since the estimate may be wrong."""
    chip, objective, estimates = hardware.chip, step.objective_spec, {}
    for plan in list_parallel_plans(
        config.train,
        hardware,
        shapes,
        sequence_count=_count_step_sequences(config, objective),
        min_packed_length=datasets.splits.max_example_length,
        teacher_count=len(models.distinct_teachers),
    ):
        sharded = models.with_mesh(hardware.create_mesh(plan.shape))
        model, *engines = _build_engines(config, chip, sharded, datasets, step)
        engines += [task.create_engine(model) for task in datasets.validation_tasks.values()]
        cache_sizes = (engine.scheduler_config.cache_bytes for engine in engines if engine)
        packer = _build_packer(config, chip, plan, datasets.splits, objective)
        padded_plan = plan._replace(packed_length=packer.packed_lengths[-1])
        memory = estimate_memory(sharded, step, padded_plan, max(cache_sizes, default=0))
        estimates[plan], saved_bytes = memory, count_saved_bytes(step, padded_plan)
        needs_remat = saved_bytes > chip.platform_config.max_saved_activation_bytes
        if memory.fits(chip) and (plan.remat or config.train.remat is False or not needs_remat):
            return plan, memory
    return min(estimates.items(), key=lambda item: item[1].peak)


def _count_step_sequences(config: Config, objective: ObjectiveSpec) -> int:
    samples = config.rollout.samples_per_prompt if objective.on_policy_fraction == 1 else 1
    return config.train.batch_size * samples


def _build_packer(
    config: Config, chip: Chip, plan: ParallelPlan, splits: Splits, objective: ObjectiveSpec
) -> Packer:
    step_tokens = _count_step_sequences(config, objective) * splits.mean_length
    domain_tokens = step_tokens / max(len(config.domains), 1)  # domains share no microbatch
    row_count, tensor = plan.shape.data * plan.shape.fsdp, plan.shape.tensor
    return create_packer(chip, row_count, plan.packed_length, tensor, domain_tokens, splits.pairs)


def _build_engines(
    config: Config, chip: Chip, models: ModelSet, datasets: Datasets, step: TrainStep
) -> Engines:
    rollout, splits = config.rollout, datasets.splits
    placement = chip, models.mesh, step.dtype, rollout.cache_gib
    model = InferenceModel(models.student, models.chat, models.stop_token_ids, *placement)

    def build_engine(
        sources: Sequence[DatasetSplit], completion_count: int, temperature: float
    ) -> InferenceEngine | None:
        if not (step.objective_spec.on_policy_fraction and completion_count):
            return None
        lengths = (split.corpus.prompt_length[split.row_indices].max() for split in sources)
        prompt_length = int(max(lengths))
        if config.tools:  # a later turn starts on a new page
            prompt_length += chip.platform_config.page_size
        params = model.create_sampling_params(temperature)
        limits = rollout.max_new_tokens, config.data.max_length
        with prefix_errors("rollout.cache_gib"):
            return model.create_engine(params, completion_count, prompt_length, *limits)

    prompt_count = config.train.batch_size * rollout.updates_per_batch
    return Engines(
        model,
        build_engine(splits.train, prompt_count * rollout.samples_per_prompt, rollout.temperature),
        build_engine(splits.eval or splits.train, len(datasets.eval_prompts), 1.0),
    )
