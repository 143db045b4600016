"""Runs a reward function with a timeout. A failure raises an error and is never a score."""

import math
import reprlib
import traceback
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxdistill import sandbox
from jaxdistill.config.plugins import bind_options, find_function
from jaxdistill.config.schema import RewardConfig
from jaxdistill.rewards.code.programs import extract_program
from jaxdistill.rewards.code.suites import TEST_COLUMNS, read_suite
from jaxdistill.rewards.code.verifier import CodeVerifier
from jaxdistill.rewards.reasoning import strip_reasoning
from jaxdistill.rewards.verifiers import VERIFIERS
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.timeout import ExecutionTimeout, check_main_thread, enforce_timeout


class Grade(NamedTuple):
    score: float | None  # None if the verifier timed out
    extracted_answer: str | None = None  # None if there is none, or the reward is a custom one


class RewardedRow(NamedTuple):
    location: str
    answer: str
    columns: Mapping[str, Any]


class Reward:
    def __init__(self, config: RewardConfig, accepts_invalid_rows: bool = False):
        """`accepts_invalid_rows` is for a stored run that started before `check_rows` existed."""
        self._accepts_invalid_rows = accepts_invalid_rows
        self.name, self._timeout = config.name, config.timeout_seconds
        self._verifier = VERIFIERS.get(config.name)
        self._code_verifier: CodeVerifier | None = None
        self.reads_answer = self._verifier is not None
        self.reads_whole_row = config.name not in (*VERIFIERS, "code")
        self.columns = (*TEST_COLUMNS, "prompt") if config.name == "code" else ()  # that it reads
        if config.name == "code":  # the sandbox enforces the timeout, so it needs no alarm
            self._code_verifier, self._timeout = CodeVerifier(_build_limits(config)), None
        elif self.reads_whole_row:
            function = find_function(config.name, dict.fromkeys((*VERIFIERS, "code"), self))
            self._function = bind_options(function, "reply", "row", **config.options)
        elif config.options:
            raise UserError(f"options.{min(config.options)}: {config.name} takes no options")
        check_main_thread(self._timeout, "timeout_seconds")
        if self._verifier:
            self._verifier.compare("x + 1", "1 + x")  # keeps lazy imports out of the timeout

    def may_read(self, column: str) -> bool:
        """Return whether the reward receives `column`. A custom reward receives every column."""
        return self.reads_whole_row or column in self.columns

    def check_rows(self, rows: Iterable[RewardedRow]) -> None:
        """Reject the first row on which a built-in reward would give every response one score."""
        if self._accepts_invalid_rows:
            return
        if self._code_verifier:
            self._code_verifier.check_rows((row.location, row.columns) for row in rows)
        elif self._verifier:
            for row in rows:
                with prefix_errors(row.location):
                    self._verifier.read_reference(row.answer)

    def _read_reference(self, answer: str, row: Mapping[str, Any]) -> Any:
        """Return the row's test suite or reference answer, or None for an accepted invalid row."""
        try:
            return self._verifier.read_reference(answer) if self._verifier else read_suite(row)
        except UserError:
            if self._accepts_invalid_rows:
                return None
            raise

    def __call__(self, completion: str, answer: str, row: Mapping[str, Any]) -> float | None:
        return self.grade(completion, answer, row).score

    def grade(
        self, completion: str, answer: str, row: Mapping[str, Any], open_tag: str = ""
    ) -> Grade:
        """`open_tag` is the reasoning tag that the prompt left open, if any."""
        response, extracted = strip_reasoning(completion, open_tag), None
        context = f"on the completion {reprlib.repr(completion)}"
        try:
            with enforce_timeout(self._timeout):
                if self.reads_whole_row:
                    score = self._function(completion, row)
                elif (reference := self._read_reference(answer, row)) is None:
                    score = 0.0
                elif self._code_verifier:
                    extracted = extract_program(response, reference)
                    score = self._code_verifier.run_tests(extracted, reference)
                elif self._verifier:
                    extracted = self._verifier.extract(response, reference)
                    score = bool(extracted and self._verifier.compare(extracted, reference))
        except ExecutionTimeout:
            return Grade(None, extracted)
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # a reward may run a completion's code
            frame = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"raised {error!r} at {frame.filename}:{frame.lineno}"
            raise UserError(f"reward {self.name} {reason}, {context}") from error
        if not _is_finite_number(score):
            reason = f"must return a finite number, not {reprlib.repr(score)}"
            raise UserError(f"reward {self.name} {reason}, {context}")
        return Grade(float(score), extracted or None)


def _build_limits(config: RewardConfig) -> sandbox.Limits:
    valid_names = sandbox.Limits._fields[1:]  # timeout_seconds is the first
    for name, value in config.options.items():
        if name not in valid_names:
            raise UserError(f"options.{name}: the code reward takes only {', '.join(valid_names)}")
        if type(value) is not int or value < 1:
            raise UserError(f"options.{name}: expected a positive integer, got {value!r}")
    return sandbox.Limits(config.timeout_seconds, **config.options)


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value) and not np.shape(value)
    except (TypeError, ValueError, OverflowError):
        return False


def compute_group_advantages(scores: np.ndarray) -> np.ndarray:
    """Return the z-score of each rollout's reward within its prompt's group."""
    if len(scores) == 1:
        return np.zeros(1)
    return (scores - scores.mean()) / (scores.std(ddof=1) + 1e-4)
