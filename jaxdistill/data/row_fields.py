"""Maps a row's columns to fields such as `prompt`, and validates the types of its cells."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxdistill.data.json_text import parse_json
from jaxdistill.utils.errors import UserError, format_key

DEFAULT_COLUMN_NAMES = {
    "messages": ("messages", "conversations"),
    "prompt": ("prompt", "question", "problem", "instruction"),
    "response": ("response", "completion", "answer", "output"),
    "chosen": ("chosen", "chosen_messages"),
    "rejected": ("rejected", "rejected_messages"),
    "context": ("input", "context"),  # as in Alpaca and Dolly
    "text": ("text",),
    "tools": ("tools", "functions"),
    "domain": ("domain",),
    "answer": ("answer", "ground_truth", "final_answer", "reward_model"),
}


class RowFields(dict[str, Any]):
    """The cells of a row that have not been used yet."""

    def __init__(self, row: Any, configured: Mapping[str, str], hint: str):
        """`configured` maps fields to the user's columns; `hint` explains a missing column."""
        super().__init__(get_fields(row, "a row"))
        self._configured, self._hint, self._columns = configured, hint, list(self)

    def find_columns(self, field: str) -> list[str]:
        return [name for name in list_columns(field, self._configured) if name in self]

    def find_nonempty(self, field: str) -> list[str]:
        """A table that mixes row formats has empty cells in the columns of the other formats."""
        return [name for name in self.find_columns(field) if not is_empty(self[name])]

    def pop_field(self, field: str, optional: bool = False) -> Any:
        nonempty = self.find_nonempty(field)
        if not (names := nonempty or self.find_columns(field)):
            if optional:
                return ""
            expected = " or ".join(list_columns(field, self._configured))
            missing = f"no column named {expected} among {self._columns}"
            if field in ("domain", "answer"):
                raise UserError(missing, key=f"data.columns.{field}")
            raise UserError(f"{missing}. {self._hint}")
        # Some data sets store each conversation twice, in OpenAI's form and in ShareGPT's.
        if field != "messages" and any(self[name] != self[names[0]] for name in nonempty):
            key = format_key(f"data.columns.{field}")
            raise UserError(f"any of {names} could be the {field}; choose with {key}")
        return self.pop(names[0])


def list_columns(field: str, configured: Mapping[str, str]) -> tuple[str, ...]:
    """Return the columns that may contain `field`: the one in `configured`, or the defaults."""
    return (configured[field],) if field in configured else DEFAULT_COLUMN_NAMES[field]


def get_fields(value: Any, description: str) -> dict[str, Any]:
    """Return `value` with normalized keys, and with "" for null and NaN."""
    if not isinstance(value, Mapping):
        raise UserError(f"{description} must be an object, not {reprlib.repr(value)}")
    fields = {normalize_label(name): "" if _is_null(cell) else cell for name, cell in value.items()}
    if len(fields) < len(value):
        raise UserError(f"two names differ only in letter case or spacing: {list(value)}")
    return fields


def _is_null(value: Any) -> bool:
    return value is None or (type(value) is float and math.isnan(value))


def is_empty(value: Any) -> bool:
    return value in ("", [])


def normalize_label(name: Any) -> str:
    return str(name).strip().lower()


def as_text(value: Any, description: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{description} must be text, not {reprlib.repr(value)}")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError as error:
        raise UserError(f"{description} contains an unpaired Unicode surrogate") from error


def as_list(value: Any, description: str) -> list[Any]:
    """Accept a list or a single object, either of which may be JSON text, as in a CSV cell."""
    if isinstance(value, str):
        try:
            value = parse_json(value.strip() or "[]")
        except json.JSONDecodeError as error:
            message = f"{description}: not valid JSON ({error.msg}): {reprlib.repr(value)}"
            raise UserError(message) from error
    if not isinstance(value, list | dict | None):
        raise UserError(f"{description} must be a list, not {reprlib.repr(value)}")
    return [value] if isinstance(value, dict) else value or []
