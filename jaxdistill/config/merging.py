"""Merges one layer of settings over another."""

from collections.abc import Mapping
from typing import Any

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.common import Source
from jaxdistill.config.key_types import CommandConfig, get_key_type, list_accepted_types
from jaxdistill.config.schema import Config, DataConfig, TrainConfig
from jaxdistill.config.yaml_text import DEPTH_MESSAGE, MAX_CONFIG_DEPTH, Reference
from jaxdistill.utils.errors import UserError

# Setting one key of a pair clears the other in earlier layers.
_EXCLUSIVE_KEYS = [
    (TrainConfig, {"steps", "epochs"}),
    (DataConfig, {"eval", "eval_share"}),
    (Config, {"teacher", "teachers"}),
    (Config, {"reward", "rewards"}),
]


class KeyPath(dict[str, Any]):
    """One level of a dotted key. Unlike a written mapping, it never replaces its siblings."""


def nest_dotted_key(key: str, value: Any) -> dict[str, Any]:
    """Return the settings that set the dotted `key` to `value`."""
    if key.count(".") >= MAX_CONFIG_DEPTH:
        raise UserError(DEPTH_MESSAGE)
    for name in reversed(key.split(".")):
        value = KeyPath({name: value})
    return value


def merge_settings(
    earlier: Mapping[str, Any], later: Mapping[str, Any], annotation: Any = CommandConfig
) -> dict[str, Any]:
    """Return `later` over `earlier`, both of which are settings of the type `annotation`."""
    accepted_types = list_accepted_types(annotation)
    assigned = {key for key, value in later.items() if value is not None}
    cleared = {
        key
        for section, pair in _EXCLUSIVE_KEYS
        for key in pair
        if section in accepted_types and assigned & (pair - {key})
    }
    merged = {key: value for key, value in earlier.items() if key not in cleared}
    for key, value in later.items():
        merged[key] = _merge_values(merged.get(key), value, get_key_type(annotation, key))
    return merged


def _merge_values(earlier: Any, later: Any, annotation: Any) -> Any:
    if not isinstance(later, dict):
        return later
    if isinstance(later, KeyPath):
        earlier = _expand_shorthand(earlier, annotation)
    elif "path" in later and Source in list_accepted_types(annotation):
        return later  # another data source must not inherit a split or columns
    return merge_settings(earlier, later, annotation) if isinstance(earlier, dict) else later


def _expand_shorthand(value: Any, annotation: Any) -> Any:
    """Return the mapping form of a single data source or of a list of benchmark names."""
    if Source in list_accepted_types(annotation):
        source = value[0] if isinstance(value, list) and len(value) == 1 else value
        return {"path": source} if isinstance(source, str | Reference) else source
    is_name_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
    if is_name_list and Benchmark in list_accepted_types(get_key_type(annotation, "*")):
        return {name: {} for name in value}
    return value
