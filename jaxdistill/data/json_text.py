"""JSON parsing that preserves the text of numbers, so that 1.50 is not trained as 1.5."""

import collections
import contextlib
import itertools
import json
from typing import Any

from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError

MAX_NESTING_DEPTH = 100
_DEPTH_MESSAGE = f"lists and objects may be nested at most {MAX_NESTING_DEPTH} levels deep"


class _Number(str):
    """A JSON number, as it was written."""


class TableCell(str):
    """A CSV or TSV cell that starts with `[` or `{`. Its column decides whether it is JSON."""


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and get_data_version() > 1:
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"a JSON object has the key {key!r} more than once")
    return fields


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, object_pairs_hook=_build_object)


def parse_json(text: str) -> Any:
    """Parse `text`. Raise `UserError` for a repeated key, or nesting past `MAX_NESTING_DEPTH`."""
    value, end = parse_json_prefix(text, len(text) - len(text.lstrip()))
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def parse_json_prefix(text: str, start: int) -> tuple[Any, int]:
    """Return the value at index `start` of `text`, and the index after it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError as error:
        raise UserError(_DEPTH_MESSAGE) from error
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING_DEPTH:
        check_nesting_depth(value)
    return value, end


def check_nesting_depth(value: Any) -> None:
    """Reject a value that would overflow the stack in recursive code, such as a chat template."""
    if get_data_version() == 1:
        return
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        children = (item.values() if isinstance(item, dict) else item for item in containers)
        level = list(itertools.chain.from_iterable(children))
    raise UserError(_DEPTH_MESSAGE)


def parse_table_cell(value: Any) -> Any:
    """Return the list or object in a `TableCell`, or else its text. Other values are unchanged."""
    if not isinstance(value, TableCell):
        return value
    with contextlib.suppress(json.JSONDecodeError):
        return parse_json(value)
    return str(value)


def to_json(value: Any) -> str:
    """Invert `parse_json`. A value with no JSON type, such as a Parquet date, becomes a string."""
    value = parse_table_cell(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(str(k))}: {to_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_json, value)) + "]"
    if isinstance(value, _Number):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()  # escapes unpaired surrogates
