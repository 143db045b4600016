"""The training loop of every objective: step, log, evaluate, save."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Generator

import jax

from jaxdistill.data.packing import Batch
from jaxdistill.data.stream import prefetch_batches
from jaxdistill.distributed import hosts
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.models.flops import count_forward_flops
from jaxdistill.rollouts.worker import RolloutWorker
from jaxdistill.storage.metrics import MetricsLog, find_best_step
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.teachers import Teachers
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.training.display import Display
from jaxdistill.training.evaluation import evaluate_student, run_benchmarks
from jaxdistill.training.job import Job
from jaxdistill.training.token_weights import collect_token_weights
from jaxdistill.training.train_step import TrainState, compute_global_norm
from jaxdistill.utils.errors import Interrupted, UserError
from jaxdistill.utils.files import write_lines
from jaxdistill.utils.prng import derive_purpose_key
from jaxdistill.utils.timing import measure_time

_MAX_CONSECUTIVE_SKIPS = 3
_ADVICE = "Check the objective, or try a lower optimizer.learning_rate in a new output_dir."

Metrics = dict[str, float]
Batches = Generator[tuple[Batch, Metrics], None, None]  # each with its rollout metrics


@dataclasses.dataclass
class Trainer:
    job: Job
    teachers: Teachers
    state: TrainState
    step: int  # the number of completed steps
    rollout_worker: RolloutWorker
    stop: StopRequest
    directory: RunDirectory
    log: MetricsLog
    checkpoints: CheckpointManager
    display: Display

    def __post_init__(self) -> None:
        self._config, self._step_count = self.job.config, self.job.datasets.step_count
        self._objective_key = derive_purpose_key(self._config.seed, "draws")
        self._last_save_time, self._skip_count = time.monotonic(), 0

    def run(self) -> None:
        """Train to the last step. On a signal or a `UserError`, save a checkpoint and re-raise."""
        with self.stop.handle_signals(), self.display.track_progress(self.step, self._step_count):
            try:
                self._run_steps()
            except (Interrupted, UserError) as error:
                if isinstance(error, Interrupted):
                    self.display.print_message(f"Stopping at step {self.step}; saving.")
                self._save_and_wait()
                raise
            self._save_and_wait()
            self.stop.check_signal_blocking()

    def _run_steps(self) -> None:
        self._evaluate_if_due()
        with contextlib.closing(self._iterate_batches()) as batches:
            while self.step < self._step_count:
                self._run_step(batches)
                self._evaluate_if_due()
                if self._is_save_due():
                    self._save_checkpoint()

    def _iterate_batches(self) -> Batches:
        """Rollouts are not prefetched, because they must come from the current weights."""
        job, objective = self.job, self.job.train_step.objective_spec
        if not objective.on_policy_fraction:
            with contextlib.closing(iter(prefetch_batches(job.batches[self.step :]))) as batches:
                yield from ((batch, {}) for batch in batches)
            return
        for step in range(self.step, self._step_count):
            if objective.is_on_policy(step):
                yield self.rollout_worker.get_batch(step, self.state.student)
            else:
                yield job.batches[step], {}

    def _run_step(self, batches: Batches) -> None:
        train_step, update_count = self.job.train_step, int(self.state.updates)
        previous_flops = self._count_teacher_flops()
        token_weights: list[jax.Array] = []
        with self._profile_if_due(), measure_time() as times:
            batch, rollout_metrics = next(batches)
            self.state, metrics = train_step.run_step(
                self.state,
                self.teachers if train_step.objective_spec.needs_teacher else {},
                self.stop.make_interruptible(batch.microbatches),
                jax.random.fold_in(self._objective_key, self.step),
                token_weights.append,
            )
        self.step += 1
        self._save_token_weights_if_due(batch, token_weights)
        metrics |= {
            "learning_rate": float(train_step.schedule(update_count)),
            "examples": batch.example_count,
            "tokens": batch.token_count,
            "target_tokens": batch.loss_token_count,
            **rollout_metrics,
            **times,
            **self._compute_throughput(batch, self._count_teacher_flops() - previous_flops, times),
        }
        is_skipped = int(self.state.updates) == update_count
        if is_logged := is_skipped or self._is_due(self._config.train.log_every):
            self.log.write(self.step, metrics)
        self.display.report_step(self.step, metrics, is_logged)
        self._skip_count = self._skip_count + 1 if is_skipped else 0
        problem = "the loss or gradient was not finite"
        if is_skipped:
            self.display.print_message(f"Step {self.step} was skipped: {problem}.")
        if self._skip_count >= min(_MAX_CONSECUTIVE_SKIPS, self._step_count):
            extent = f"{self._skip_count} consecutive step(s), up to step {self.step}"
            self.step -= self._skip_count
            raise UserError(f"{problem} in {extent}. {_ADVICE}")

    def _save_token_weights_if_due(self, batch: Batch, weights: list[jax.Array]) -> None:
        train, chat = self._config.train, self.job.models.chat
        if train.saved_samples and (self.step == 1 or self._is_due(train.eval_every)):
            lines = list(collect_token_weights(batch, weights, chat, train.saved_samples))
            path = self.directory.token_weights / f"{self.step}.jsonl"
            hosts.run_on_primary_host(lambda: write_lines(path, lines))

    def _count_teacher_flops(self) -> float:
        return sum(teacher.flops for teacher in set(self.teachers.values()))

    def _compute_throughput(self, batch: Batch, teacher_flops: float, times: Metrics) -> Metrics:
        """MFU excludes rematerialization and sampling."""
        student, hardware, flops = self.job.train_step.student, self.job.hardware, teacher_flops
        for microbatch in batch.microbatches:
            forward = count_forward_flops(student, microbatch.positions_BT, microbatch.weight_BT)
            flops += self.job.train_step.forward_equivalents * forward
        seconds = times["step_seconds"] - times["compile_seconds"]
        peak_flops = hardware.chip.flops * hardware.device_count
        utilization = {"mfu": flops / seconds / peak_flops} if peak_flops else {}
        return {"tokens_per_second": batch.token_count / seconds} | utilization

    def _profile_if_due(self) -> contextlib.AbstractContextManager[object]:
        if self.step + 1 != self._config.train.profile_step or not hosts.is_primary_host():
            return contextlib.nullcontext()
        return jax.profiler.trace(self.log.tensorboard)

    def _evaluate_if_due(self) -> None:
        if self.step in self.log.evaluations or not self._is_due(self._config.train.eval_every):
            return
        job, student, directory = self.job, self.state.student, self.directory
        samples_file = directory.samples / f"{self.step}.jsonl"
        metrics = evaluate_student(job, student, self.teachers, self.stop, samples_file)
        metrics |= run_benchmarks(job, student, self.stop, directory.validation / str(self.step))
        if line := {f"eval/{name}": value for name, value in metrics.items()}:
            self.log.write(self.step, line)
            self.display.print_evaluation(self.step, line)

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self._step_count

    def _is_save_due(self) -> bool:
        settings, minutes = self._config.checkpoint, (time.monotonic() - self._last_save_time) / 60
        is_timer_due = hosts.all_reduce_and(minutes >= (settings.every_minutes or math.inf))
        is_periodic = is_timer_due or self._is_due(settings.every or self._step_count)
        return self._find_best_step() == self.step or (is_periodic and not self._skip_count)

    def _find_best_step(self) -> int | None:
        candidates = [*self.checkpoints.steps, self.step]
        return find_best_step(self.log.evaluations, self._config.best_metric, candidates)

    def _save_checkpoint(self) -> None:
        hosts.run_on_primary_host(self.log.upload)  # so that no checkpoint is ahead of the log
        if self.step > max(self.checkpoints.steps, default=0):
            if not math.isfinite(compute_global_norm(self.state.trained[0])):
                raise UserError(f"the weights are not finite after step {self.step}. {_ADVICE}")
            pending = self.rollout_worker.list_pending(self.step)
            self.checkpoints.save(self.step, self.state, pending, self._find_best_step())
            self._last_save_time = time.monotonic()

    def _save_and_wait(self) -> None:
        self._save_checkpoint()
        self.checkpoints.wait()
