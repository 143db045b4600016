"""One benchmark: reads its problems, generates and grades responses, and computes scores."""

import concurrent.futures
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.schema import RewardConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.messages import Message
from jaxdistill.data.versions import get_data_version
from jaxdistill.distributed import hosts
from jaxdistill.evaluation import judging
from jaxdistill.evaluation.duplicates import ProblemIndex
from jaxdistill.evaluation.judges import Judge
from jaxdistill.evaluation.judging import parse_preference, parse_rating
from jaxdistill.evaluation.problems import read_problems
from jaxdistill.evaluation.responses import ResponseGenerator
from jaxdistill.inference import InferenceEngine
from jaxdistill.inference.model import InferenceModel
from jaxdistill.rewards import Reward, RewardedRow
from jaxdistill.rewards.reasoning import find_open_tag, strip_reasoning
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.response_cache import Line, ResponseCache, ResponseKey, compute_digest
from jaxdistill.storage.results import BenchmarkScores
from jaxdistill.utils import statistics
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.files import write_lines

Responses = dict[ResponseKey, Line]
Metrics = dict[str, statistics.Estimate]


def build_reward_config(benchmark: Benchmark) -> RewardConfig:
    if benchmark.kind == "code":  # a reference solution of MBPP takes 5 s on an idle core
        return RewardConfig(name="code", timeout_seconds=30)
    return RewardConfig(name=str(benchmark.kind))


