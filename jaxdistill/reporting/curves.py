"""Builds the data of a stage's charts: selected metrics, averaged over seeds and into bins."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxdistill.reporting.metrics import format_counts, get_metric_titles
from jaxdistill.reporting.reading import Points, Stage, StoredRun
from jaxdistill.utils.arithmetic import ceil_div

_CHARTED_METRICS = (  # patterns for `get_metric_titles`, in page order
    *("eval/score/", "eval/reward/", "eval/pair/accuracy", "eval/kl/", "eval/reverse_kl"),
    *("eval/entropy", "eval/nll", "loss", "reward/", "advantage", "reply_length"),
    *("hpd/doubled", "hpd/raised", "hpd/lowered", "hpd/draw_lowered"),
    *("grad_norm", "tokens_per_second"),
)
_POSITION_TITLES = {"entropy": "Entropy while generating", "kl": "KL while generating"}
_POINTS_PER_CHART = 1000
_MIN_BINS, _MAX_BINS = 40, 250
_MIN_COMPLETIONS, _MIN_COMPLETION_FRACTION = 5, 0.1  # a mean over fewer is too noisy to plot


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray  # `mean`, `low` and `high` are over seeds
    low: np.ndarray
    high: np.ndarray


class Chart(NamedTuple):
    title: str
    x_label: str
    curves: dict[str, Curve]  # by series label


def build_charts(stage: Stage) -> dict[str, Chart]:
    """Return the charts by logged metric name, or by `by_position/METRIC/BENCHMARK`."""
    runs = [run for seed_runs in stage.values() for run in seed_runs]
    titles = {
        name: title + format_counts(n for run in runs for n in run.get_example_counts(name))
        for name, title in get_chart_titles(runs).items()
    }
    points: dict[str, dict[str, list[Points]]] = {name: {} for name in titles}
    for label, seed_runs in stage.items():
        for run in seed_runs:
            run_points = {name: run.log[name] for name in titles.keys() & run.log.keys()}
            for name, title, values in _list_position_metrics(run):
                run_points[name], titles[name] = values, title
            for name, values in run_points.items():
                points.setdefault(name, {}).setdefault(label, []).append(values)
    return {name: _build_chart(name, titles[name], series) for name, series in points.items()}


def get_chart_titles(runs: Iterable[StoredRun]) -> dict[str, str]:
    """Return the titles of the logged metrics that have a chart."""
    titles = get_metric_titles({name for run in runs for name in run.log}, _CHARTED_METRICS)
    return {name: _format_chart_title(name, title) for name, title in titles.items()}


def _format_chart_title(metric: str, title: str) -> str:
    if metric.startswith("eval/score"):
        return f"Score, %{title.removeprefix('score')}"
    return f"Validation {title}" if metric.startswith("eval/") else title[0].upper() + title[1:]


def _list_position_metrics(run: StoredRun) -> Iterator[tuple[str, str, Points]]:
    """Yield the name, title and points of each metric that an evaluation has by token position."""
    for benchmark, scores in (run.scores.benchmarks if run.scores else {}).items():
        end = None
        if counts := scores.by_position.get("replies"):
            min_count = max(min(_MIN_COMPLETIONS, counts[0]), _MIN_COMPLETION_FRACTION * counts[0])
            end = sum(count >= min_count for count in counts)
        for metric, title in _POSITION_TITLES.items():
            if values := scores.by_position.get(metric, [])[:end]:
                points = Points(np.arange(1, len(values) + 1), np.array(values))
                yield f"by_position/{metric}/{benchmark}", f"{title} ({benchmark})", points


def _build_chart(name: str, title: str, series: Mapping[str, Sequence[Points]]) -> Chart:
    bin_count = min(max(_POINTS_PER_CHART // len(series), _MIN_BINS), _MAX_BINS)
    curves = {label: _average_seeds(seeds, bin_count) for label, seeds in series.items()}
    x_label = "position in completion" if name.startswith("by_position/") else "step"
    return Chart(title, x_label, curves)


def _average_seeds(seeds: Sequence[Points], bin_count: int) -> Curve:
    """Return the mean and range of the seeds' bin means, with NaN where no seed has a value."""
    x = np.unique(np.concatenate([seed.x for seed in seeds]))
    bin_width = ceil_div(x[-1], bin_count) if len(x) > bin_count else 1
    bin_ends = np.unique(np.ceil(x / bin_width)) * bin_width  # step 0 has its own bin

    def average_bins(points: Points) -> np.ndarray:
        is_finite = np.isfinite(points.y)
        indices = np.searchsorted(bin_ends, points.x[is_finite])
        counts = np.bincount(indices, minlength=len(bin_ends))
        sums = np.bincount(indices, points.y[is_finite], len(bin_ends))
        return sums / np.where(counts, counts, np.nan)

    means = np.ma.masked_invalid([average_bins(seed) for seed in seeds])
    statistics = means.mean(axis=0), means.min(axis=0), means.max(axis=0)
    return Curve(average_bins(Points(x, x)), *(values.filled(np.nan) for values in statistics))
