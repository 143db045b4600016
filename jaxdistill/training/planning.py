"""The `plan` command: a run's memory, tokens and time, estimated without its weights."""

import dataclasses
import datetime
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from jaxdistill.config.schema import Config
from jaxdistill.data.packing import Batch
from jaxdistill.data.splits import Row
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.parallel_plan import ParallelPlan
from jaxdistill.inference import Completion
from jaxdistill.models.flops import count_forward_flops
from jaxdistill.rollouts.batching import RolloutGroup, pack_rollouts
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.training.display import Display
from jaxdistill.training.job import Job
from jaxdistill.training.memory import MemoryEstimate
from jaxdistill.training.preparation import prepare_training
from jaxdistill.training.summary import summarize_run
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.console import Console

_SAMPLED_STEP_COUNT = 4
_FLOPS_UTILIZATION, _BANDWIDTH_UTILIZATION = 0.4, 0.5


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: ParallelPlan
    memory: MemoryEstimate
    fits: bool
    steps: int
    tokens: float  # prompts and responses, with every rollout at its token limit
    seconds: float | None  # None if the devices' speed is unknown


def plan(config: Config, hardware: str | None = None) -> Plan:
    """Validate `config` and print its plan for `hardware`, by default the local devices."""
    console = Console()
    with console.track_tokenization() as on_rows:
        devices = Hardware.from_name(hardware) if hardware else Hardware.detect()
        job = prepare_training(config, devices, ResolvedInputs(), on_rows, download_weights=False)
    steps, on_policy = job.datasets.step_count, job.train_step.objective_spec.on_policy_fraction
    batches = list(_sample_batches(job))
    tokens = sum(batch.token_count * weight for batch, weight in batches)
    condition = ", if every completion reaches its token limit" if on_policy else ""
    entries = [("Tokens", f"about {tokens:,.0f} in total{condition}")]
    for teacher in job.models.distinct_teachers:
        entries.append(("Cache", job.estimate_cache(teacher).format_forecast()))
    if downloads := job.models.list_downloads():
        text, _ = hub.describe_downloads(downloads)
        entries.append(("Disk", f"{text}. This refers to the local disk" if hardware else text))
    seconds = None
    if devices.chip.flops:
        seconds = sum(_estimate_training_seconds(job, batch) * weight for batch, weight in batches)
        seconds += steps * on_policy * _estimate_sampling_seconds(job)
    entries.append(("Time", _describe_time(seconds, bool(on_policy))))
    summary = summarize_run(job) + [(label, Text(text)) for label, text in entries]
    Display(console).print_summary(summary)
    return Plan(job.plan, job.memory, job.memory.fits(devices.chip), steps, tokens, seconds)


def _sample_batches(job: Job) -> Iterator[tuple[Batch, float]]:
    """Yield a few batches, each with the number of steps that it represents."""
    steps, on_policy = job.datasets.step_count, job.train_step.objective_spec.on_policy_fraction
    full_steps = max(steps - 1, 1)  # the last step may be short, so it represents only itself
    sampled = np.linspace(0, full_steps - 1, min(full_steps, _SAMPLED_STEP_COUNT), dtype=int)
    counts = {steps - 1: 1.0} | dict.fromkeys(sampled.tolist(), full_steps / len(sampled))

    def build_longest_group(row: Row) -> RolloutGroup:
        ids = np.ones(row.get_token_budget(job.config.rollout.max_new_tokens), np.int32)
        completion = Completion(0, 0, ids, ids.astype(np.float32), ids.astype(bool), "length")
        return RolloutGroup(row, [completion] * job.config.rollout.samples_per_prompt, [])

    for step, count in counts.items() if on_policy < 1 else ():
        yield job.batches[step], count * (1 - on_policy)
    for step, count in counts.items() if on_policy else ():
        groups = list(map(build_longest_group, job.datasets.rows[step]))
        yield pack_rollouts(job.packer, groups), count * on_policy


def _estimate_training_seconds(job: Job, batch: Batch) -> float:
    """A microbatch takes as long as its fullest packed sequence, padding included."""
    flops = 0.0
    for microbatch in batch.microbatches:
        passes = [(job.models.student, job.train_step.forward_equivalents + job.plan.remat)]
        if job.train_step.objective_spec.needs_teacher:
            passes.append((job.models.teachers[microbatch.domain], 1))
        index = microbatch.positions_BT.sum(axis=1).argmax()
        positions_T, weight_T = microbatch.positions_BT[index], microbatch.weight_BT[index]
        padding = len(positions_T) / max(int(np.count_nonzero(positions_T)), 1)
        for spec, count in passes:
            flops += count * padding * count_forward_flops(spec.abstract, positions_T, weight_T)
    return flops / (_FLOPS_UTILIZATION * job.hardware.chip.flops * job.plan.shape.tensor)


def _estimate_sampling_seconds(job: Job) -> float:
    """Per step. Each decode step reads the weights and a KV cache that is half full on average."""
    if job.engines.train is None:
        return 0
    limits, config, rollout = job.engines.train.scheduler_config, job.config, job.config.rollout
    count = config.train.batch_size * rollout.updates_per_batch * rollout.samples_per_prompt
    num_seqs = min(limits.max_num_seqs, limits.page_count // limits.max_pages_per_seq)
    round_count = ceil_div(count, job.packer.microbatch_size * num_seqs)
    decode_steps = round_count * min(rollout.max_new_tokens, config.data.max_length)
    read_bytes = decode_steps * (job.memory.sampler_weights + limits.cache_bytes / 2)
    seconds = read_bytes / (_BANDWIDTH_UTILIZATION * job.hardware.chip.bandwidth)
    return seconds / rollout.updates_per_batch


def _describe_time(seconds: float | None, is_on_policy: bool) -> str:
    if seconds is None:
        return "unknown for these devices; set --hardware to estimate it for others"
    text = f"about {datetime.timedelta(seconds=round(seconds))}, "
    text += f"assuming {_FLOPS_UTILIZATION:.0%} of peak bfloat16 FLOP/s"
    if is_on_policy:
        text += f", and full-length completions at {_BANDWIDTH_UTILIZATION:.0%} of memory bandwidth"
    return f"{text}. It ignores the teacher cache, compilation, evaluation and checkpointing"
