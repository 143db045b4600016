"""Loads a config from a YAML file, its `base` files and `key=value` overrides."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
from ruamel.yaml import YAMLError

from jaxdistill.config.common import Section
from jaxdistill.config.key_types import CommandConfig, resolve_scalars
from jaxdistill.config.keys import list_fields
from jaxdistill.config.merging import merge_settings
from jaxdistill.config.overrides import parse_override
from jaxdistill.config.schema import Config
from jaxdistill.config.shipped import find_config
from jaxdistill.config.yaml_text import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, dump_yaml, parse_yaml
from jaxdistill.utils.errors import UserError, format_key, prefix_errors

_MAX_REPORTED_ERRORS = 20


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a file or a shipped config, then apply overrides such as `train.steps=10`."""
    settings = read_settings(find_config(path))
    for override in overrides:
        settings = merge_settings(settings, parse_override(override, Config))
    return validate_config(Config, settings)


def validate_config[S: Section](
    section: type[S], settings: Mapping[str, Any], *, keep_scalars: bool = False
) -> S:
    """Set `keep_scalars` if the free-form values in `settings` get a schema of their own later."""
    values = settings if keep_scalars else resolve_scalars(settings, section)
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        details = error.errors()[:_MAX_REPORTED_ERRORS]
        raise UserError("\n".join(_format_error(detail, section) for detail in details)) from None


def dump_config(config: Config) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def read_settings(
    path: Path,
    adapt: Callable[[dict[str, Any], Path], dict[str, Any]] = lambda settings, _: settings,
    annotation: Any = CommandConfig,
    children: tuple[Path, ...] = (),
) -> dict[str, Any]:
    """Merge `path` over its `base` files. `adapt` transforms each file's settings first."""
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself", key="base")
    if len(children) > MAX_CONFIG_DEPTH:
        raise UserError(f"{children[0]} inherits from over {MAX_CONFIG_DEPTH} files", key="base")
    try:
        with prefix_errors(str(path)):
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise UserError(f"a config may have at most {MAX_CONFIG_BYTES:,} bytes")
            with path.open("rb") as stream:
                settings, _ = parse_yaml(stream)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must contain a mapping, such as `output_dir: runs/demo`")
    base, settings = settings.pop("base", None), adapt(settings, path)
    if base is None:
        return settings
    base_path = find_config(str(base), path)
    inherited = read_settings(base_path, adapt, annotation, (*children, path.resolve()))
    return merge_settings(inherited, settings, annotation)


def _format_error(error: Mapping[str, Any], section: type[Section]) -> str:
    key = ".".join(map(str, error["loc"]))
    return f"{format_key(key)}: {_describe_error(error, key, section)}".removeprefix(": ")


def _describe_error(error: Mapping[str, Any], key: str, section: type[Section]) -> str:
    if error["type"] == "extra_forbidden":
        if "." in str(error["loc"][-1]):
            return "in a file, nest the keys, as in `train: {steps: 100}`"
        if key in ("rollout.top_p", "rollout.top_k"):
            return "rollouts sample the full distribution, as the importance ratios require"
        keys = {name for name, _ in list_fields(section)} | set(section.model_fields)
        matches = difflib.get_close_matches(key, keys, n=1)
        return f"no such key; did you mean {matches[0]}?" if matches else "no such key"
    if error["type"] == "missing":
        example = ", as in 'data.train={path: NAME, split: SPLIT}'" if key.endswith(".path") else ""
        return f"this key is required{example}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    expected = "should be a section (see --help)" if error["type"] == "model_type" else error["msg"]
    return f"{expected.removeprefix('Input ')}, not {reprlib.repr(error['input'])}"
