"""Writes config.md from the schemas and the argument parsers: `make docs`."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from jaxdistill import export, plan, report, reproduce
from jaxdistill.cli.flags import GREEDY_HELP, ConfigFlags
from jaxdistill.config.common import InferenceConfig
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.config.keys import (
    format_default,
    get_description,
    is_free_on_resume,
    list_key_groups,
)

OUTPUT_FILE = Path(__file__).with_name("config.md")

INTRODUCTION = """# Config reference

<!-- `make docs` generates this file from the schemas in jaxdistill/config/. Edit those. -->

This page lists the config keys of [train](#train) and [plan](#plan), and the flags of
[generate](#generate), [evaluate](#evaluate), [export](#export-1), [report](#report) and
[reproduce](#reproduce). In a recipe or in Python, a flag such as `--max-new-tokens` is the key
`max_new_tokens`. [Training](training.md#configs) explains how files and overrides are merged.

## train

A key marked † may change when a run resumes. A key with an empty Default column is unset (`null`)
by default. The sections `lora`, `teacher` and `reward` are optional. Each entry of `teachers` has
the keys of `teacher`, and each entry of `rewards` has the keys of `reward`."""

BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
TYPE_NAMES = {"object": "mapping", "array": "list"}


def render_page() -> str:
    blocks = [INTRODUCTION]
    for title, description, fields in list_key_groups():
        names = {key: f"`{key}`" for key in fields}
        names |= {key: f"`{key}` †" for key in fields if is_free_on_resume(key, "distributed.*")}
        blocks += [f"### {title}", description, render_fields(fields, names)]
    blocks += ["## generate", render_flags(GenerationConfig)]
    blocks += ["## evaluate", render_flags(EvaluationConfig)]
    for command in plan, export, report, reproduce:
        parser = command.create_parser()
        blocks += [f"## {parser.prog.split()[-1]}", render_arguments(parser)]
    return "\n\n".join(blocks) + "\n"


def render_flags(schema: type[InferenceConfig]) -> str:
    flags = ConfigFlags(argparse.ArgumentParser(), schema, model={}, benchmarks={})
    names = {key: f"`{flags.format_key(key)}`" for key in schema.model_fields}
    return f"{render_fields(schema.model_fields, names)}\n| `--greedy` |  |  | {GREEDY_HELP} |"


def render_arguments(parser: argparse.ArgumentParser) -> str:
    lines = ["| Argument | Description |", "|---|---|"]
    for action in parser._actions[1:]:  # the first is --help
        name = action.option_strings[0] if action.option_strings else action.metavar
        lines.append(f"| `{name}` | {action.help} |")
    return "\n".join(lines)


def render_fields(fields: Mapping[str, FieldInfo], names: Mapping[str, str]) -> str:
    lines = ["| Name | Type | Default | Description |", "|---|---|---|---|"]
    for key, field in fields.items():
        schema = pydantic.TypeAdapter(field.rebuild_annotation()).json_schema()
        default = format_default(key, field)
        default = default.strip("()") if field.is_required() else f"`{default}`"
        description = re.sub(r"([|<*])", r"\\\1", get_description(field))
        cells = names[key], format_type(schema), "" if default == "`null`" else default, description
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        members = (member for member in schema["anyOf"] if member.get("type") != "null")
        return ", ".join(map(format_type, members))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "enum" in schema.get("items", ()):
        return f"list of {format_type(schema['items'])}"
    json_type = schema.get("type", "object")
    bounds = ", ".join(f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema)
    return f"{TYPE_NAMES.get(json_type, json_type)} {bounds}".strip()


if __name__ == "__main__":
    OUTPUT_FILE.write_text(render_page(), encoding="utf-8")
