"""Gives a recipe's new trials the date, Hub commits and versions of its existing trials."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import Field

from jaxdistill.recipes.stage_runs import COMMANDS, StageRun
from jaxdistill.storage.manifest import Manifest, StoredInputs
from jaxdistill.storage.resolved_inputs import ResolvedInputs, use_default_inputs
from jaxdistill.utils.files import read_json


class JobManifest(Manifest):
    """The fields that recipes read from any command's manifest."""

    resolved_inputs: StoredInputs
    fingerprints: dict[str, str] = Field(default_factory=dict)


class SharedInputs:
    """Reads each trial's own manifest, so that copying or deleting a trial needs no other edit."""

    def __init__(self, trials: Iterable[StageRun]):
        self._defaults = ResolvedInputs()
        self._by_stage: dict[str, list[ResolvedInputs]] = {}
        for trial in trials:
            if trial.stage not in self._by_stage:
                stage_directory = trial.directory.parents[len(trial.point)] / trial.stage
                self._by_stage[trial.stage] = list(_read_inputs(stage_directory, trial.command))

    @contextlib.contextmanager
    def apply_to(self, trial: StageRun) -> Iterator[None]:
        """Run `trial` with the shared inputs as defaults, then add those that it resolved."""
        # Prefer the trials of the same stage, which this one is averaged or compared with.
        same_stage = self._by_stage[trial.stage]
        ranked = [*itertools.chain(same_stage, *self._by_stage.values()), self._defaults]
        shared = ResolvedInputs(
            date=ranked[0].date,
            commits={name: sha for inputs in ranked[::-1] for name, sha in inputs.commits.items()},
            data_version=[*same_stage, self._defaults][0].data_version,
            model_version=min(inputs.model_version for inputs in ranked),
        )
        with use_default_inputs(shared):
            yield
        same_stage += _read_inputs(trial.directory, trial.command)


def _read_inputs(directory: Path, command: str) -> Iterator[ResolvedInputs]:
    """Yield the inputs of all trials under `directory`, even of those that an override omits."""
    if manifest := read_json(directory / COMMANDS[command].manifest, JobManifest):
        yield manifest.resolved_inputs
    elif directory.is_dir():
        for child in sorted(directory.iterdir()):
            if "=" in child.name and child.is_dir():
                yield from _read_inputs(child, command)
