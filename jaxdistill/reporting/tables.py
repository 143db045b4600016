"""The tables that compare runs and evaluations, for directories without a recipe's tables."""

import datetime
import json
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdistill.config.keys import flatten_config
from jaxdistill.reporting.curves import get_chart_titles
from jaxdistill.reporting.metrics import format_counts
from jaxdistill.reporting.reading import StoredRun, estimate_training_seconds
from jaxdistill.storage.results import Table
from jaxdistill.utils.statistics import Estimate

_MISSING = "\N{EN DASH}"


def build_runs_table(runs: Sequence[StoredRun]) -> Table:
    titles = get_chart_titles(runs)
    titles = {name: title for name, title in titles.items() if name.startswith("eval/")}
    rows, models = [], set()
    for run in runs:
        if config := run.config:
            step_count = int(max((points.x[-1] for points in run.log.values()), default=0))
            row = {
                "Run": run.name,
                "Objective": config.objective.name,
                "Steps": f"{step_count:,}{'' if run.directory.is_finished() else ' (unfinished)'}",
                "Training time": _format_training_time(run, step_count),
            }
            rows.append(row | {title: _format_change(run, name) for name, title in titles.items()})
            teachers = (x.model for _, x in config.get_domain_settings("teacher").values())
            models.add((config.student.model, ", ".join(dict.fromkeys(teachers)) or "none"))
    notes = ["Validation metrics are from the first and the last evaluation."] if titles else []
    if len(models) == 1:  # otherwise they are among the settings that differ
        notes += [f"Student: {student}. Teacher: {teachers}." for student, teachers in models]
    return _build_table("Training", rows, notes)


def build_scores_table(runs: Sequence[StoredRun]) -> Table:
    rows = [
        {"Evaluation": run.name, "Benchmark": f"{benchmark} ({scores.problems:,})"}
        | {metric: _format_estimate(estimate) for metric, estimate in scores.metrics.items()}
        for run in runs
        if run.scores
        for benchmark, scores in run.scores.benchmarks.items()
    ]
    rows.sort(key=lambda row: row["Benchmark"])
    return _build_table("Scores", rows, ["(Number of problems) and [95% confidence interval]."])


def build_settings_table(runs: Sequence[StoredRun]) -> Table:
    configs = {run.name: flatten_config(run.config) for run in runs if run.config}
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    keys.pop("output_dir", None)
    texts = {key: {run: _format_setting(configs[run].get(key)) for run in configs} for key in keys}
    differing = {key: values for key, values in texts.items() if len(set(values.values())) > 1}
    rows = [{"Run": name} | {key: differing[key][name] for key in differing} for name in configs]
    return _build_table("Settings that differ", rows if differing else [], [])


def _build_table(title: str, rows: Sequence[Mapping[str, str]], notes: list[str]) -> Table:
    header = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[row.get(column, _MISSING) for column in header] for row in rows]
    return Table(title, header, cells, notes)


def _format_training_time(run: StoredRun, step_count: int) -> str:
    if "step_seconds" not in run.log:
        return _MISSING
    seconds = sum(estimate_training_seconds(run.log, step_count))
    return str(datetime.timedelta(seconds=round(seconds)))


def _format_change(run: StoredRun, metric: str) -> str:
    if metric not in run.log:
        return _MISSING
    values = run.log[metric].y
    change = " → ".join(map(_format_number, values[[0, -1]] if len(values) > 1 else values))
    return change + format_counts(run.get_example_counts(metric))


def _format_estimate(estimate: Estimate) -> str:
    bounds = [_format_number(bound) for bound in (estimate.low, estimate.high) if bound is not None]
    return _format_number(estimate.value) + (f" [{', '.join(bounds)}]" if len(bounds) == 2 else "")


def _format_number(value: float) -> str:
    if np.isnan(value):
        return "NaN"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:#.3g}"


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
