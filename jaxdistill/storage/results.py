"""The stored results of evaluations and recipes, which reports read."""

from typing import NamedTuple

import pydantic

from jaxdistill.utils.statistics import Estimate

SCORES_FILE = "scores.json"
TABLES_FILE = "tables.json"


class BenchmarkScores(pydantic.BaseModel):
    problems: int
    merged_rows: int = 0  # duplicates of an earlier row, which `problems` does not count
    samples: int
    metrics: dict[str, Estimate]  # `score` first, where there is one
    by_position: dict[str, list[float]] = {}  # entropy, kl, and the response count at each position


class Scores(pydantic.BaseModel):
    model: str
    benchmarks: dict[str, BenchmarkScores]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


TABLES = pydantic.TypeAdapter(list[Table])
