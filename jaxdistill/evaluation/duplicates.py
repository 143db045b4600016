"""Merges the rows of a benchmark that state the same problem.

A `ResponseKey` indexes rows, not merged problems, so stored responses and verdicts stay valid.
"""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxdistill.evaluation.problems import Problem
from jaxdistill.storage.response_cache import Line, ResponseKey, compute_digest

# Copies of a row are often numbered, so these columns do not distinguish problems.
_ID_COLUMNS = {"id", "idx", "index", "uid", "uuid", "task_id", "question_id", "prompt_id"}


class ProblemIndex:
    """Maps each row to its problem: a distinct prompt, answer and set of graded columns."""

    def __init__(self, is_graded_column: Callable[[str], bool], merges_duplicates: bool = True):
        self._is_graded_column, self._merges_duplicates = is_graded_column, merges_duplicates
        self._index_by_identity: dict[object, int] = {}
        self.problem_indices: list[int] = []  # by row
        self.first_rows: list[int] = []  # by problem

    def add_row(self, problem: Problem) -> int:
        """Register the next row, and return the number of problems so far."""
        row_index = len(self.problem_indices)
        identity = self._compute_identity(problem) if self._merges_duplicates else row_index
        if identity not in self._index_by_identity:
            self._index_by_identity[identity] = len(self.first_rows)
            self.first_rows.append(row_index)
        self.problem_indices.append(self._index_by_identity[identity])
        return self.problem_count

    @property
    def problem_count(self) -> int:
        return len(self.first_rows)

    @property
    def merged_row_count(self) -> int:
        return len(self.problem_indices) - self.problem_count

    def list_keys(self, sample_count: int, stored: Iterable[ResponseKey] = ()) -> list[ResponseKey]:
        """Return `sample_count` keys for each problem, and those stored for its duplicate rows."""
        samples, row_count = range(sample_count), len(self.problem_indices)
        keys = {ResponseKey(row, sample) for row in self.first_rows for sample in samples}
        first_turns = (key for key in stored if key.part == 0)
        keys.update(key for key in first_turns if key.sample in samples and key.problem < row_count)
        return sorted(keys)

    def group_values[T](self, values: Iterable[tuple[ResponseKey, T]]) -> list[list[T]]:
        """Return one list for each problem that has values."""
        groups = collections.defaultdict(list)
        for key, value in values:
            groups[self.problem_indices[key.problem]].append(value)
        return list(groups.values())

    def compute_means(self, values: Iterable[tuple[ResponseKey, float]]) -> list[float]:
        return list(map(statistics.fmean, self.group_values(values)))

    def expand_to_rows(
        self, problems: list[Problem], responses: Mapping[ResponseKey, Line]
    ) -> dict[ResponseKey, Line]:
        """Repeat responses for duplicates that external tools distinguish, such as by `task_id`."""
        by_row = collections.defaultdict(list)
        for key in responses:
            by_row[key.problem].append(key)
        distinct_rows: dict[str, int] = {}
        for row, problem in enumerate(problems):
            distinct_rows.setdefault(compute_digest(problem.row), row)
        return {
            key._replace(problem=row): responses[key]
            for row in distinct_rows.values()
            for key in by_row[row] or by_row[self.first_rows[self.problem_indices[row]]]
        }

    def _compute_identity(self, problem: Problem) -> str:
        graded = {name: cell for name, cell in problem.row.items() if self._is_graded_column(name)}
        identity = [problem.prompt, problem.follow_up, problem.answer, _remove_ids(graded)]
        return compute_digest(identity)


def _remove_ids(row: dict[str, Any]) -> dict[str, Any]:
    columns = {name: cell for name, cell in row.items() if name.lower() not in _ID_COLUMNS}
    if isinstance(columns.get("extra_info"), dict):  # where verl numbers its rows
        columns["extra_info"] = _remove_ids(columns["extra_info"])
    return columns
