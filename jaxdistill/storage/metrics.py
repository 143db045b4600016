"""Writes metrics to `metrics.jsonl` and to TensorBoard event files."""

import contextlib
import json
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from jaxdistill.distributed import hosts
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.utils.files import StagingDirectory, explain_full_disk, read_lines, write_lines

Line = dict[str, Any]

_HIGHER_IS_BETTER = ("eval/score", "eval/reward", "eval/pair/accuracy")
_FLUSH_INTERVAL_SECONDS = 10  # for events, because each flush blocks on the disk


def format_metric_name(name: str, domain: str | None) -> str:
    return name if domain is None else f"{name}/{domain}"


def filter_evaluations(lines: Iterable[Line]) -> dict[int, Line]:
    return {line["step"]: line for line in lines if line.keys() & {"eval/nll", "eval/score"}}


def find_best_step(evaluations: dict[int, Line], metric: str, steps: Iterable[int]) -> int | None:
    """Return the one of `steps` with the best `metric`. Ties go to the earliest step."""
    scored = [step for step in sorted(steps) if evaluations.get(step, {}).get(metric) is not None]
    return max(scored, key=lambda x: compute_selection_score(evaluations[x], metric), default=None)


def compute_selection_score(evaluation: Line, metric: str) -> float:
    return evaluation[metric] if metric in _HIGHER_IS_BETTER else -evaluation[metric]


class MetricsLog:
    """Every host keeps the evaluation lines in memory. Only the primary host writes files."""

    def __init__(self, directory: RunDirectory, last_step: int):
        """Open the log and drop the lines after `last_step`, so that no step is logged twice."""
        self._staging = StagingDirectory(directory.path)
        local = RunDirectory(self._staging.directory)
        self._path, self.tensorboard = local.metrics, local.tensorboard
        with explain_full_disk(self._path):
            lines = hosts.run_on_primary_host(lambda: self._open(directory, last_step))
        self.evaluations = filter_evaluations(lines)

    def _open(self, directory: RunDirectory, last_step: int) -> list[Line]:
        """Return the evaluation lines up to `last_step`."""
        lines = [line for line in read_lines(directory.metrics) if line["step"] <= last_step]
        write_lines(self._path, lines)
        self._file = self._path.open("a", encoding="utf-8", buffering=1)
        # A killed run may have lost its last events, so they are written again from the log.
        for events_file in directory.tensorboard.glob("events.out.tfevents.*"):
            events_file.unlink()
        self.tensorboard.mkdir(exist_ok=True)
        # SummaryWriter's thread crashes on a full disk, after which every write blocks.
        self._events_writer = EventsWriter(str(self.tensorboard / "events"))
        self._last_flush_time = -math.inf
        for line in lines:
            self._write_events(line)
        return list(filter_evaluations(lines).values())

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        line = {"step": step} | finite  # JSON has no NaN
        self.evaluations |= filter_evaluations([line])
        if hosts.is_primary_host():
            with explain_full_disk(self._path):
                self._file.write(json.dumps(line) + "\n")
                self._write_events(line)
                if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
                    self._events_writer.flush()
                    self._last_flush_time = time.monotonic()
            self._staging.upload_if_due()

    def upload(self) -> None:
        self._staging.upload()

    def close(self) -> None:
        if hosts.is_primary_host():
            with explain_full_disk(self._path), contextlib.closing(self._events_writer):
                self._file.close()
        self._staging.close()

    def _write_events(self, line: Line) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                event = Event(wall_time=time.time(), step=line["step"], summary=scalar(name, value))
                self._events_writer.write_event(event)
