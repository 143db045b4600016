"""The host-side state of one batch shard: its sequences and their KV cache pages."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxdistill.data.packing import count_shared_prefix
from jaxdistill.inference.model_runner import PrefillBatch
from jaxdistill.inference.request import Completion, Request, get_finish_reason
from jaxdistill.inference.scheduler_config import SchedulerConfig
from jaxdistill.kernels.kv_cache import DecodeBatch, SlotMapping
from jaxdistill.utils.arithmetic import ceil_div

_WRITES_PER_TOKEN = 4  # in prefill, where a shared token is written to the pages of each prompt


@dataclasses.dataclass(eq=False)
class _SequenceGroup:
    request: Request
    shared_pages: list[int]


@dataclasses.dataclass(eq=False)
class _Sequence:
    group: _SequenceGroup
    sample_index: int
    private_pages: list[int]
    ids: list[int] = dataclasses.field(default_factory=list)
    log_mu: list[float] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> int:
        return len(self.group.request.ids) + len(self.ids) - 1

    @property
    def remaining_tokens(self) -> int:
        return self.group.request.max_new_tokens - len(self.ids)


class Scheduler:
    """Reserves all of a sequence's pages on admission, so that no sequence is ever preempted."""

    def __init__(self, config: SchedulerConfig, stop_token_ids: Collection[int]):
        self._config, self._stop_token_ids = config, stop_token_ids
        self._free_pages = list(range(config.page_count))
        self._prefill_queue: list[_SequenceGroup] = []
        self.sequences: list[_Sequence] = []  # those beyond `max_num_seqs` are waiting

    @property
    def running(self) -> list[_Sequence]:
        sequences = self.sequences[: self._config.max_num_seqs]
        return sorted(sequences, key=lambda sequence: -sequence.position)

    def can_admit(self, request: Request) -> bool:
        shared, private = self._config.count_pages(len(request.ids), request.max_new_tokens)
        tokens = len(request.ids) + sum(len(group.request.ids) for group in self._prefill_queue)
        return (
            len(self.sequences) < self._config.max_num_seqs
            and shared + private * len(request.sample_indices) <= len(self._free_pages)
            and (not self._prefill_queue or tokens <= self._config.max_prefill_tokens)
        )

    def admit(self, request: Request) -> None:
        shared, private = self._config.count_pages(len(request.ids), request.max_new_tokens)
        group = _SequenceGroup(request, self._allocate_pages(shared))
        self._prefill_queue.append(group)
        for sample_index in request.sample_indices:
            self.sequences.append(_Sequence(group, sample_index, self._allocate_pages(private)))

    def pop_prefill_row(self) -> "PrefillRow":
        groups = sorted(self._prefill_queue, key=lambda group: group.request.ids.tobytes())
        self._prefill_queue.clear()
        return PrefillRow(self._config, groups)

    def build_decode_row(self, size: int) -> DecodeBatch:
        token, position, shared_length, prompt_index, sample_index = np.zeros((5, size), np.int32)
        table = np.full((size, self._config.max_pages_per_seq), self._config.page_count, np.int32)
        for index, sequence in enumerate(self.running):
            request = sequence.group.request
            pages = sequence.group.shared_pages + sequence.private_pages
            token[index], position[index] = (sequence.ids or request.ids)[-1], sequence.position
            shared_length[index], table[index, : len(pages)] = len(request.ids) - 1, pages
            prompt_index[index], sample_index[index] = request.prompt_index, sequence.sample_index
        return DecodeBatch(token, position, shared_length, table, prompt_index, sample_index)

    def append_tokens(self, token_ids: np.ndarray, log_mus: np.ndarray) -> list[Completion]:
        """Append a row of `token_ids` to each running sequence, and return those that finished."""
        completions, rows = [], (token_ids.tolist(), log_mus.tolist())
        for sequence, ids, log_mu in zip(self.running, *rows, strict=False):
            stop_ends = (ids.index(token) + 1 for token in self._stop_token_ids if token in ids)
            count = min([sequence.remaining_tokens, *stop_ends])
            sequence.ids += ids[:count]
            sequence.log_mu += log_mu[:count]
            if not sequence.remaining_tokens or sequence.ids[-1] in self._stop_token_ids:
                completions.append(self._finish_sequence(sequence))
        return completions

    def _finish_sequence(self, sequence: _Sequence) -> Completion:
        group = sequence.group
        self.sequences.remove(sequence)
        self._free_pages += sequence.private_pages
        if not any(other.group is group for other in self.sequences):
            self._free_pages += group.shared_pages
        indices = group.request.prompt_index, sequence.sample_index
        ids, log_mu = np.array(sequence.ids, np.int32), np.array(sequence.log_mu, np.float32)
        finish_reason = get_finish_reason(ids, self._stop_token_ids)
        return Completion(*indices, ids, log_mu, np.ones(len(ids), bool), finish_reason)

    def _allocate_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]


class PrefillRow:
    """Packs prompts as a prefix tree, in which each shares its prefix with the previous one."""

    def __init__(self, config: SchedulerConfig, groups: list[_SequenceGroup]):
        self._invalid_slot, size = config.page_count * config.page_size, config.page_size
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._sources: list[int] = []
        self._slots: list[int] = []
        previous_ids, sources = np.zeros(0, np.int32), list[int]()
        for group in groups:
            ids, pages, start = group.request.ids[:-1], group.shared_pages, len(self._tokens)
            shared = count_shared_prefix([previous_ids, ids]) if config.shares_prefixes else 0
            self._tokens += ids[shared:].tolist()
            self._positions += range(shared, len(ids))
            previous_ids, sources[shared:] = ids, range(start, len(self._tokens))
            self._sources += sources
            self._slots += (pages[index // size] * size + index % size for index in range(len(ids)))

    def __len__(self) -> int:
        return max(len(self._tokens), ceil_div(len(self._slots), _WRITES_PER_TOKEN))

    def pad_to_length(self, length: int) -> PrefillBatch:
        def pad(values: list[int], length: int, fill_value: int = 0) -> np.ndarray:
            return np.array(values + [fill_value] * (length - len(values)), np.int32)

        write_count = _WRITES_PER_TOKEN * length
        slots = pad(self._sources, write_count), pad(self._slots, write_count, self._invalid_slot)
        tokens, positions = pad(self._tokens, length), pad(self._positions, length)
        return PrefillBatch(tokens, positions, SlotMapping(*slots))
