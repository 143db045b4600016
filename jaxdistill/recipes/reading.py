"""Expands a recipe file and its overrides into trials, and validates each trial's config."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from jaxdistill.config.common import Location, Section
from jaxdistill.config.key_types import CommandConfig
from jaxdistill.config.loading import read_settings, validate_config
from jaxdistill.config.merging import KeyPath, merge_settings, nest_dotted_key
from jaxdistill.config.overrides import parse_override, parse_value
from jaxdistill.config.shipped import find_config
from jaxdistill.config.yaml_text import Reference
from jaxdistill.recipes.stage_runs import COMMANDS, StageRun, replace_references
from jaxdistill.recipes.sweeps import Settings, expand_sweep, format_label, inherit_sweep
from jaxdistill.recipes.table_layout import PlannedTable, TableLayout, plan_table
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.files import resolve_path

Layer = tuple[str | None, Settings]  # the stage that the settings apply to, or None for all

# The type of an override of an input, by the exact type of the input's value in the recipe.
_INPUT_TYPES: dict[type, Any] = {str: str, list: list[Any], dict: dict[str, Any]}


class _GridKey(Section):
    grid: dict[str, dict[str, CommandConfig]]  # by axis, then by variant


StageKeys = CommandConfig | _GridKey


class RecipeKeys(Section):
    """The key types for parsing overrides and for merging. `RecipeFile` does the validation."""

    output_dir: str
    inputs: dict[str, Any]
    common: StageKeys
    stages: dict[str, StageKeys]
    tables: dict[str, TableLayout]


class RecipeFile(Section):
    output_dir: Location
    inputs: Settings = Field(default_factory=dict)
    common: Settings = Field(default_factory=dict)
    stages: Annotated[dict[str, Settings | None], Field(min_length=1)]
    tables: dict[str, Settings | None] = Field(default_factory=dict)


class Recipe(NamedTuple):
    directory: Path
    trials: list[StageRun]  # in execution order
    tables: list[PlannedTable]


def load_recipe(path: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    settings = read_settings(find_config(path), _merge_stage_bases, RecipeKeys)
    recipe = validate_config(RecipeFile, settings, keep_scalars=True)
    recipe, override_layers = _apply_overrides(recipe, list(overrides))
    trials: list[StageRun] = []
    for name, stage in recipe.stages.items():
        if stage is None:
            continue
        with prefix_errors(f"stage {name}"):
            layers = [(None, recipe.common), (name, stage), *override_layers]
            stage_trials = list(_expand_stage(recipe, format_label(name), layers, trials))
        for trial in stage_trials:
            with prefix_errors(f"stage {trial.name}"):
                trial.build_config()
        trials += stage_trials
    if not trials:
        raise UserError("stages: expected at least one stage, but all are null")
    tables = []
    for title in filter(recipe.tables.get, recipe.tables):
        with prefix_errors(f"table {title}"):
            layout = validate_config(TableLayout, recipe.tables[title] or {})
            tables.append(plan_table(title, layout, trials, recipe.stages))
    return Recipe(resolve_path(recipe.output_dir), trials, tables)


def _merge_stage_bases(recipe: Settings, file: Path) -> Settings:
    """Merge `common` and each stage into their `base` files, which are relative to `file`."""

    def merge_base(settings: Any) -> Any:
        if not isinstance(settings, dict) or "base" not in settings:
            return settings
        settings = dict(settings)
        base = read_settings(find_config(str(settings.pop("base")), file), annotation=StageKeys)
        base.pop("output_dir", None)
        return merge_settings(base, settings, StageKeys)

    if "common" in recipe:
        with prefix_errors("common.base"):
            recipe["common"] = merge_base(recipe["common"])
    if isinstance(stages := recipe.get("stages"), dict):
        for name in stages:
            with prefix_errors(f"stage {name}: base"):
                stages[name] = merge_base(stages[name])
    return recipe


def _apply_overrides(recipe: RecipeFile, overrides: list[str]) -> tuple[RecipeFile, list[Layer]]:
    """Overrides of stage keys are returned as layers, which take precedence over variants."""
    layers: list[Layer] = []
    # Inputs come first, since an override of `common` may change one key of an input there.
    for override in sorted(overrides, key=lambda override: not override.startswith("inputs")):
        [(key, value)] = _parse_recipe_override(override, recipe).items()
        if key not in RecipeFile.model_fields:
            layers.append((None, {key: value}))
            continue
        validate_config(RecipeFile, dict(recipe) | {key: value}, keep_scalars=True)
        old = getattr(recipe, key)
        if key in ("inputs", "stages") and (unknown := [name for name in value if name not in old]):
            raise UserError(f"{key}.{unknown[0]}: the recipe's {key} are [{', '.join(old)}]")
        if key == "stages":
            layers += [(name, settings) for name, settings in value.items() if settings]
            value = old | {name: None for name, settings in value.items() if settings is None}
        elif key == "inputs":
            is_dotted = all(isinstance(input_value, KeyPath) for input_value in value.values())
            value = merge_settings(old, value, Any) if is_dotted else old | value
        elif key == "common":
            value = merge_settings(_substitute_inputs(old, recipe.inputs), value, StageKeys)
        elif key == "tables":
            value = merge_settings(old, value, dict[str, TableLayout])
        recipe = recipe.model_copy(update={key: value})
    return recipe, layers


def _parse_recipe_override(override: str, recipe: RecipeFile) -> Settings:
    prefixes = ["", "common.", *(f"stages.{name}." for name in recipe.stages)]
    key, equals, text = override.partition("=")
    prefix, _, axis = key.partition("grid.")
    if equals and axis and prefix in prefixes:  # the dots in an axis are part of its name
        with prefix_errors(key):
            return nest_dotted_key(f"{prefix}grid", {axis: parse_value(Any, text)})
    name = key.removeprefix("inputs.")
    if equals and name != key and name in recipe.inputs:
        input_type = _INPUT_TYPES.get(type(recipe.inputs[name]), Any)
        with prefix_errors(key):
            return {"inputs": {name: parse_value(input_type, text)}}
    return parse_override(override, RecipeKeys | StageKeys)


def _substitute_inputs(settings: Settings, inputs: Settings) -> Settings:
    def resolve_input(reference: Reference, key: str) -> Any:
        if reference.tag == "!input" and reference.name not in inputs:
            raise UserError(f"{key}: {reference} is not one of the inputs [{', '.join(inputs)}]")
        return inputs[reference.name] if reference.tag == "!input" else reference

    return replace_references(settings, resolve_input)


def _expand_stage(
    recipe: RecipeFile, stage: str, layers: list[Layer], earlier_trials: list[StageRun]
) -> Iterator[StageRun]:
    layers = [
        (scope, _substitute_inputs(layer, recipe.inputs))
        for scope, layer in layers
        if scope in (None, stage)
    ]
    merge_layers = functools.partial(merge_settings, annotation=StageKeys)
    merged = functools.reduce(merge_layers, (layer for _, layer in layers))
    if (name := merged.get("command")) not in list(COMMANDS):
        raise UserError(f"command: expected one of {', '.join(COMMANDS)}, got {name!r}")
    # A layer for all stages may have keys that only other commands accept.
    foreign_keys = {key for command in COMMANDS.values() for key in command.schema.model_fields}
    foreign_keys -= COMMANDS[name].schema.model_fields.keys()
    common, stage_settings, *overrides = (
        {key: value for key, value in layer.items() if scope or key not in foreign_keys}
        for scope, layer in layers
    )
    for axis_values in expand_sweep(merged.get("grid") or {}):
        swept = [value.settings for value in axis_values]
        settings = functools.reduce(merge_settings, [common, stage_settings, *swept, *overrides])
        settings = {key: value for key, value in settings.items() if key not in ("command", "grid")}
        if (output_key := COMMANDS[name].output_key) in settings:
            raise UserError(f"{output_key}: the recipe sets this key for each stage; remove it")
        for value in axis_values:
            value.check_not_overridden(settings)
        point = {value.axis: value.label for value in axis_values}
        trial = StageRun(recipe.output_dir, stage, point, name, settings, {})
        yield from inherit_sweep(trial, earlier_trials)
