"""Sequence packing: builds one step's microbatches with few shapes and little padding."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdistill.utils.arithmetic import ceil_div

_MAX_SHAPES = 8  # each packed length costs a compilation
_MAX_PADDING_FRACTION = 0.02


class TokenSequence(NamedTuple):
    ids: np.ndarray
    is_response: np.ndarray  # the loss mask


# One sequence, or several with a shared prefix: a prompt's rollouts, or the turns of a
# conversation whose template rewrites earlier ones.
Example = list[TokenSequence]
type _SequenceMap = dict[int, TokenSequence]  # by index in the step
type _Bin = list[_Branch]  # the contents of one packed sequence


class Microbatch(NamedTuple):
    """Packed sequences, as NumPy arrays on the host and as JAX arrays in a step.

    Each is a prefix tree: the prefix that all sequences share, then for each example the prefix
    that its sequences share, followed by their suffixes.
    """

    tokens_BT: Any
    positions_BT: Any  # in the token's own sequence; 0 on padding
    next_token_BT: Any
    weight_BT: Any  # each loss token's share of the step's loss, and 0 elsewhere
    sequence_BT: Any  # the sequence's index in the step, which keys its random numbers
    log_mu_BT: Any = None  # on rollouts: the next token's log-probability when it was sampled
    outcome_BT: Any = None  # on rollouts: the completion's advantage within its group
    later_gap_BT: Any = None  # for an objective that reads the log-ratios of later tokens
    pair_BT: Any = None  # for an objective on preference pairs
    domain: str | None = None  # on the host: selects the teacher
    sequences: dict[int, TokenSequence] | None = None  # on the host, by index in the step

    @property
    def arrays(self) -> "Microbatch":
        return self._replace(domain=None, sequences=None)

    def iterate_loss_slots(self, packed_index: int) -> Iterator[tuple[TokenSequence, np.ndarray]]:
        """Yield each sequence in a packed sequence with the slots that predict its loss tokens."""
        assert self.sequences is not None
        index_T = np.where(self.weight_BT[packed_index] > 0, self.sequence_BT[packed_index], -1)
        for index in np.unique(index_T[index_T >= 0]).tolist():
            yield self.sequences[index], np.flatnonzero(index_T == index)


class Batch(NamedTuple):
    """The examples of one optimizer step."""

    microbatches: list[Microbatch]
    example_count: int
    token_count: int
    loss_token_count: int
    sequences: list[TokenSequence]


class _Branch(NamedTuple):
    """Sequences of one example, and their slots after the root: the microbatch's shared prefix."""

    prefix_size: int
    suffix_sizes: dict[int, int]  # by sequence index

    @property
    def size(self) -> int:
        return self.prefix_size + sum(self.suffix_sizes.values())


@dataclasses.dataclass(frozen=True)
class Packer:
    microbatch_size: int  # in packed sequences
    packed_lengths: tuple[int, ...]  # ascending; only a step's last microbatch uses a short one
    shares_prefixes: bool = True
    pairs: bool = False  # an example is then two sequences, which stay together and count as one

    def pack(self, examples: Sequence[Example], domains: Sequence[str | None] = ()) -> Batch:
        """Sequences are indexed in the order of `examples`. A microbatch contains one domain."""
        sequences = [sequence for example in examples for sequence in example]
        loss_token_count = sum(int(sequence.is_response[1:].sum()) for sequence in sequences)
        weight = 1 / (len(examples) if self.pairs else loss_token_count)
        by_domain, indices = collections.defaultdict(list), itertools.count()
        for example, domain in zip(examples, domains or [None] * len(examples), strict=True):
            by_domain[domain].append({next(indices): sequence for sequence in example})
        microbatches = [
            microbatch._replace(domain=domain)
            for domain, indexed_examples in by_domain.items()
            for microbatch in self._pack_domain(indexed_examples, weight)
        ]
        token_count = sum(len(sequence.ids) for sequence in sequences)
        return Batch(microbatches, len(examples), token_count, loss_token_count, sequences)

    def _pack_domain(self, examples: list[_SequenceMap], weight: float) -> Iterator[Microbatch]:
        sequences = dict(item for example in examples for item in example.items())
        *short_lengths, max_length = self.packed_lengths
        # A sequence's last token predicts nothing, so it takes no slot.
        sizes = {index: len(sequence.ids) - 1 for index, sequence in sequences.items()}
        if (size := max(sizes.values())) > max_length:
            raise ValueError(f"a sequence needs {size} slots, but {max_length=}")
        count_shared = _count_shared_context if self.shares_prefixes else lambda _: 0
        root_size, pending = count_shared(sequences.values()), []
        for example in examples:
            shared = count_shared(example.values()) if len(example) > 1 else root_size
            pending.append(_Branch(shared - root_size, {i: sizes[i] - shared for i in example}))
        pending.sort(key=lambda branch: -branch.size)
        if self.pairs and (size := root_size + pending[0].size) > max_length:
            raise ValueError(f"a pair needs {size} slots, but {max_length=}")
        while pending:
            total, count = sum(branch.size for branch in pending), self.microbatch_size
            candidates = (n for n in short_lengths if (n - root_size) * count >= total)
            for length in [*candidates, max_length]:
                remaining, capacity = dict(enumerate(pending)), length - root_size
                bins = [_fill_bin(remaining, capacity, not self.pairs) for _ in range(count)]
                if not remaining:
                    break
            yield _build_microbatch(sequences, root_size, bins, length, weight)
            pending = list(remaining.values())


