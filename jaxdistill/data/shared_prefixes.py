"""Stores a conversation's sequences without repeating the prefixes that they share.

Under a template that rewrites earlier turns, each response is a sequence with the whole history.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxdistill.data.packing import TokenSequence, count_shared_prefix


class SequenceSuffix(NamedTuple):
    shared_length: int  # leading tokens of the previous sequence; none is a loss token here
    ids: np.ndarray
    is_response: np.ndarray


def join_turns(turns: Iterable[tuple[np.ndarray, list[int]]]) -> list[SequenceSuffix]:
    """Turns share a sequence while each prompt starts with the previous turn's tokens."""
    suffixes: list[tuple[int, list[int], list[bool]]] = []
    previous = np.zeros(0, np.int32)
    for prompt, response in turns:
        start = count_shared_prefix([previous, prompt]) if suffixes else 0
        if not suffixes or start < len(previous):
            suffixes.append((start, [], []))
        _, ids, is_response = suffixes[-1]
        previous = np.concatenate([prompt, np.array(response, np.int32)])
        ids += previous[start:].tolist()
        is_response += [False] * (len(prompt) - start) + [True] * len(response)
    return [
        SequenceSuffix(shared_length, np.array(ids, np.int32), np.array(is_response, bool))
        for shared_length, ids, is_response in suffixes
    ]


def expand_sequences(
    suffixes: Iterable[SequenceSuffix], max_length: int | None = None
) -> Iterator[TokenSequence]:
    """Yield the first `max_length` tokens of each whole sequence."""
    previous_ids = np.zeros(0, np.int32)
    for shared_length, ids, is_response in suffixes:
        if shared_length:
            prefix = previous_ids[:shared_length]
            ids = np.concatenate([prefix, ids])
            is_response = np.concatenate([np.zeros(len(prefix), bool), is_response])
        previous_ids = ids[:max_length]
        yield TokenSequence(previous_ids, is_response[:max_length])
