"""Evaluation during training: the validation split, sample completions and benchmarks."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxdistill.data.packing import Microbatch
from jaxdistill.data.stream import concatenate_splits, pack_responses
from jaxdistill.distributed import hosts
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.evaluation.responses import ResponseGenerator
from jaxdistill.inference import DecodeWeights
from jaxdistill.models.decoder import Decoder
from jaxdistill.rollouts.batching import RolloutGroup, pack_rollouts
from jaxdistill.storage.metrics import format_metric_name
from jaxdistill.teachers import Teachers
from jaxdistill.training.job import Job
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import prefix_errors
from jaxdistill.utils.files import write_lines
from jaxdistill.utils.prng import derive_purpose_key

_EXAMPLES_PER_SHARD = 256  # packed at a time


def evaluate_student(
    job: Job, student: Decoder, teachers: Teachers, stop: StopRequest, samples_file: Path
) -> dict[str, float]:
    """Return validation metrics and example counts. Every evaluation samples with the same keys."""
    datasets, environment = job.datasets, job.environment
    groups: list[RolloutGroup] = []
    if job.engines.eval:
        key = derive_purpose_key(job.config.seed, "held out")
        rows = dict(enumerate(datasets.eval_prompts))
        rollouts = environment.sample_rollouts(job.engines.eval, student, rows, 1, key, stop)
        groups = environment.score_rollouts(rows, rollouts, stop)
        hosts.run_on_primary_host(lambda: _save_samples(job, groups, samples_file))
    if not datasets.splits.eval:
        return count_examples(job)
    microbatches = stop.make_interruptible(_pack_eval_split(job, groups))
    metrics = job.train_step.evaluate(student, teachers, microbatches)
    if datasets.samples_all_eval_prompts:
        metrics |= environment.compute_metrics(groups)
    return metrics | count_examples(job)


def run_benchmarks(job: Job, student: Decoder, stop: StopRequest, root: Path) -> dict[str, float]:
    """Return each benchmark's score and their mean. Every evaluation samples with the same keys."""
    model, key = job.engines.model, derive_purpose_key(job.config.seed, "validation")
    get_weights = functools.cache(lambda: DecodeWeights.from_model(student, model.dtype))
    scores, watch = {}, stop.make_interruptible
    generator = ResponseGenerator(model, get_weights, key, Console(quiet=True), watch=watch)
    for name, task in job.datasets.validation_tasks.items():
        with prefix_errors(f"validation.{name}"):
            path = root / name
            responses = task.generate_responses(generator, task.create_response_cache(path, {}))
            scores[f"score/{name}"] = task.grade_responses(responses, path)["score"].value
    return {"score": float(np.mean(list(scores.values())))} | scores if scores else {}


def count_examples(job: Job) -> dict[str, float]:
    """Count the validation examples and the benchmark problems, overall and by group."""
    counts: collections.Counter[str] = collections.Counter()
    for split, domain in itertools.product(job.datasets.splits.eval, job.config.domains or [None]):
        example_count = len(split.filter_domain(domain))
        for name in dict.fromkeys(["examples", format_metric_name("examples", domain)]):
            counts[name] += example_count
        if job.engines.eval and domain in job.environment.rewards:
            counts["rewarded_examples"] += example_count
    for benchmark, task in job.datasets.validation_tasks.items():
        for name in "problems", f"problems/{benchmark}":
            counts[name] += task.index.problem_count
    return dict(counts)


def _pack_eval_split(job: Job, groups: list[RolloutGroup]) -> Iterator[Microbatch]:
    splits, size = job.datasets.splits, _EXAMPLES_PER_SHARD * job.packer.microbatch_size
    if splits.scores_responses:
        for rows in concatenate_splits(splits.eval).batch(size, batch_fn=list):
            yield from pack_responses(job.packer, rows).microbatches
    else:
        for start in range(0, len(groups), size):
            yield from pack_rollouts(job.packer, groups[start : start + size]).microbatches


def _save_samples(job: Job, groups: Sequence[RolloutGroup], path: Path) -> None:
    lines = []
    for domain in job.config.domains or [None]:
        matching = (group for group in groups if group.row.domain == domain)
        for row, [rollout], scores in itertools.islice(matching, job.config.train.saved_samples):
            sample = {
                "domain": domain,
                "prompt": job.models.chat.decode(row.prompt),
                "reply": job.environment.decode(rollout.ids),
                "is_cut": job.environment.is_truncated(row, rollout),
            }
            lines.append(sample | ({"reward": scores[0]} if scores else {}))
    if lines:
        write_lines(path, lines)
