"""Finds the spans that a response marks as its final answer. It does not interpret them."""

import re
from collections.abc import Callable
from typing import NamedTuple

_ANSWER_ELEMENT = re.compile(
    r"<(answer|final_answer|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE
)
_BOX_START = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +([^\s${}]+))")
_BOX_ALTERNATIVE = re.compile(
    r"(?:[\s$,;/({}]|\\[][(),; ]|\\q?quad|\\text|or|maybe|perhaps|possibly)*"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_FINAL_LINE = re.compile(r"####(?i: *(?:final )?answer:)?([^#\n]+)\Z")  # as in GSM8K
_STATEMENT_END = (
    r"""(?: (?:to|for) [^.\n]{1,60}?)?[*_"']*"""
    r"(?:\s+(?:is|are|(?:would|will|should|must) be)\b|\s*[:\uff1a=]|[*_]* *\n)[\s:]*(?:\*+\s+)?"
)
ANSWER_STATEMENT = re.compile(
    rf"(?i)(?:\b|_)(?<!wrong )answers?{_STATEMENT_END}|答案[是为:\uff1a\s]+"
)
OPTION_STATEMENT = re.compile(
    rf"(?i)\b(?:option|choice|letter){_STATEMENT_END}|\bI(?: would| will|'ll|'d)? "
    r"(?:choose|pick|select|go with) "
)


class Box(NamedTuple):
    content: str
    start: int
    end: int


def select_answer_element(response: str) -> str:
    """Return the content of the last `<answer>` element, unless there is none or a box follows."""
    elements = list(_ANSWER_ELEMENT.finditer(response))
    if not elements or find_boxes(response[elements[-1].end() :]):
        return response
    return elements[-1][2]


def find_boxes(text: str) -> list[Box]:
    r"""Return each outermost `\boxed{...}`. One that is never closed has no content."""
    boxes, position = [], 0
    while opening := _BOX_START.search(text, position):
        if opening[1]:
            boxes.append(Box(opening[1], opening.start(), position := opening.end()))
        elif (end := find_closing_brace(text, opening.end())) is None:
            return [*boxes, Box("", opening.start(), len(text))]
        else:
            content, position = text[opening.end() : end].strip(), end + 1
            if content:  # an empty box repeats the prompt's instruction
                boxes.append(Box(content, opening.start(), position))
    return boxes


def _separates_alternatives(gap: str) -> bool:
    return bool(_BOX_ALTERNATIVE.fullmatch(gap) and re.search("or|,", gap.replace(r"\,", "")))


def list_final_boxes(
    text: str, boxes: list[Box], is_separator: Callable[[str], object] = _separates_alternatives
) -> list[str]:
    """Return the content of the last box, after any that separators such as "or" join to it."""
    first = len(boxes) - 1
    while first > 0 and is_separator(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    return list(dict.fromkeys(box.content for box in boxes[first:]))


def find_closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.start()
    return None


def find_final_line(text: str) -> str | None:
    """Return ANSWER if `text` ends with `#### ANSWER`."""
    match = _FINAL_LINE.search(text.strip())
    return match[1].strip() if match else None


def list_statements(text: str, pattern: re.Pattern[str] = ANSWER_STATEMENT) -> list[str]:
    """Return the text between each phrase such as "the answer is" and the next, last first."""
    return pattern.split(text)[:0:-1]
