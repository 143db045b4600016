"""Packs groups of rollouts, with their sampling log-probabilities and advantages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdistill.data.packing import Batch, Microbatch, Packer, TokenSequence
from jaxdistill.data.splits import Row
from jaxdistill.inference import Completion
from jaxdistill.rewards import compute_group_advantages


class RolloutGroup(NamedTuple):
    """One prompt's rollouts."""

    row: Row
    completions: list[Completion]
    scores: list[float | None]  # empty without a reward; None after a verifier timeout

    @property
    def rewards(self) -> np.ndarray:
        return np.array([score or 0.0 for score in self.scores])

    @property
    def advantages(self) -> np.ndarray:
        if not self.scores:
            return np.zeros(len(self.completions))
        return compute_group_advantages(self.rewards)


def pack_rollouts(
    packer: Packer, groups: Sequence[RolloutGroup], per_sequence: bool = False
) -> Batch:
    examples = [[_build_sequence(row, rollout) for rollout in group] for row, group, _ in groups]
    batch = packer.pack(examples, [group.row.domain for group in groups])

    rollouts = [rollout for group in groups for rollout in group.completions]
    lengths = np.array([len(rollout.ids) for rollout in rollouts])
    prompt_lengths = np.array([len(row.prompt) for row, group, _ in groups for _ in group])
    log_mu = np.concatenate([rollout.log_mu for rollout in rollouts])
    log_mu_offsets = lengths.cumsum() - lengths - (prompt_lengths - 1)  # the index at position 0
    advantages = np.concatenate([group.advantages for group in groups], dtype=np.float32)
    loss_token_counts = np.array([rollout.is_sampled.sum() for rollout in rollouts])
    weights = (1 / (len(rollouts) * loss_token_counts)).astype(np.float32)

    def add_rollout_fields(microbatch: Microbatch) -> Microbatch:
        sequence_BT, has_loss_BT = microbatch.sequence_BT, microbatch.weight_BT > 0
        index_BT = log_mu_offsets[sequence_BT] + microbatch.positions_BT
        return microbatch._replace(
            weight_BT=has_loss_BT * weights[sequence_BT] if per_sequence else microbatch.weight_BT,
            log_mu_BT=log_mu[has_loss_BT * index_BT],
            outcome_BT=advantages[sequence_BT],
        )

    return batch._replace(microbatches=list(map(add_rollout_fields, batch.microbatches)))


def _build_sequence(row: Row, rollout: Completion) -> TokenSequence:
    ids = np.concatenate([row.prompt, rollout.ids])
    return TokenSequence(ids, np.pad(rollout.is_sampled, (len(row.prompt), 0)))
