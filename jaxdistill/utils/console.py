"""Console output: progress bars on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import os
import time
from collections.abc import Callable, Iterator

import rich.console
from rich import progress

_LOG_INTERVAL_SECONDS = 30  # between progress lines, if the output is not a terminal


class Console(rich.console.Console):
    def __init__(self, stderr: bool = False, quiet: bool = False):
        super().__init__(markup=False, highlight=False, emoji=False, stderr=stderr, quiet=quiet)

    def on_broken_pipe(self) -> None:
        """Discard output instead of exiting: Ctrl-C also kills a `tee`, and the run must save."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def print_message(self, text: str) -> None:
        self.print(text, soft_wrap=True)

    def create_progress_bar(self) -> progress.Progress:
        columns = progress.MofNCompleteColumn(), progress.BarColumn(20), "{task.description}"
        return self._create_progress(*columns)

    @contextlib.contextmanager
    def track_progress(
        self, unit: str, total: int, initial: int = 0
    ) -> Iterator[Callable[[int, int], None]]:
        """Yield a callback that takes the numbers of new items and tokens, which may be 0."""
        start_time = last_log_time = time.monotonic()
        count, token_count, status = 0, 0, ""

        def advance(new_items: int, new_tokens: int) -> None:
            nonlocal count, token_count, status, last_log_time
            count, token_count, now = count + new_items, token_count + new_tokens, time.monotonic()
            if new_items:
                remaining_seconds = round((total - initial - count) * (now - start_time) / count)
                speed = f"{token_count / (now - start_time):,.0f} tokens/s  " if token_count else ""
                status = f"{speed}{datetime.timedelta(seconds=remaining_seconds)} left"
                bar.update(task, completed=initial + count, description=f"{unit}  {status}")
            if bar.disable and now - last_log_time > _LOG_INTERVAL_SECONDS:
                self.print_message(f"{initial + count:,}/{total:,} {unit}  {status}")
                last_log_time = now

        with self.create_progress_bar() as bar:
            task = bar.add_task(unit, total=total, completed=initial)
            yield advance

    @contextlib.contextmanager
    def track_tokenization(self) -> Iterator[Callable[[int], None]]:
        """Yield a callback that takes the number of newly tokenized rows."""
        text = "Tokenizing: {task.completed:,.0f} rows"
        counter = self._create_progress(progress.SpinnerColumn(), text)
        task = counter.add_task("")

        def on_rows(count: int) -> None:
            if counter.disable and not counter.tasks[0].completed:
                self.print_message("Tokenizing; later runs will reuse the result.")
            counter.start()  # not earlier, because downloads display their own progress bars
            counter.advance(task, count)

        try:
            yield on_rows
        finally:
            counter.stop()

    def _create_progress(self, *columns: str | progress.ProgressColumn) -> progress.Progress:
        return progress.Progress(
            *columns,
            console=self,
            disable=self.quiet or not self.is_interactive,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=not self.stderr,
        )
