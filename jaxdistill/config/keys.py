"""A schema as a flat list of dotted keys, for `--help`, suggestions and comparing configs."""

import fnmatch
import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.common import Section, Source
from jaxdistill.config.key_types import is_section_type, list_accepted_types
from jaxdistill.config.schema import FREE_ON_RESUME, Config

_HELP_INDENT, _HELP_WIDTH = 40, 100


def list_fields(
    section: type[Section] = Config, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if is_section_type(field_type := list_accepted_types(field.annotation)[0]):
            yield from list_fields(field_type, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def list_key_groups() -> Iterator[tuple[str, str, dict[str, FieldInfo]]]:
    """Yield the title, description and fields of each group of training config keys."""
    fields = dict(list_fields())
    top_level = {key: field for key, field in fields.items() if "." not in key}
    yield "Top level", "In a file, `base: FILE` also inherits another config's keys.", top_level
    for name, section in Config.model_fields.items():
        if group := {key: field for key, field in fields.items() if key.startswith(f"{name}.")}:
            yield name, get_description(section), group
    yield "A data source", "An entry of data.train or data.eval.", Source.model_fields
    yield "A benchmark", "An entry of validation or of evaluate's list.", Benchmark.model_fields


def get_description(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def format_default(key: str, field: FieldInfo) -> str:
    """Return the default of `field` as YAML, or the condition under which `key` is required."""
    if not field.is_required():
        return json.dumps(field.default, default=lambda _: None).replace('"', "")
    section = key.rpartition(".")[0]
    is_optional = section and not Config.model_fields[section].is_required()
    return f"(required if {section} is set)" if is_optional else "(required)"


def describe_keys() -> str:
    lines = []
    for title, description, fields in list_key_groups():
        lines += ["", *textwrap.wrap(f"{title}: {description}", _HELP_WIDTH)]
        for key, field in fields.items():
            lines += textwrap.wrap(
                get_description(field),
                _HELP_WIDTH,
                initial_indent=f"  {key} = {format_default(key, field)}  ".ljust(_HELP_INDENT),
                subsequent_indent=" " * _HELP_INDENT,
            )
    return "\n".join(lines)


def flatten_config(config: Section) -> dict[str, Any]:
    return dict(_flatten_mapping(config.model_dump(mode="json", exclude_none=True)))


def is_free_on_resume(key: str, *extra_patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, glob) for glob in (*FREE_ON_RESUME, *extra_patterns))


def _flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{name}.")
            if prefix in ("benchmarks.", "validation."):  # a benchmark may have no keys
                yield f"{prefix}{name}", "included"
        else:
            yield f"{prefix}{name}", value
