"""The terminal output of an evaluation."""

import textwrap

from rich.table import Table

from jaxdistill.evaluation.task import BenchmarkTask
from jaxdistill.reporting.metrics import METRIC_TITLES
from jaxdistill.storage.results import Scores
from jaxdistill.utils.console import Console


def describe_task(name: str, task: BenchmarkTask) -> str:
    benchmark, sampling = task.benchmark, "greedy"
    if benchmark.temperature:
        sampling = f"at temperature {benchmark.temperature}, top-p {benchmark.top_p}"
    unused = textwrap.shorten(", ".join(task.unused_columns), 200)
    return (
        f"{name} ({benchmark.kind}): {task.index.problem_count:,} problems x {benchmark.samples} "
        f"responses of up to {benchmark.max_new_tokens:,} tokens, {sampling}."
        + _describe_merged_rows(task.index.merged_row_count)
        + (f" Not in the prompt: {unused}" if unused else "")
    )


def _describe_merged_rows(row_count: int) -> str:
    return f" Merged {row_count:,} duplicate row(s)." if row_count else ""


def show_scores(console: Console, scores: Scores) -> None:
    table = Table("Benchmark", "Metric", "Value", "95% interval", box=None, pad_edge=False)
    for name, benchmark in scores.benchmarks.items():
        for row_index, (metric, estimate) in enumerate(benchmark.metrics.items()):
            interval = "" if estimate.low is None else f"{estimate.low:.4g} to {estimate.high:.4g}"
            title = METRIC_TITLES.get(metric, metric)
            table.add_row("" if row_index else name, title, f"{estimate.value:.4g}", interval)
    console.print(table)
    for name, benchmark in scores.benchmarks.items():
        if merged := _describe_merged_rows(benchmark.merged_rows):
            counts = f"{benchmark.problems:,} problems x {benchmark.samples} responses"
            console.print_message(f"{name}: {counts}.{merged}")
