"""Stores a run's template variables and system prompt as defaults in its chat template.

Each default is one line before the template. Chat templates are rendered with `trim_blocks`, so
these lines add no output.
"""

import ast
import contextlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import pydantic_core

_SYSTEM_PREFIX = (
    "{% if messages and messages[0]['role'] != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': "
)
_SYSTEM_SUFFIX = "}] + messages | list %}{% endif %}\n"
_SYSTEM_LINE = re.compile(f"{re.escape(_SYSTEM_PREFIX)}(.*){re.escape(_SYSTEM_SUFFIX)}")


def add_default_variables(
    template: str, variables: Mapping[str, Any], special_token_names: Collection[str] = ()
) -> str:
    """Return `template` with `variables` as defaults, replacing an earlier export's values."""
    for name, value in sorted(variables.items()):
        condition = f"{name} is not defined"
        if name in special_token_names:  # the tokenizer always defines these
            condition = "true"
        elif name in ("tools", "documents"):  # `transformers` defaults these to None
            condition += f" or {name} is none"
        prefix, suffix = f"{{% if {condition} %}}{{% set {name} = ", " %}{% endif %}\n"
        template = re.sub(f"(?m)^{re.escape(prefix)}.*{re.escape(suffix)}", "", template)
        template = f"{prefix}{pydantic_core.to_jsonable_python(value)!r}{suffix}{template}"
    return template


def add_default_system_prompt(template: str, system_prompt: str) -> str:
    """Return `template` with `system_prompt` for conversations that have no system turn."""
    return f"{_SYSTEM_PREFIX}{system_prompt!r}{_SYSTEM_SUFFIX}{template}"


def split_default_system_prompt(template: str) -> tuple[str, str | None]:
    """Invert `add_default_system_prompt`. The prompt is None if `template` has no such default."""
    if match := _SYSTEM_LINE.match(template):
        with contextlib.suppress(SyntaxError, ValueError):  # edited into a Jinja expression
            return template[match.end() :], str(ast.literal_eval(match[1]))
    return template, None
