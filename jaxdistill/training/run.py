"""The `train` command: validate, lock the run directory, load or resume, train, export."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from jaxdistill.config.schema import Config
from jaxdistill.distributed import hosts
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.distributed.runtime import explain_out_of_memory, retain_freed_memory, use_mesh
from jaxdistill.models.lora import get_trainable_weights
from jaxdistill.models.weights import replace_weights
from jaxdistill.reporting import write_report
from jaxdistill.storage import hub, metrics
from jaxdistill.storage.metrics import Line, MetricsLog, filter_evaluations
from jaxdistill.storage.run_directory import RunDirectory, RunRecord
from jaxdistill.storage.startup import start_job
from jaxdistill.training import exporting
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.training.display import Display
from jaxdistill.training.evaluation import count_examples
from jaxdistill.training.job import Job
from jaxdistill.training.preparation import prepare_training
from jaxdistill.training.summary import describe_caches, format_memory_advice, summarize_run
from jaxdistill.training.trainer import Trainer
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_lines, resolve_path


@dataclasses.dataclass(frozen=True)
class TrainResult:
    model_dir: Path
    metrics: list[Line]  # the lines of metrics.jsonl
    selection_score: float | None  # the model's `best_metric`, negated if lower is better


def train(config: Config) -> TrainResult:
    """Train to the last step, resuming from the latest checkpoint in `config.output_dir`."""
    directory = RunDirectory(resolve_path(config.output_dir))
    config, hardware, inputs, console = start_job(config, directory.check_config)
    display = Display(console)
    if not hosts.is_shared_directory(directory.path):
        message = f"the hosts do not share {directory.path}; use gs:// or a shared file system"
        raise UserError(message, key="output_dir")
    with hosts.synchronize_errors():
        with console.track_tokenization() as on_rows:
            job = prepare_training(config, hardware, inputs, on_rows)
        display.print_summary(summarize_run(job))
        hub.check_disk_space(job.models.list_downloads())
        fingerprints = job.compute_fingerprints()
        record = RunRecord(config=config, resolved_inputs=inputs, fingerprints=fingerprints)
    hosts.check_equal_across_hosts(fingerprints)
    with hosts.enter_on_primary_host(lambda: directory.acquire_lock(record)):
        if hosts.run_on_primary_host(directory.is_finished):
            # An earlier release logged no counts.
            counts = {f"eval/{name}": count for name, count in count_examples(job).items()}
            lines = (counts | line for line in read_lines(directory.metrics))
            display.print_comparison(filter_evaluations(lines), [0, job.datasets.step_count])
            display.print_message(f"This run has already finished; {directory.model} is unchanged.")
        else:
            _run_training(job, record, directory, display)
        hosts.run_on_primary_host(lambda: write_report([directory.path], directory.report))
    logged_lines = read_lines(directory.metrics)
    return TrainResult(directory.model, logged_lines, _score_exported_step(config, logged_lines))


def _score_exported_step(config: Config, lines: list[Line]) -> float | None:
    evaluations, metric = filter_evaluations(lines), config.best_metric
    steps = sorted(evaluations.keys() - {0})
    candidates = steps if config.export.checkpoint == "best" else steps[-1:]
    step = metrics.find_best_step(evaluations, metric, candidates)
    return None if step is None else metrics.compute_selection_score(evaluations[step], metric)


def _run_training(job: Job, record: RunRecord, directory: RunDirectory, display: Display) -> None:
    arguments = job.models, job.datasets.splits, job.config.data, directory
    hosts.run_on_primary_host(lambda: exporting.save_student_metadata(*arguments))
    with (
        use_mesh(job.mesh, job.config.dtype),
        explain_out_of_memory(lambda: format_memory_advice(job)),
        _open_trainer(job, directory, display) as trainer,
    ):
        with retain_freed_memory():
            trainer.run()
        _export_student(trainer, record)


@contextlib.contextmanager
def _open_trainer(job: Job, directory: RunDirectory, display: Display) -> Iterator[Trainer]:
    cache_plans = job.plan_caches(Console().print_message)
    display.print_summary(describe_caches(job, cache_plans))
    checkpoints = CheckpointManager.for_writing(directory.checkpoints, job.config.checkpoint.keep)
    with contextlib.closing(checkpoints):
        if step := max(checkpoints.steps, default=0):
            display.print_message(f"Resuming after step {step} of {job.datasets.step_count}.")
            state = job.train_step.abstract_state
            if job.config.lora:
                state = state._replace(student=job.load_student())
            state = checkpoints.restore(step, state)
        else:
            state = job.train_step.create_state(job.load_student())
        teachers, stop = job.load_teachers(cache_plans, state.student), StopRequest()
        pending = checkpoints.restore_rollouts(step, job.models.stop_token_ids) if step else []
        worker = job.create_rollout_worker(stop, pending)
        hosts.run_on_primary_host(lambda: directory.delete_samples_after(step))
        with contextlib.closing(MetricsLog(directory, step)) as log:
            yield Trainer(
                job, teachers, state, step, worker, stop, directory, log, checkpoints, display
            )


def _export_student(trainer: Trainer, record: RunRecord) -> None:
    config, directory, display = trainer.job.config, trainer.directory, trainer.display
    selection = trainer.checkpoints.steps, config.export.checkpoint, config.best_metric
    step = hosts.run_on_primary_host(lambda: exporting.select_step(directory, *selection))
    display.print_comparison(trainer.log.evaluations, sorted({0, step, trainer.step}))
    if count := trainer.step - int(trainer.state.updates):
        display.print_message(f"{count} step(s) were skipped for a non-finite loss or gradient.")
    student = trainer.state.student
    if step != trainer.step:
        student = trainer.checkpoints.restore_student(step, student)
    if config.lora and not config.export.adapter and trainer.job.models.student.has_rounded_weights:
        base = exporting.load_full_precision_base(record, trainer.job.mesh)
        student = replace_weights(base, get_trainable_weights(student))
    exporting.write_model(directory, student, directory.model, config.export)
    display.print_message(f"The model (step {step}) is in {directory.model}")
