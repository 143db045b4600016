"""Finds the runs and evaluations under directories, and groups them into stages and series."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdistill.config.schema import Config
from jaxdistill.reporting.metrics import get_count_key
from jaxdistill.storage.results import SCORES_FILE, TABLES_FILE, Scores
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import is_remote, read_json, read_lines

_SEED = re.compile(r"seed=\d+")


class Points(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # NaN where the value was not finite


class StoredRun(NamedTuple):
    """A training run, which has a `config`, or an evaluation, which has `scores`."""

    name: str
    directory: RunDirectory
    config: Config | None
    log: dict[str, Points]
    scores: Scores | None

    def get_example_counts(self, metric: str) -> list[float]:
        """Return the logged counts for a validation `metric`. Older runs have none."""
        is_validation = metric.startswith("eval/") and metric in self.log
        points = self.log.get(get_count_key(metric)) if is_validation else None
        return points.y.tolist() if points else []


Stage = dict[str, list[StoredRun]]  # by series label, one run per seed


def read_stages(directories: Sequence[Path]) -> dict[str, Stage]:
    """Return the stages by name. Runs outside a recipe's stages are in the stage named ""."""
    stages: dict[str, Stage] = {}
    common_name = Path(os.path.commonpath(list(map(_make_absolute, directories)))).name
    for directory, name in zip(directories, shorten_names(directories), strict=True):
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory")
        run_paths, has_tables = list(_find_runs(directory)), (directory / TABLES_FILE).exists()
        if not run_paths and not has_tables:
            raise UserError(f"{directory} contains no run, evaluation or tables")
        # Sibling runs outside a recipe form one stage, so that they share their charts.
        has_stages = has_tables or any(len(parts) > 1 for parts in run_paths)
        prefix = name.split("/") if len(directories) > 1 else []
        for parts in run_paths:
            stage = parts[0] if has_stages and parts and "=" not in parts[0] else ""
            name_parts = [*prefix, *(parts[1:] if stage else parts)]
            label = "/".join(part for part in name_parts if not _SEED.fullmatch(part))
            run = _read_run("/".join(name_parts) or stage or name, directory.joinpath(*parts))
            series = stages.setdefault(stage, {})
            series.setdefault(label or stage or common_name, []).append(run)
    return stages


def shorten_names(directories: Sequence[Path]) -> list[str]:
    """Return each directory's path relative to their nearest common ancestor."""
    paths = list(map(_make_absolute, directories))
    ancestor = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(ancestor)) for path in paths]


def _make_absolute(directory: Path) -> Path:
    return Path(f"/{directory}" if is_remote(directory) else os.path.abspath(directory))


def _find_runs(directory: Path, parts: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    entries = {entry.name: entry for entry in directory.iterdir()}
    if entries.keys() & {"run.json", SCORES_FILE}:
        yield parts
    elif "config.json" not in entries:  # a directory with config.json is a model
        for name, entry in sorted(entries.items()):
            if name != "checkpoints" and not name.startswith(".") and entry.is_dir():
                yield from _find_runs(entry, (*parts, name))


def _read_run(name: str, path: Path) -> StoredRun:
    directory = RunDirectory(path)
    config = record.config if (record := directory.read_record()) else None
    scores = read_json(path / SCORES_FILE, Scores)
    return StoredRun(name, directory, config, read_log(directory), scores)


def read_log(directory: RunDirectory) -> dict[str, Points]:
    lines, log = read_lines(directory.metrics), {}
    for name in set().union(*lines) - {"step"}:
        logged = [line for line in lines if name in line]
        try:
            columns = [np.array([line[key] for line in logged], float) for key in ("step", name)]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{directory.metrics}: {name} needs a step and a number") from error
        log[name] = Points(*columns)
    return log


def estimate_training_seconds(log: dict[str, Points], step_count: int) -> tuple[float, float]:
    """Return the step time and the compile time. Unlogged steps count as the mean logged step."""
    step_seconds = log["step_seconds"].y
    compile_seconds = np.nansum(log["compile_seconds"].y) if "compile_seconds" in log else 0
    mean_seconds = (np.nansum(step_seconds) - compile_seconds) / len(step_seconds)
    return float(mean_seconds * step_count), float(compile_seconds)
