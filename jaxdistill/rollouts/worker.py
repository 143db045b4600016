"""Produces the batch of each on-policy step."""

import dataclasses
import time
from collections.abc import Iterable

import grain
import numpy as np

from jaxdistill.config.schema import Config
from jaxdistill.data.packing import Batch, Packer
from jaxdistill.data.splits import Row
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.inference import Completion, InferenceEngine
from jaxdistill.models.decoder import Decoder
from jaxdistill.objectives.registry import ObjectiveSpec
from jaxdistill.rollouts.batching import RolloutGroup, pack_rollouts
from jaxdistill.rollouts.environment import RolloutEnvironment
from jaxdistill.utils.prng import derive_purpose_key


@dataclasses.dataclass
class RolloutWorker:
    """Samples the rollouts of `rollout.updates_per_batch` steps at a time."""

    config: Config
    objective: ObjectiveSpec
    environment: RolloutEnvironment
    engine: InferenceEngine | None  # None in an offline run, which requests no batch
    step_rows: grain.MapDataset[list[Row]]
    packer: Packer
    stop: StopRequest
    rollouts: list[Completion]  # the latest that were sampled, or those of a checkpoint

    def list_pending(self, step: int) -> list[Completion]:
        """Return the rollouts that a checkpoint after `step` steps must store for later steps."""
        first_index = step * self.config.train.batch_size
        return [rollout for rollout in self.rollouts if rollout.prompt_index >= first_index]

    def get_batch(self, step: int, student: Decoder) -> tuple[Batch, dict[str, float]]:
        """Return the batch and the rollout metrics of the zero-based `step`."""
        start_time, rows = time.perf_counter(), self._index_rows([step])
        if not any(rollout.prompt_index in rows for rollout in self.rollouts):
            self.rollouts = self._sample_rollouts(step, student)
        groups = self.environment.score_rollouts(rows, self.rollouts, self.stop)
        metrics = self.environment.compute_metrics(groups)
        metrics["rollout_seconds"] = time.perf_counter() - start_time
        if self.config.objective.skip_equal_rewards:
            varied_groups = [group for group in groups if np.ptp(group.rewards)]
            metrics["skipped_fraction"] = 1 - len(varied_groups) / len(groups)
            groups = varied_groups or groups  # a step needs a batch, even one with zero gradient
        if self.config.objective.overlong_buffer:
            groups = list(map(self._apply_length_penalty, groups))
        return pack_rollouts(self.packer, groups, self.objective.per_sequence), metrics

    def _sample_rollouts(self, step: int, student: Decoder) -> list[Completion]:
        assert self.engine is not None
        updates = self.config.rollout.updates_per_batch
        steps = range(step, min(step - step % updates + updates, len(self.step_rows)))
        rows = self._index_rows(filter(self.objective.is_on_policy, steps))
        key = derive_purpose_key(self.config.seed, "rollouts")
        count = self.config.rollout.samples_per_prompt
        return self.environment.sample_rollouts(self.engine, student, rows, count, key, self.stop)

    def _apply_length_penalty(self, group: RolloutGroup) -> RolloutGroup:
        """DAPO's penalty: from 0 to 1 over the last `overlong_buffer` tokens of the budget."""
        budget = group.row.get_token_budget(self.config.rollout.max_new_tokens)
        unused_tokens = [
            0 if self.environment.is_truncated(group.row, rollout) else budget - len(rollout.ids)
            for rollout in group.completions
        ]
        penalty = 1 - np.array(unused_tokens) / self.config.objective.overlong_buffer
        return group._replace(scores=list(group.rewards - np.maximum(penalty, 0)))

    def _index_rows(self, steps: Iterable[int]) -> dict[int, Row]:
        """Return the rows of `steps` by their index in the run, which seeds their sampling."""
        size = self.config.train.batch_size
        return {i: row for step in steps for i, row in enumerate(self.step_rows[step], step * size)}
