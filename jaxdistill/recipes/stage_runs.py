"""A trial: one run of a stage's command, at one point of the stage's sweep."""

import collections
import dataclasses
import functools
import math
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from jaxdistill.config.common import Section
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.config.loading import validate_config
from jaxdistill.config.merging import KeyPath
from jaxdistill.config.schema import Config
from jaxdistill.config.yaml_text import Reference
from jaxdistill.storage import manifest
from jaxdistill.utils.files import read_json, resolve_path


class Command(NamedTuple):
    """How a stage runs a command. The paths are relative to the trial's directory."""

    schema: type[Section]
    manifest: str  # the file that stores the job's resolved inputs
    artifact: str = ""  # the path that `!from` resolves to
    output: str = ""
    output_key: str = "output"  # the config key that the recipe sets to `output`


_DATA_FILE = "replies.jsonl"
COMMANDS = {
    "train": Command(Config, "run.json", artifact="model", output_key="output_dir"),
    "generate": Command(GenerationConfig, f".{_DATA_FILE}.record", _DATA_FILE, output=_DATA_FILE),
    "evaluate": Command(EvaluationConfig, "evaluation.json"),
}


class CompletionRecord(pydantic.BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The contents of `finished.json`, the last file that a trial writes."""

    time: str
    config: dict[str, Any]
    sources: dict[str, str]  # the completion time of each trial that this one depends on
    # A trained model's validation `best_metric`, negated if lower is better.
    selection_score: Annotated[float | None, pydantic.Field(alias="merit")]
    devices: int
    input_digests: dict[str, dict[str, str]] | None = None


@dataclasses.dataclass(frozen=True)
class StageRun:
    output_dir: str  # of the recipe
    stage: str
    point: Mapping[str, str]  # a label for each axis of the sweep
    command: str
    settings: Mapping[str, Any]  # with `!from` and `!best` unresolved
    sources: Mapping[Reference, list["StageRun"]]  # one for `!from`, all candidates for `!best`

    @property
    def name(self) -> str:
        return "/".join([self.stage, *map("=".join, sorted(self.point.items()))])

    @property
    def directory(self) -> Path:
        return resolve_path(self.output_dir) / self.name

    @property
    def artifact(self) -> Path:
        return self.directory / COMMANDS[self.command].artifact

    @property
    def record_file(self) -> Path:
        return self.directory / "finished.json"

    @property
    def all_sources(self) -> list["StageRun"]:
        return [source for sources in self.sources.values() for source in sources]

    @property
    def seedless_point(self) -> dict[str, str]:
        return {axis: label for axis, label in self.point.items() if axis != "seed"}

    def matches_selector(self, selector: str) -> bool:
        """`selector` is a stage name with optional axis values, such as `grpo/domain=math`."""
        stage, *values = selector.split("/")
        return stage == self.stage and set(values) <= set(map("=".join, self.point.items()))

    def build_config(self, locate: Callable[["StageRun"], object] = lambda x: x.artifact) -> Any:
        """Return the command's config, with `locate(source)` substituted for each `!from`."""

        def resolve_reference(reference: Reference, key: str) -> Any:
            if reference.tag == "!from":
                return str(locate(*self.sources[reference]))
            best = _select_best_trial(self.sources[reference])
            return functools.reduce(operator.getitem, key.split("."), best.settings)

        command = COMMANDS[self.command]
        settings = replace_references(self.settings, resolve_reference)
        settings[command.output_key] = str(self.directory / command.output)
        return validate_config(command.schema, settings)

    def dump_portable_config(self) -> dict[str, Any]:
        """Return the config with references by name, so that it is valid on any host or copy."""
        config = self.build_config(lambda source: f"!from {source.name}")
        return config.model_dump(mode="json", exclude={"distributed"})

    def read_record(self) -> CompletionRecord | None:
        return read_json(self.record_file, CompletionRecord)

    def read_source_times(self) -> dict[str, str]:
        records = {source.name: source.read_record() for source in self.all_sources}
        return {name: record.time for name, record in records.items() if record}

    def is_finished(self) -> bool:
        """Return whether the trial has finished. Raise `UserError` if its result is out of date."""
        if not (record := self.read_record()):
            return False
        schema, times = COMMANDS[self.command].schema, self.read_source_times()
        old = validate_config(schema, record.config)
        new = validate_config(schema, self.dump_portable_config())
        changes = manifest.compare_configs(old, new)
        changes += manifest.compare_values(_get_export_settings(old), _get_export_settings(new))
        changes = changes or [
            f"its dependency {source.name} is new, was deleted or has run again"
            for source in self.all_sources
            if times.get(source.name, "") != record.sources.get(source.name)
        ]
        manifest.check_resumable("output_dir", self.directory, changes)
        return True


def _get_export_settings(config: Section) -> dict[str, Any]:
    """A resume may change these settings, but a finished trial would not export its model again."""
    export = config.model_dump(mode="json").get("export")
    return {"export": export, "best_metric": getattr(config, "best_metric", None)}


def _select_best_trial(candidates: Sequence[StageRun]) -> StageRun:
    """Select by mean score over seeds. The result is a placeholder until all candidates finish."""
    scores = collections.defaultdict(list)
    points = [tuple(trial.seedless_point.items()) for trial in candidates]
    for point, trial in zip(points, candidates, strict=True):
        score = record.selection_score if (record := trial.read_record()) else None
        scores[point].append(-math.inf if score is None else score)
    return candidates[points.index(max(scores, key=lambda point: statistics.fmean(scores[point])))]


def replace_references(value: Any, replace: Callable[[Reference, str], Any], key: str = "") -> Any:
    """Return a copy of `value` with `replace(reference, dotted_key)` in place of each reference."""
    if isinstance(value, Reference):
        return replace(value, key.removeprefix("."))
    if isinstance(value, Mapping):
        copy = {name: replace_references(value[name], replace, f"{key}.{name}") for name in value}
        return KeyPath(copy) if isinstance(value, KeyPath) else copy
    if isinstance(value, list):
        return [replace_references(item, replace, key) for item in value]
    return value
