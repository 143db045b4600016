"""A run's console output: a progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.table import Column, Table
from rich.text import Text

from jaxdistill.reporting.metrics import format_counts, get_count_key, get_metric_titles
from jaxdistill.storage.metrics import Line
from jaxdistill.utils.console import Console

_DISPLAYED_METRICS = (  # patterns for `get_metric_titles`
    *("eval/score/", "eval/kl/", "eval/reverse_kl/", "eval/entropy", "eval/nll"),
    *("eval/pair/accuracy", "eval/reward/", "eval/reply_length"),
)
_LABEL_WIDTH = 11


class Display:
    def __init__(self, console: Console):
        self.print_message = console.print_message
        self._console, self._bar = console, console.create_progress_bar()
        self._total_steps = self._timed_steps = 0
        self._timed_seconds = 0.0  # without compilation

    def print_summary(self, entries: Sequence[tuple[str, Text]]) -> None:
        if not self._console.is_terminal:
            for label, text in entries:
                self.print_message(f"{label:<{_LABEL_WIDTH}}{text.plain}")
            return
        table = Table.grid(Column(style="bold", width=_LABEL_WIDTH), Column(overflow="fold"))
        for entry in entries:
            table.add_row(*entry)
        self._console.print(table)

    @contextlib.contextmanager
    def track_progress(self, step: int, total_steps: int) -> Iterator[None]:
        self._total_steps = total_steps
        self._bar.add_task("compiling", total=total_steps, completed=step)
        with self._bar:
            yield

    def report_step(self, step: int, metrics: Mapping[str, float], is_logged: bool) -> None:
        self._timed_seconds += metrics["step_seconds"] - metrics["compile_seconds"]
        self._timed_steps += 1
        remaining = round((self._total_steps - step) * self._timed_seconds / self._timed_steps)
        status = f"loss {metrics['loss']:.4f}  "
        if "reward" in metrics:
            status += f"reward {metrics['reward']:.3f}  "
        status += f"{metrics['tokens_per_second']:,.0f} tokens/s  "
        if "mfu" in metrics:
            status += f"{metrics['mfu']:.0%} MFU  "
        status += f"{datetime.timedelta(seconds=remaining)} left"
        self._bar.update(self._bar.task_ids[0], completed=step, description=status)
        if is_logged and self._bar.disable:
            self.print_message(f"step {step}/{self._total_steps}  {status}")
        if timeouts := metrics.get("reward_timeouts"):
            self.print_message(f"Step {step}: {timeouts:.0f} verifier timeout(s), scored as 0.")

    def print_evaluation(self, step: int, line: Line) -> None:
        titles = get_metric_titles(line, _DISPLAYED_METRICS).items()
        cells = (f"{title} {line[name]:.4f}{_format_count(name, [line])}" for name, title in titles)
        self.print_message(f"step {step} validation:  {'  '.join(cells)}")

    def print_comparison(self, evaluations: Mapping[int, Line], steps: Sequence[int]) -> None:
        """Print the validation metrics of `steps` side by side."""
        steps = [step for step in steps if step in evaluations]
        if not steps:
            self.print_message("No validation split; set data.eval or data.eval_share to add one.")
            return
        headers = (f"step {step}" for step in steps)
        table = Table("Validation", *headers, "", box=None, pad_edge=False)
        for name, title in get_metric_titles(evaluations[steps[0]], _DISPLAYED_METRICS).items():
            values = (evaluations[step].get(name) for step in steps)
            cells = ("NaN" if value is None else f"{value:.4f}" for value in values)
            table.add_row(title, *cells, _format_count(name, evaluations.values()).strip())
        self._console.print(table)


def _format_count(metric: str, lines: Iterable[Line]) -> str:
    key = get_count_key(metric)
    return format_counts(line[key] for line in lines if key in line)
