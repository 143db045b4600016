"""The types that a schema accepts at a key, which decide whether `007` there is text."""

import re
import types
import typing
from typing import Annotated, Any

from jaxdistill.config.common import Section, Source
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.config.schema import Config
from jaxdistill.config.yaml_text import Scalar

CommandConfig = Config | GenerationConfig | EvaluationConfig

_ZERO_PADDED_INTEGER = re.compile(r"0\d+")


def list_accepted_types(annotation: Any) -> list[Any]:
    """Flatten a union, without None. A list also accepts one item, and a `Source` its path."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return list_accepted_types(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [accepted for member in arguments for accepted in list_accepted_types(member)]
    if origin is list:
        return [list, *list_accepted_types(arguments[0])]
    if annotation is Source:
        return [Source, str]
    return [] if annotation is types.NoneType else [annotation]


def is_section_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def is_mapping_type(annotation: Any) -> bool:
    return is_section_type(annotation) or typing.get_origin(annotation) is dict


def get_key_type(annotation: Any, *names: Any) -> Any:
    """Return the annotation at the path `names`: `Any` for a free-form or unknown key."""
    for name in names:
        members = []
        for parent in list_accepted_types(annotation):
            if typing.get_origin(parent) is dict:
                members.append(typing.get_args(parent)[1])
            elif is_section_type(parent) and name in parent.model_fields:
                members.append(parent.model_fields[name].annotation)
        annotation = typing.Union[tuple(members)] if members else Any  # noqa: UP007
    return annotation


def resolve_scalars(value: Any, annotation: Any) -> Any:
    """Replace each `Scalar` in `value` with its text if its key takes text, else with its value."""
    if isinstance(value, list):
        return [resolve_scalars(item, annotation) for item in value]
    if isinstance(value, dict):
        name_type = str if any(map(is_mapping_type, list_accepted_types(annotation))) else Any
        return {
            resolve_scalars(name, name_type): resolve_scalars(item, get_key_type(annotation, name))
            for name, item in value.items()
        }
    if not isinstance(value, Scalar):
        return value
    accepted_types = list_accepted_types(annotation)
    # In free-form options, 007 is an identifier: reading it as 7 would lose digits.
    is_identifier = Any in accepted_types and _ZERO_PADDED_INTEGER.fullmatch(value)
    return str(value) if str in accepted_types or is_identifier else value.value
