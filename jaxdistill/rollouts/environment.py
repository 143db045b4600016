"""Samples the student's rollouts, runs their tool calls and computes their rewards."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxdistill.config.schema import RolloutConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.messages import ToolCall
from jaxdistill.data.splits import Row
from jaxdistill.distributed import hosts
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.inference import Completion, DecodeWeights, InferenceEngine, Request
from jaxdistill.inference.request import build_request
from jaxdistill.models.decoder import Decoder
from jaxdistill.rewards import Reward
from jaxdistill.rewards.reasoning import find_open_tag
from jaxdistill.rollouts.batching import RolloutGroup
from jaxdistill.rollouts.multi_turn import count_tool_turns, get_last_turn, run_multi_turn_rollouts
from jaxdistill.storage.metrics import format_metric_name
from jaxdistill.tools.calls import CallFormat
from jaxdistill.tools.toolbox import Toolbox
from jaxdistill.utils.errors import prefix_errors


class Tools(NamedTuple):
    toolbox: Toolbox
    call_format: CallFormat


@dataclasses.dataclass(frozen=True)
class RolloutEnvironment:
    config: RolloutConfig
    chat: ChatFormat
    stop_token_ids: tuple[int, ...]
    rewards: Mapping[str | None, Reward]  # by domain
    tools: Tools | None

    def sample_rollouts(
        self,
        engine: InferenceEngine,
        student: Decoder,
        rows: Mapping[int, Row],
        sample_count: int,
        key: jax.Array,
        stop: StopRequest,
    ) -> list[Completion]:
        """Return `sample_count` rollouts for each row, ordered by the keys of `rows`."""
        limit = self.config.max_new_tokens
        requests = [
            build_request(index, row.prompt, range(sample_count), limit, row.max_length)
            for index, row in rows.items()
        ]
        weights = DecodeWeights.from_model(student, engine.dtype)

        def sample(requests: Iterable[Request]) -> list[Completion]:
            finished = stop.make_interruptible(engine.generate(weights, requests, key))
            return sorted(itertools.chain.from_iterable(finished), key=lambda turn: turn[:2])

        def run_tools(rollout: Completion) -> list[int]:
            stop.check_local_signal()
            calls = self._list_pending_calls(rows[rollout.prompt_index], rollout)
            if not (self.tools and calls):
                return []
            return self.tools.call_format.encode_results(self.tools.toolbox.run_calls(calls))

        run_all_tools = functools.partial(hosts.map_across_hosts, run_tools)
        max_turns = self.config.max_turns if self.tools else 1
        return run_multi_turn_rollouts(requests, sample, run_all_tools, max_turns)

    def score_rollouts(
        self, rows: Mapping[int, Row], rollouts: list[Completion], stop: StopRequest
    ) -> list[RolloutGroup]:
        """Return a group for each row. Rollouts of other rows are ignored."""

        def compute_score(rollout: Completion) -> float | None:
            """Grade the last turn, so that no tool call or tool output counts as an answer."""
            stop.check_local_signal()
            row = rows[rollout.prompt_index]
            if (reward := self.rewards.get(row.domain)) is None:
                return None
            has_pending_calls = self._list_pending_calls(row, rollout)
            text = "" if has_pending_calls else self.decode(get_last_turn(rollout))
            with prefix_errors(row.location):
                open_tag = self._find_open_tag(row, rollout)
                return reward.grade(text, row.answer, row.columns, open_tag).score

        rollouts = [rollout for rollout in rollouts if rollout.prompt_index in rows]
        scores = hosts.map_across_hosts(compute_score, rollouts)
        groups = {index: RolloutGroup(row, [], []) for index, row in rows.items()}
        for rollout, score in zip(rollouts, scores, strict=True):
            group = groups[rollout.prompt_index]
            group.completions.append(rollout)
            if group.row.domain in self.rewards:
                group.scores.append(score)
        return list(groups.values())

    def compute_metrics(self, groups: Sequence[RolloutGroup]) -> dict[str, float]:
        """Return means over the rollouts and the count of timeouts, overall and by domain."""
        samples: dict[str, list[float]] = collections.defaultdict(list)
        for group in groups:
            row, rollouts, scores = group
            metrics: dict[str, list[float]] = {
                "reply_length": [rollout.is_sampled.sum() for rollout in rollouts],
                "tool_turns": [count_tool_turns(rollout) for rollout in rollouts if self.tools],
                "cut_fraction": [self.is_truncated(row, rollout) for rollout in rollouts],
                "reward": list(group.rewards),
                "reward_timeouts": [score is None for score in scores],
            }
            for domain, name in itertools.product(dict.fromkeys([None, row.domain]), metrics):
                samples[format_metric_name(name, domain)] += metrics[name]
        return {
            name: float(sum(values) if name.startswith("reward_timeouts") else np.mean(values))
            for name, values in samples.items()
            if values
        }

    def decode(self, ids: np.ndarray) -> str:
        return self.chat.decode(ids, self.stop_token_ids)

    def is_truncated(self, row: Row, rollout: Completion) -> bool:
        """Return whether `rollout` hit its token limit or ends on an unanswered tool call."""
        return rollout.finish_reason == "length" or bool(self._list_pending_calls(row, rollout))

    def _list_pending_calls(self, row: Row, rollout: Completion) -> list[ToolCall]:
        if not self.tools or rollout.finish_reason == "length":
            return []
        text, open_tag = self.decode(get_last_turn(rollout)), self._find_open_tag(row, rollout)
        return self.tools.call_format.parse_calls(text, open_tag)

    def _find_open_tag(self, row: Row, rollout: Completion) -> str:
        """Return the reasoning tag that is open where the last turn of `rollout` starts."""
        earlier_turns = rollout.ids[: len(rollout.ids) - len(get_last_turn(rollout))]
        context = self.chat.decode(np.concatenate([row.prompt, earlier_turns]))
        return find_open_tag(context, self.chat.probe_prompt)
