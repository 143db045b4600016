"""Computes a recipe's tables from its trials, and writes them as Markdown, CSV and JSON."""

import csv
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from jaxdistill.recipes.escaping import escape_csv_value, escape_markdown
from jaxdistill.recipes.reading import Recipe
from jaxdistill.recipes.stage_runs import StageRun
from jaxdistill.recipes.table_layout import PlannedTable
from jaxdistill.reporting.metrics import format_counts
from jaxdistill.reporting.reading import estimate_training_seconds, read_log
from jaxdistill.storage.results import SCORES_FILE, TABLES, TABLES_FILE, Scores, Table
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_json, write_text
from jaxdistill.utils.statistics import estimate_mean

_EXTERNAL_FILE = "outside.json"  # scores from external tools
_CSV_HEADER = "table,row,column,seeds,mean,low,high,p_value,authors_figure,problems\n"
_COST = "Device minutes"


class Measurement(NamedTuple):
    value: float
    problem_counts: Mapping[str, int] = {}  # by benchmark; empty for costs and external scores


class TableEntry(NamedTuple):
    """One value of a table. The fields are in the order of `_CSV_HEADER`."""

    table: str
    row: str
    column: str
    seed_count: int
    mean: float | None
    low: float | None
    high: float | None
    p_value: float | None
    published: float | None
    problem_count: int | None  # per seed; the minimum, if the seeds differ

    def __str__(self) -> str:
        text = "n/a"
        if self.mean is not None:
            digits = 2 if abs(self.mean) >= 1 or self.column == _COST else 3
            text = f"{self.mean:.{digits}f}"
            if self.high is not None and self.column != _COST:
                text += f" ± {self.high - self.mean:.{digits}f}"
        if self.p_value is not None and self.p_value < 0.05:
            text += "††" if self.p_value < 0.01 else "†"
        if self.published is not None:
            text += f" (authors: {np.format_float_positional(self.published, min_digits=2)})"
        return text


def write_tables(recipe: Recipe) -> str:
    """Write the tables to the recipe's directory, and return their Markdown."""
    if not recipe.tables:
        (recipe.directory / TABLES_FILE).unlink(missing_ok=True)
        return ""
    entries = [list(_compute_entries(table)) for table in recipe.tables]
    tables = list(map(_format_table, recipe.tables, entries))
    csv_rows = (map(escape_csv_value, entry) for table in entries for entry in table)
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(csv_rows)
    markdown = "\n".join(map(_render_markdown, tables))
    write_text(recipe.directory / "table.csv", _CSV_HEADER + buffer.getvalue())
    write_text(recipe.directory / "table.md", markdown)
    write_text(recipe.directory / TABLES_FILE, TABLES.dump_json(tables).decode())
    return markdown


def _compute_entries(table: PlannedTable) -> Iterator[TableEntry]:
    layout, values, counts = table.layout, {}, {}
    for row, trials in table.trials.items():
        results = list(map(_read_measurements, trials))
        for column, names in (layout.columns | {_COST: [_COST]}).items():
            seeds = [[x[name] for name in names] for x in results if x.keys() >= set(names)]
            values[row, column] = [float(np.mean([x.value for x in seed])) for seed in seeds]
            counts[row, column] = min(map(_count_problems, seeds), default=0) or None
    for (row, column), means in values.items():
        published = dict(zip(layout.columns, layout.rows[row].published, strict=False)).get(column)
        p_value = None
        if layout.against not in (None, row) and column != _COST:
            p_value = _compute_p_value(means, values[str(layout.against), column])
        mean, low, high = estimate_mean(means).model_dump().values() if means else [None] * 3
        statistics = len(means), mean, low, high, p_value
        yield TableEntry(table.title, row, column, *statistics, published, counts[row, column])


def _count_problems(measurements: Sequence[Measurement]) -> int:
    """Return the total problem count of the benchmarks in a mean, or 0 if a count is unknown."""
    counts = [measurement.problem_counts for measurement in measurements]
    return sum({name: x[name] for x in counts for name in x}.values()) if all(counts) else 0


def _read_measurements(trial: StageRun) -> dict[str, Measurement]:
    """Return an evaluation's values by the names that `columns` uses."""
    if not (scores := read_json(trial.directory / SCORES_FILE, Scores)):
        raise UserError(f"{trial.directory} has no {SCORES_FILE}; delete it to run it again")
    measured = {
        f"{name}/{metric}".removesuffix("/score"): Measurement(x.value, {name: benchmark.problems})
        for name, benchmark in scores.benchmarks.items()
        for metric, x in benchmark.metrics.items()
    }
    external = read_json(trial.directory / _EXTERNAL_FILE, dict[str, float]) or {}
    return measured | {name: Measurement(x) for name, x in (_read_cost(trial) | external).items()}


def _read_cost(trial: StageRun) -> dict[str, float]:
    """Return the device minutes of the trial that trained the evaluated model, if there is one."""
    [source] = trial.sources.get(trial.settings["model"], [None])
    if not (source and (record := source.read_record())):
        return {}
    log = read_log(RunDirectory(source.directory))
    seconds, _ = estimate_training_seconds(log, log["step_seconds"].x[-1])
    return {_COST: seconds * record.devices / 60}


def _compute_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the p-value of Welch's t-test, or None if it is undefined."""
    if min(len(first), len(second)) < 2 or not np.ptp(first) + np.ptp(second):
        return None
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if a sample has zero variance
        p_value = float(scipy.stats.ttest_ind(first, second, equal_var=False).pvalue)
    return p_value if math.isfinite(p_value) else None


def _format_table(table: PlannedTable, entries: Sequence[TableEntry]) -> Table:
    header, rows = ["", "Seeds"], {row: [row, str(len(table.trials[row]))] for row in table.trials}
    for column in table.layout.columns | {_COST: []}:
        column_entries = [entry for entry in entries if entry.column == column]
        counts = {entry.problem_count or 0 for entry in column_entries if entry.seed_count}
        is_uniform = len(counts) == 1 and 0 not in counts  # if so, the header shows the count
        header.append(column + format_counts(counts if is_uniform else []))
        for entry in column_entries:
            shown = [entry.problem_count] if entry.problem_count and not is_uniform else []
            rows[entry.row].append(f"{entry}{format_counts(shown)}")
    has_seeds = any(x.seed_count > 1 for x in entries)
    has_published = any(x.published is not None for x in entries)
    has_missing = any(x.mean is None and x.column != _COST for x in entries)
    notes = {
        "n is the number of problems.": any(x.problem_count for x in entries),
        "Means over seeds, ± their 95% confidence interval.": has_seeds,
        f"† p < 0.05 and †† p < 0.01 against {table.layout.against}, by Welch's t-test over seeds, "
        "not corrected for the number of tests.": any(x.p_value is not None for x in entries),
        f"{_COST} are those of the last training stage's steps, without compiling.": True,
        "The authors' values are from their paper, and were not measured here.": has_published,
        f"n/a: not run, or an external score missing from a trial's {_EXTERNAL_FILE}.": has_missing,
    }
    return Table(table.title, header, list(rows.values()), [note for note in notes if notes[note]])


def _render_markdown(table: Table) -> str:
    lines = (" | ".join(map(escape_markdown, row)) for row in (table.header, *table.rows))
    header, *rows = (f"| {line} |" for line in lines)
    separator = "|---|" + "---:|" * (len(table.header) - 1)
    title, notes = escape_markdown(table.title), escape_markdown(" ".join(table.notes))
    return "\n".join([f"## {title}", "", header, separator, *rows, "", notes, ""])
