"""The components of a run, resolved before weights load, and the wiring between them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import grain
from jax.sharding import Mesh

from jaxdistill.config.schema import Config
from jaxdistill.data.fingerprints import compute_data_fingerprint
from jaxdistill.data.packing import Batch, Packer
from jaxdistill.data.stream import pack_responses
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.distributed.parallel_plan import ParallelPlan
from jaxdistill.inference import Completion, InferenceEngine
from jaxdistill.inference.model import InferenceModel
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.spec import ModelSpec
from jaxdistill.rollouts.environment import RolloutEnvironment
from jaxdistill.rollouts.worker import RolloutWorker
from jaxdistill.teachers import Teachers, cache_planning
from jaxdistill.teachers.cache_planning import CacheEstimate, CachePlans, estimate_cache
from jaxdistill.teachers.loading import load_teachers
from jaxdistill.training.datasets import Datasets
from jaxdistill.training.memory import MemoryEstimate
from jaxdistill.training.train_step import TrainStep


class Engines(NamedTuple):
    """The student's inference engines. An engine is None if the run does not sample with it."""

    model: InferenceModel
    train: InferenceEngine | None
    eval: InferenceEngine | None


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    hardware: Hardware
    plan: ParallelPlan
    memory: MemoryEstimate
    models: ModelSet
    datasets: Datasets
    environment: RolloutEnvironment
    engines: Engines
    packer: Packer
    train_step: TrainStep

    @property
    def mesh(self) -> Mesh:
        return self.models.mesh

    @property
    def batches(self) -> grain.MapDataset[Batch]:
        """Each step's rows, packed with the data set's responses."""
        return self.datasets.rows.map(functools.partial(pack_responses, self.packer))

    def compute_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each input, by config key. A resumed run must match them."""
        splits, tasks = self.datasets.splits, self.datasets.validation_tasks
        prompts = self.datasets.teacher_prompts
        return {
            "data.train": compute_data_fingerprint((s.corpus, s.row_indices) for s in splits.train),
            "data.eval": compute_data_fingerprint((s.corpus, s.row_indices) for s in splits.eval),
            **{f"{spec.role}.model": spec.fingerprint for spec in self.models.specs},
            **{f"validation.{name}": tasks[name].fingerprint for name in tasks},
            **{f"{role}.chat_template": prompts[role].fingerprint for role in prompts},
        }

    def estimate_cache(self, teacher: ModelSpec) -> CacheEstimate:
        domains, objective = self.models.list_domains(teacher), self.train_step.objective_spec
        return estimate_cache(teacher, domains, self.datasets.splits, self.config.train, objective)

    def plan_caches(self, print_message: Callable[[str], None]) -> CachePlans:
        """Return a plan for each teacher, or none if neither training nor evaluation uses one."""
        if not (self.train_step.objective_spec.needs_teacher or self.datasets.splits.eval):
            return {}
        teachers, state = self.models.distinct_teachers, self.train_step.abstract_state
        estimates = {teacher: self.estimate_cache(teacher) for teacher in teachers}
        reserve = cache_planning.build_disk_reserve(self.config, state.trained, state.student)
        prompts = self.datasets.teacher_prompts
        return cache_planning.plan_caches(estimates, self.models, prompts, reserve, print_message)

    def load_student(self) -> Decoder:
        return self.models.student.load(self.models.derive_weights_key(self.models.student))

    def load_teachers(self, cache_plans: CachePlans, student: Decoder) -> Teachers:
        prompts, chip = self.datasets.teacher_prompts, self.hardware.chip
        return load_teachers(self.models, student, cache_plans, prompts, chip, self.plan)

    def create_rollout_worker(self, stop: StopRequest, pending: list[Completion]) -> RolloutWorker:
        objective, rows = self.train_step.objective_spec, self.datasets.rows
        engine, packer = self.engines.train, self.packer
        return RolloutWorker(
            self.config, objective, self.environment, engine, rows, packer, stop, pending
        )
