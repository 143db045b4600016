"""Reads the reference answer that a built-in reward compares against."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdistill.data.json_text import TableCell, parse_table_cell
from jaxdistill.data.row_fields import as_text
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError

_GROUND_TRUTH_OBJECT = re.compile(r"""\s*\{.*["']ground_truth["']\s*:""", re.DOTALL)
_PYTHON_STRING_LIST = re.compile(r"\s*\[\s*'.*'\s*\]\s*", re.DOTALL)
_MATH_DELIMITER = re.compile(r"(?<!\\)\$")
_OUTER_DELIMITERS = re.compile(r"\A\$+|\$+\Z")


def parse_answer_cell(cell: Any) -> Any:
    """Parse JSON text that contains verl's object or, in a table, a list of strings.

    Other text is the answer itself: `[1, 2]` is an interval, not a list of two answers.
    """
    if not isinstance(cell, str):
        return cell
    if _GROUND_TRUTH_OBJECT.match(cell):
        return parse_table_cell(TableCell(cell))
    value = parse_table_cell(cell)
    is_string_list = isinstance(value, list) and any(type(item) is str for item in value)
    return value if is_string_list or value == [] else str(cell)


def read_answer(cell: Any) -> str:
    """Return the text of the answer in `cell`."""
    is_version_1 = get_data_version() == 1  # which parses no JSON text, and keeps an inner `$`
    value = cell if is_version_1 else parse_answer_cell(cell)
    if isinstance(value, str) and not is_version_1:
        is_python_list = isinstance(cell, TableCell) and _PYTHON_STRING_LIST.fullmatch(value)
        if is_python_list or _GROUND_TRUTH_OBJECT.match(value):
            raise UserError(f"the answer is a list or object, but not valid JSON: {value[:80]}")
    if isinstance(value, Mapping):  # as in verl's files
        value = value.get("ground_truth", value)
    if isinstance(value, list):  # as in OlympiadBench
        delimiter = _OUTER_DELIMITERS if is_version_1 else _MATH_DELIMITER
        value = ", ".join(delimiter.sub("", as_text(part, "the answer")) for part in value)
    return as_text(value, "the answer").strip()
