"""A recipe's `tables`: the metrics of each column, and the trials of each row."""

from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from jaxdistill.config.common import Name, Names, Section
from jaxdistill.recipes.stage_runs import StageRun
from jaxdistill.utils.errors import UserError, prefix_errors


class RowLayout(Section):
    cells: Name  # selects one evaluation trial per seed; see `StageRun.matches_selector`
    published: list[float | None] = Field(default_factory=list)  # the authors' values, by column


class TableLayout(Section):
    # A column is BENCHMARK for its score, BENCHMARK/METRIC, or a list of these for their mean.
    columns: Annotated[dict[Name, Annotated[Names, Field(min_length=1)]], Field(min_length=1)]
    rows: Annotated[dict[Name, RowLayout], Field(min_length=1)]
    against: Name | None = None  # the baseline row for significance tests

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if self.against and self.against not in self.rows:
            raise ValueError(f"against: {self.against} is not one of [{', '.join(self.rows)}]")
        for label, row in self.rows.items():
            if (count := len(row.published)) not in (0, len(self.columns)):
                expected = f"{len(self.columns)} values (a number or null per column)"
                raise ValueError(f"rows.{label}.published: expected {expected}, got {count}")
        return self


class PlannedTable(NamedTuple):
    title: str
    layout: TableLayout
    trials: dict[str, list[StageRun]]  # by row; empty if an override has removed them


def plan_table(
    title: str, layout: TableLayout, trials: Sequence[StageRun], stages: Collection[str]
) -> PlannedTable:
    by_row = {}
    for label, row in layout.rows.items():
        by_row[label] = selected = [trial for trial in trials if trial.matches_selector(row.cells)]
        with prefix_errors(f"rows.{label}"):
            if (stage := row.cells.partition("/")[0]) not in stages:
                raise UserError(f"{stage} is not one of the stages [{', '.join(stages)}]")
            if any(trial.command != "evaluate" for trial in selected):
                raise UserError(f"{row.cells} has no scores; expected an evaluate stage")
            if len({trial.point.get("seed") for trial in selected}) < len(selected):
                names = ", ".join(trial.name for trial in selected)
                raise UserError(f"expected trials that differ only in their seed, got {names}")
    return PlannedTable(title, layout, by_row)
