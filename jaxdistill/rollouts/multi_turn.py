"""Multi-turn rollouts, in which tool results follow the model's tool calls."""

from collections.abc import Callable, Iterable

import numpy as np

from jaxdistill.inference import Completion, Request


def run_multi_turn_rollouts(
    requests: list[Request],
    sample: Callable[[Iterable[Request]], list[Completion]],
    run_tools: Callable[[list[Completion]], list[list[int]]],
    max_turns: int,
) -> list[Completion]:
    """`run_tools` returns the tokens that follow each rollout, or [] if it calls no tool.

    A rollout is never tokenized again, so training uses exactly the token ids that were sampled.
    """
    initial_requests = {request.prompt_index: request for request in requests}
    turns = {turn[:2]: turn for turn in sample(requests)}  # by prompt index and sample index
    rollouts = dict(turns)
    for _ in range(max_turns - 1):
        next_requests = []
        for key, result_ids in zip(turns, run_tools([rollouts[key] for key in turns]), strict=True):
            request = initial_requests[key[0]]
            token_budget = request.max_new_tokens - len(rollouts[key].ids) - len(result_ids)
            if result_ids and token_budget > 0:
                rollouts[key] = _append_turn(rollouts[key], _build_tool_turn(result_ids))
                ids = np.concatenate([request.ids, rollouts[key].ids])
                next_requests.append(Request(request.prompt_index, ids, token_budget, [key[1]]))
        if not next_requests:
            break
        turns = {turn[:2]: turn for turn in sample(next_requests)}
        rollouts |= {key: _append_turn(rollouts[key], turn) for key, turn in turns.items()}
    return list(rollouts.values())


def get_last_turn(rollout: Completion) -> np.ndarray:
    return rollout.ids[np.flatnonzero(~rollout.is_sampled).max(initial=-1) + 1 :]


def count_tool_turns(rollout: Completion) -> int:
    return int(np.count_nonzero(np.diff(rollout.is_sampled))) // 2


def _build_tool_turn(ids: list[int]) -> Completion:
    log_mu, is_sampled = np.zeros(len(ids), np.float32), np.zeros(len(ids), bool)
    return Completion(0, 0, np.array(ids, np.int32), log_mu, is_sampled, "length")


def _append_turn(rollout: Completion, turn: Completion) -> Completion:
    ids, log_mu, is_sampled = map(np.concatenate, zip(rollout[2:5], turn[2:5], strict=True))
    return Completion(*rollout[:2], ids, log_mu, is_sampled, turn.finish_reason)
