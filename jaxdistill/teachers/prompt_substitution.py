"""Repacks a microbatch for a teacher that scores each response after its own context.

Each sequence stays in the same packed sequence, so that states never move between devices.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxdistill.data.packing import Microbatch, TokenSequence, count_shared_prefix


class SubstitutedBatch(NamedTuple):
    """U is the teacher's packed length."""

    tokens_BU: Any
    positions_BU: Any
    slot_BT: Any  # the teacher's slot for each of the student's loss tokens


class Segment(NamedTuple):
    """The teacher reads `context`, and then the student's tokens from `start` to `end`."""

    context: np.ndarray
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class PromptSubstitution:
    list_segments: Callable[[TokenSequence], Iterable[Segment]]  # they cover all loss tokens
    get_packed_length: Callable[[int], int]  # for a token count
    shares_prefixes: bool  # whether the attention kernel supports a prefix tree

    def __call__(self, batch: Microbatch) -> SubstitutedBatch:
        slot_BT = np.zeros_like(batch.positions_BT)
        trees = [_PrefixTree(self.shares_prefixes) for _ in slot_BT]
        for index, tree in enumerate(trees):
            for sequence, slots_N in batch.iterate_loss_slots(index):
                slot_by_position = np.zeros(len(sequence.ids), np.int32)
                for context, start, end in self.list_segments(sequence):
                    ids = np.concatenate([context, sequence.ids[start:end]])
                    teacher_slots = tree.add_sequence(ids[:-1])
                    slot_by_position[start - 1 : end - 1] = teacher_slots[len(context) - 1 :]
                slot_BT[index, slots_N] = slot_by_position[batch.positions_BT[index, slots_N]]
        packed_length = self.get_packed_length(max(len(tree.tokens) for tree in trees))
        tokens_BU, positions_BU = np.zeros((2, len(trees), packed_length), np.int32)
        for index, tree in enumerate(trees):
            tokens_BU[index, : len(tree.tokens)] = tree.tokens
            positions_BU[index, : len(tree.tokens)] = tree.positions
        return SubstitutedBatch(tokens_BU, positions_BU, slot_BT)


class _PrefixTree:
    """Without `shares_prefixes`, a sequence reuses the previous one only by extending it."""

    def __init__(self, shares_prefixes: bool):
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._shares_prefixes = shares_prefixes
        self._previous_ids = self._previous_slots = np.zeros(0, np.int32)

    def add_sequence(self, ids: np.ndarray) -> np.ndarray:
        """Return the slot of each token in `ids`."""
        shared_length = count_shared_prefix([self._previous_ids, ids])
        if not self._shares_prefixes and shared_length < len(self._previous_ids):
            shared_length = 0
        new_slots = len(self.tokens) + np.arange(len(ids) - shared_length)
        self.tokens += ids[shared_length:].tolist()
        self.positions += range(shared_length, len(ids))
        self._previous_ids = ids
        self._previous_slots = np.concatenate([self._previous_slots[:shared_length], new_slots])
        return self._previous_slots
