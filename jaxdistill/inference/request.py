"""The input and output of the inference engine."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

type FinishReason = Literal["stop", "length"]


class Request(NamedTuple):
    """`prompt_index` and each of `sample_indices` determine a completion's random keys."""

    prompt_index: int
    ids: np.ndarray
    max_new_tokens: int
    sample_indices: Sequence[int] = (0,)


class Completion(NamedTuple):
    prompt_index: int
    sample_index: int
    ids: np.ndarray  # including any stop token
    log_mu: np.ndarray  # each token's sampling log-probability; all stop tokens count as one
    is_sampled: np.ndarray  # false for tool output between turns
    finish_reason: FinishReason


def build_request(
    index: int, ids: np.ndarray, samples: Sequence[int], max_new_tokens: int, max_length: float
) -> Request:
    """Lower `max_new_tokens` so that the prompt and the completion fit in `max_length`."""
    return Request(index, ids, int(min(max_new_tokens, max_length - len(ids))), samples)


def get_finish_reason(ids: np.ndarray, stop_token_ids: Collection[int]) -> FinishReason:
    return "stop" if ids[-1] in stop_token_ids else "length"
