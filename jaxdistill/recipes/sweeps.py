"""Expands a stage's `grid`, and joins it with the sweeps of the stages that it refers to."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdistill.config.key_types import CommandConfig, get_key_type, resolve_scalars
from jaxdistill.config.merging import merge_settings, nest_dotted_key
from jaxdistill.config.yaml_text import Reference
from jaxdistill.recipes.stage_runs import StageRun, replace_references
from jaxdistill.utils.errors import UserError, prefix_errors

Settings = dict[str, Any]


class AxisValue(NamedTuple):
    axis: str
    label: str
    settings: Settings
    is_variant: bool  # whether `label` names a variant, rather than being the value of a key

    def check_not_overridden(self, settings: Settings) -> None:
        if self.is_variant:
            return
        merged = merge_settings(settings, self.settings)
        actual, expected = resolve_scalars([settings, merged], CommandConfig)
        if actual != expected:
            raise UserError(f"{self.axis}: the sweep sets this key; use 'grid.{self.axis}=[...]'")


def format_label(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", str(value)):
        raise UserError(f"{value!r} is not a valid directory name; use letters, digits and . _ + -")
    return str(value)


def expand_sweep(grid: Any) -> Iterator[tuple[AxisValue, ...]]:
    if not isinstance(grid, dict):
        raise UserError(f"grid: expected values by axis, as in {{seed: [0, 1]}}, got {grid!r}")
    axes = [_parse_axis(key, values) for key, values in grid.items() if values is not None]
    return itertools.product(*axes)


def _parse_axis(key: str, values: Any) -> list[AxisValue]:
    with prefix_errors(f"grid.{key}"):
        axis, parsed = format_label(key), []
        if isinstance(values, list):
            values = resolve_scalars(values, get_key_type(CommandConfig, *axis.split(".")))
            with prefix_errors("name the variants, as in {NAME: {KEY: VALUE}}"):
                parsed = [
                    AxisValue(axis, format_label(value), nest_dotted_key(axis, value), False)
                    for value in values
                ]
        elif isinstance(values, dict):
            parsed = [
                AxisValue(axis, format_label(resolve_scalars(name, Any)), settings, True)
                for name, settings in values.items()
                if settings is not None
            ]
        if not parsed or not all(isinstance(value.settings, dict) for value in parsed):
            raise UserError(f"expected [VALUE, ...] or {{NAME: {{KEY: VALUE}}}}, got {values!r}")
        if len(set(labels := [value.label for value in parsed])) < len(labels):
            raise UserError(f"expected distinct values, got [{', '.join(labels)}]")
    return parsed


def inherit_sweep(trial: StageRun, earlier_trials: Sequence[StageRun]) -> list[StageRun]:
    """Return a copy of `trial` for each match of its references, with the matches' extra axes."""
    keys: dict[Reference, list[str]] = collections.defaultdict(list)
    replace_references(trial.settings, lambda reference, key: keys[reference].append(key))
    trials = [trial]
    for reference in sorted(keys, key=lambda reference: reference.tag == "!best"):
        with prefix_errors(f"{keys[reference][0]}: {reference}"):
            stage = reference.name.partition("/")[0]
            if not (sources := [source for source in earlier_trials if source.stage == stage]):
                raise UserError(f"no earlier stage is named {stage}")
            for source, key in itertools.product(sources, keys[reference]):
                _check_source(source, reference, key)
            if reference.tag == "!best":
                trials = [_add_candidates(x, reference, keys[reference], sources) for x in trials]
            else:
                trials = [joined for x in trials for joined in _join_sweep(x, reference, sources)]
    return trials


def _match_sources(
    point: Mapping[str, str], reference: Reference, sources: Sequence[StageRun]
) -> list[tuple[StageRun, dict[str, str]]]:
    """Return the sources that agree with `point`, each with its axes that `point` lacks."""
    expected = {**point, **dict(part.partition("=")[::2] for part in reference.name.split("/")[1:])}
    matches = [
        (source, {axis: value for axis, value in source.point.items() if axis not in expected})
        for source in sources
        if source.matches_selector(reference.name)
        and all(expected.get(axis, value) == value for axis, value in source.point.items())
    ]
    if not matches:
        names = ", ".join(source.name for source in sources)
        raise UserError(f"{'/'.join(map('='.join, expected.items()))} matches none of {names}")
    return matches


def _join_sweep(
    trial: StageRun, reference: Reference, sources: list[StageRun]
) -> Iterator[StageRun]:
    for source, new_axes in _match_sources(trial.point, reference, sources):
        # Without this, a directory named seed=1 would contain a run with seed 0.
        seed = {"seed": source.settings.get("seed", 0)} if "seed" in new_axes else {}
        yield dataclasses.replace(
            trial,
            point={**trial.point, **new_axes},
            settings={**trial.settings, **seed},
            sources={**trial.sources, reference: [source]},
        )


def _add_candidates(
    trial: StageRun, reference: Reference, keys: list[str], sources: list[StageRun]
) -> StageRun:
    candidates, axes = zip(*_match_sources(trial.seedless_point, reference, sources), strict=True)
    if missing := axes[0].keys() - {"seed", *keys}:
        raise UserError(f"that stage also sweeps {min(missing)}; add it to this stage's grid")
    return dataclasses.replace(trial, sources={**trial.sources, reference: list(candidates)})


def _check_source(source: StageRun, reference: Reference, key: str) -> None:
    is_trained = source.command == "train"
    if reference.tag == "!best":
        if key not in source.point or not (is_trained and source.build_config().is_evaluated):
            raise UserError(f"expected a train stage that has validation data and sweeps {key}")
    elif key.endswith(("model", "tokenizer", "teacher", "judge")):
        if not is_trained:
            raise UserError(f"expected a train stage for a model, got command {source.command}")
        if source.build_config().export.adapter:
            raise UserError("that stage exports an adapter, and only a merged model can be loaded")
    elif source.command != "generate":
        raise UserError(f"expected a generate stage for data, got command {source.command}")
