"""Runs programs against their tests in the sandbox."""

import concurrent.futures
import importlib.resources
import itertools
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxdistill import sandbox
from jaxdistill.rewards.code.suites import Suite, read_suite
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.timeout import ExecutionTimeout

_HARNESS_SOURCE = (importlib.resources.files("jaxdistill.rewards.code") / "harness.py").read_text()
_PACKAGES = ("numpy", "pytest")
_ROWS_PER_SANDBOX = 100


class CodeVerifier:
    def __init__(self, limits: sandbox.Limits):
        sandbox.require(limits)
        self._limits = limits
        self._checked_hashes: set[int] = set()

    def run_tests(self, program: str, suite: Suite) -> bool:
        """Return whether `program` passes. Raise `ExecutionTimeout` at the timeout."""
        has_passed = self._run_programs([(program, suite)]) == [True]
        if has_passed and hash(suite) not in self._checked_hashes:
            self._check_suite(suite)
        return has_passed

    def check_rows(self, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Reject the first row, given with its location, whose tests cannot fail or cannot run."""
        worker_count = os.cpu_count() or 1
        batches = itertools.batched(rows, _ROWS_PER_SANDBOX)
        with concurrent.futures.ThreadPoolExecutor(worker_count) as pool:
            for group in itertools.batched(batches, worker_count):  # bounds the rows in memory
                list(pool.map(self._check_batch, group))

    def _check_batch(self, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        suites = []
        for location, row in rows:
            with prefix_errors(location):
                suites.append(read_suite(row))
        runs = [(program, suite) for suite in suites for program in ("", *_list_stubs(suite)[:1])]
        verdicts = self._run_ignoring_timeout(runs) or [True] * len(runs)
        # These runs shared an interpreter, so each passing suite is checked again in its own.
        passing_suites = {suite for _, suite in itertools.compress(runs, verdicts)}
        for (location, _), suite in zip(rows, suites, strict=True):
            if suite in passing_suites:
                with prefix_errors(location):
                    self._check_suite(suite)
            self._checked_hashes.add(hash(suite))

    def _check_suite(self, suite: Suite) -> None:
        if self._run_ignoring_timeout([("", suite)]) == [True]:
            raise UserError(
                "an empty program passes the row's tests, so any response would; they need "
                "assertions, test functions, TestCase classes, or check(candidate) and entry_point"
            )
        stubs = _list_stubs(suite)
        if stubs and all(self._run_ignoring_timeout([(stub, suite)]) == [True] for stub in stubs):
            raise UserError(
                f"the row's tests pass whatever {', '.join(sorted(suite.tested_names))} returns; "
                "a wrong result must raise an exception that the tests do not catch"
            )
        self._checked_hashes.add(hash(suite))

    def _run_ignoring_timeout(self, runs: Sequence[tuple[str, Suite]]) -> list[bool]:
        try:
            return self._run_programs(runs)
        except ExecutionTimeout:
            return []

    def _run_programs(self, runs: Sequence[tuple[str, Suite]]) -> list[bool]:
        """Return a verdict for each program and suite, or [] if the interpreter ended early."""
        sentinel = secrets.token_hex(16)
        arguments = [(suite.preamble, program, suite.tests) for program, suite in runs]
        source = f"{_HARNESS_SOURCE}\nmain({arguments!r}, {sentinel!r})"
        seconds = self._limits.seconds and self._limits.seconds + len(runs) - 1
        result = sandbox.run(source, self._limits._replace(seconds=seconds), _PACKAGES)
        if result.ending == "time":
            raise ExecutionTimeout
        _, found, verdicts = result.output.rpartition(sentinel)
        return [digit == "1" for digit in verdicts] if found and result.ending == "ok" else []


def _list_stubs(suite: Suite) -> list[str]:
    """Return programs with constant results, for tests that may only print or catch a failure."""
    if re.search(r"\bassert", suite.tests) and not re.search(r"\bexcept\b", suite.tests):
        return []
    return [
        "".join(f"{name} = lambda *_, **__: {result}\n" for name in sorted(suite.tested_names))
        for result in ("None", "Ellipsis")
    ]