class BenchmarkTask:
    def __init__(
        self,
        benchmark: Benchmark,
        chat: ChatFormat,
        context_length: float,
        resolved_inputs: ResolvedInputs,
        merges_duplicates: bool = True,
    ):
        """Read and validate all rows, so that invalid input fails before generation starts."""
        self.benchmark, self.sample_count = benchmark, benchmark.samples or 1
        self._reward = None
        if benchmark.has_verifier:
            with prefix_errors("kind"):
                self._reward = Reward(build_reward_config(benchmark), get_data_version() == 1)
        self.index = ProblemIndex(self._is_graded_column, merges_duplicates)
        self.problems, unused = read_problems(benchmark, resolved_inputs, self.index.add_row)
        self.prompts, self._open_tags = [], []  # by row, like `problems`
        for problem in self.problems:
            with prefix_errors(problem.location):
                [ids] = chat.encoder.encode([prompt := chat.render_prompt(problem.prompt)])
                self.prompts.append(ids)
                self._open_tags.append(find_open_tag(prompt, chat.probe_prompt))
                if len(ids) >= context_length:
                    expected = f"fewer than the model's context length of {context_length:,}"
                    raise UserError(f"the prompt has {len(ids):,} tokens, expected {expected}")
        if self._reward:
            self._reward.check_rows(RewardedRow(p.location, p.answer, p.row) for p in self.problems)
        turns = [turn for problem in self.problems for turn in problem.prompt]
        self.unused_columns = [*unused, *chat.template.list_unused_fields(turns)]

    def _is_graded_column(self, name: str) -> bool:
        if self._reward:
            return self._reward.may_read(name)
        return self.benchmark.kind == "rating" and name == "reference"

    def create_engine(self, model: InferenceModel) -> InferenceEngine:
        """Return an engine that is sized for the first turn."""
        benchmark, prompt_length = self.benchmark, max(map(len, self.prompts))
        temperature, top_p = benchmark.temperature or 0, benchmark.top_p or 1
        params = model.create_sampling_params(temperature, top_p=top_p)
        count = self.index.problem_count * self.sample_count
        with prefix_errors(key="cache_gib"):
            return model.create_engine(params, count, prompt_length, benchmark.max_new_tokens or 0)

    @functools.cached_property
    def fingerprint(self) -> str:
        fields = [[problem.answer, problem.row, problem.follow_up] for problem in self.problems]
        return compute_digest([self.prompts, fields])

    def create_response_cache(
        self, directory: Path, model_fingerprint: Mapping[str, Any]
    ) -> ResponseCache:
        sampling = self.benchmark.model_dump(include={"temperature", "top_p", "max_new_tokens"})
        # Stored fingerprints cover only `limit` rows. Each line's own digest covers later rows.
        rows = slice(self.benchmark.limit)
        follow_ups = [problem.follow_up for problem in self.problems[rows]]
        digest = compute_digest([self.prompts[rows], follow_ups])
        fingerprint = {**model_fingerprint, **sampling, "prompts": digest}
        return ResponseCache(directory / "replies.jsonl", fingerprint)

    def has_all_responses(self, cache: ResponseCache) -> bool:
        return cache.read_keys().issuperset(self.index.list_keys(self.sample_count))

    def generate_responses(self, generator: ResponseGenerator, cache: ResponseCache) -> Responses:
        params = self.create_engine(generator.model).sampling_params
        limit = self.benchmark.max_new_tokens or 0
        generate = functools.partial(generator.generate, params=params, max_new_tokens=limit)
        stored_keys = cache.read_keys() if self.index.merged_row_count else ()
        keys = self.index.list_keys(self.sample_count, stored_keys)
        first_turns = {key: self.problems[key.problem].prompt for key in keys}
        responses = cache.get_or_generate(first_turns, generate)
        second_turns = {
            key._replace(part=1): [
                *problem.prompt,
                Message("assistant", self.extract_response(key, responses[key])),
                Message("user", problem.follow_up),
            ]
            for key in keys
            if (problem := self.problems[key.problem]).follow_up
        }
        return responses | (cache.get_or_generate(second_turns, generate) if second_turns else {})

    def extract_response(self, key: ResponseKey, line: Line) -> str:
        """Return the text of a stored response without its reasoning."""
        return strip_reasoning(line["text"], self._open_tags[key.problem])

    def summarize_responses(self, responses: Responses) -> BenchmarkScores:
        """Return the counts, the truncation rate and the mean length. These need no grading."""
        metrics = {
            "cut": 100 * np.mean([line["is_cut"] for line in responses.values()]),
            "reply_tokens": np.mean([len(line["ids"]) for line in responses.values()]),
        }
        groups = self.index.group_values((key, key) for key in responses if key.part == 0)
        return BenchmarkScores(
            problems=self.index.problem_count,
            merged_rows=self.index.merged_row_count,
            samples=min(map(len, groups)),
            metrics={name: statistics.Estimate(value=value) for name, value in metrics.items()},
        )

    def grade_responses(
        self, responses: Responses, directory: Path, judge: Judge | None = None
    ) -> Metrics:
        if self._reward:
            return self._run_verifier(responses, directory, self._reward)
        if judge and self.benchmark.has_judge:
            return self._run_judge(responses, directory, judge)
        return {}

    def _run_verifier(self, responses: Responses, directory: Path, reward: Reward) -> Metrics:
        """Return avg@k as `score`, and pass@k. Not cached: verifiers are fast and may be edited."""

        def grade_response(key: ResponseKey) -> Line:
            problem, open_tag = self.problems[key.problem], self._open_tags[key.problem]
            with prefix_errors(problem.location):
                grade = reward.grade(responses[key]["text"], problem.answer, problem.row, open_tag)
            return key._asdict() | grade._asdict()

        def compute_scores() -> list[float | None]:
            # Only the sandbox enforces its own timeout. Other verifiers need the main thread.
            if reward.name == "code":
                with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                    lines = list(pool.map(grade_response, responses))
            else:
                lines = list(map(grade_response, responses))
            write_lines(directory / "checks.jsonl", lines)
            return [line["score"] for line in lines]

        scores = hosts.run_on_primary_host(compute_scores)
        scores_by_key = zip(responses, (score or 0 for score in scores), strict=True)
        pass_rates = statistics.estimate_pass_rates(self.index.group_values(scores_by_key))
        return pass_rates | {"timeouts": statistics.Estimate(value=scores.count(None))}

    def _run_judge(self, responses: Responses, directory: Path, judge: Judge) -> Metrics:
        is_pairwise = self.benchmark.kind == "pairwise"
        build = judging.build_pairwise_request if is_pairwise else judging.build_rating_request
        keys = [*responses, *(key._replace(part=1) for key in responses if is_pairwise)]
        texts = {key: self.extract_response(key, line) for key, line in responses.items()}
        inputs = {key: build(judge.prompts, self.problems[key.problem], texts, key) for key in keys}
        verdicts = judge.create_response_cache(directory).get_or_generate(inputs, judge.generate)
        scores = {}
        for key, line in verdicts.items():
            text = "" if line["is_cut"] else line["text"]
            score = parse_preference(text, key.part) if is_pairwise else parse_rating(text)
            if score is not None:
                scores[key] = score
        metrics = (_estimate_win_rate if is_pairwise else _estimate_ratings)(scores, self.index)
        return metrics | {"unparsed": statistics.Estimate(value=len(verdicts) - len(scores))}


def _estimate_ratings(scores: Mapping[ResponseKey, float], index: ProblemIndex) -> Metrics:
    means = {
        name: index.compute_means((key, scores[key]) for key in scores if key.part in turns)
        for name, turns in {"score": (0, 1), "turn1": (0,), "turn2": (1,)}.items()
    }
    return {name: statistics.estimate_mean(values) for name, values in means.items() if values}


def _estimate_win_rate(scores: Mapping[ResponseKey, float], index: ProblemIndex) -> Metrics:
    """Count only pairs with a verdict in both orders, which cancels the judge's position bias."""
    keys = (key for key in scores if key._replace(part=1 - key.part) in scores)
    win_rates = index.compute_means((key, scores[key]) for key in keys)
    return {"score": statistics.estimate_percentage(win_rates)} if win_rates else {}