def select_packed_lengths(step_tokens: float, size: int, length: int, unit: int) -> tuple[int, ...]:
    """Return enough multiples of `unit` to limit the padding in a step's last microbatch."""
    padding_with_one_shape = size * length / 2 / step_tokens
    count = min(math.ceil(padding_with_one_shape / _MAX_PADDING_FRACTION), _MAX_SHAPES) or 1
    return tuple(sorted({ceil_div(length * (i + 1), count * unit) * unit for i in range(count)}))


def count_shared_prefix(sequences: Sequence[np.ndarray]) -> int:
    min_length = min(map(len, sequences))
    prefixes = np.stack([ids[:min_length] for ids in sequences])
    return int((prefixes == prefixes[0]).all(axis=0).cumprod().sum())


def _count_shared_context(sequences: Iterable[TokenSequence]) -> int:
    """Return the length of the shared prefix, up to the first token that predicts a loss token."""
    return count_shared_prefix([ids[: is_response[1:].argmax()] for ids, is_response in sequences])


def _fill_bin(pending: dict[int, _Branch], capacity: int, may_split: bool) -> _Bin:
    """Pop the branches of one packed sequence: whole examples first, then parts of others."""
    keys = _solve_subset_sum({key: branch.size for key, branch in pending.items()}, capacity)
    branches = [pending.pop(key) for key in keys]
    capacity -= sum(branch.size for branch in branches)
    for key, (prefix_size, sizes) in pending.items() if may_split else ():
        can_split = len(sizes) > 1 and prefix_size < capacity
        if can_split and (subset := _solve_subset_sum(sizes, capacity - prefix_size)):
            branches.append(_Branch(prefix_size, {i: sizes[i] for i in subset}))
            pending[key] = _Branch(prefix_size, {i: sizes[i] for i in sizes if i not in subset})
            capacity -= branches[-1].size
    return branches


def _solve_subset_sum(sizes: dict[int, int], capacity: int) -> list[int]:
    """Return the keys with the largest total size within `capacity`, preferring earlier keys."""
    reachable = [1]  # bit s of entry i: some of the first i sizes add up to s
    for size in sizes.values():
        sums = reachable[-1]
        reachable.append((sums | sums << size) & ((2 << capacity) - 1))
        if reachable[-1] >> capacity:
            break
    chosen, remaining = [], reachable[-1].bit_length() - 1
    for key, previous_sums in reversed(list(zip(sizes, reachable[:-1], strict=False))):
        if not previous_sums >> remaining & 1:
            chosen.append(key)
            remaining -= sizes[key]
    return chosen


def _build_microbatch(
    sequences: _SequenceMap, root_size: int, bins: list[_Bin], length: int, weight: float
) -> Microbatch:
    tokens, positions, next_tokens, indices = np.zeros((4, len(bins), length), np.int32)
    weights = np.zeros((len(bins), length), np.float32)
    for bin_index, branches in enumerate(bins):
        start = 0
        for prefix_size, suffix_sizes in branches:
            for rank, index in enumerate(suffix_sizes):
                # A bin's first sequence writes the root, and a branch's first writes its prefix.
                offset = root_size + prefix_size if rank else root_size if start else 0
                ids, is_response = (array[offset:] for array in sequences[index])
                size = len(ids) - 1
                slots = bin_index, slice(start, start + size)
                tokens[slots], next_tokens[slots] = ids[:-1], ids[1:]
                positions[slots], indices[slots] = offset + np.arange(size), index
                weights[slots] = is_response[1:] * weight
                start += size
    return Microbatch(tokens, positions, next_tokens, weights, indices, sequences=sequences)
