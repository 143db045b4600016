"""Multiple-choice rows. The options may be in the question, in a list or object, or in columns."""

import math
import random
import re
import reprlib
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxdistill.data.row_fields import as_list, get_fields, normalize_label
from jaxdistill.rewards.options import read_option
from jaxdistill.utils.errors import UserError

_LETTERS = string.ascii_uppercase
_OPTION_COLUMN = re.compile(r"(?:option|choice)[ _-]?([a-z]|\d\d?)|op([a-e])|([a-z])")
_TEXT_FIELDS = ("text", "content", "value", "option")
_LABEL_FIELDS = ("label", "key", "letter", "id")


class Options(NamedTuple):
    texts: dict[str, str]  # by letter; an empty option is absent, and its letter is skipped
    letters: dict[str, str]  # by the label that the row gives the option, if that is a number
    is_shuffled: bool = False


def pop_options(row: dict[str, Any]) -> Options:
    """Remove the option columns from `row`, and set its `answer` if one of them holds it."""
    columns = {normalize_label(column): column for column in row}
    if shuffled := pop_answer_columns(row, columns):
        return _label_options(shuffled)._replace(is_shuffled=True)
    list_columns = [columns[label] for label in ("choices", "options") if label in columns]
    found = [_read_cell(cell, name) for name in list_columns if _to_text(cell := row.pop(name))]
    found = [options for options in found if options.texts]
    if len(found) > 1 and found[0] != found[1]:
        raise UserError("the columns choices and options list different options; remove one")
    return found[0] if found else _pop_option_columns(row, columns)


def pop_answer_columns(row: dict[str, Any], columns: Mapping[str, str]) -> list[Any]:
    """Turn GPQA's correct and incorrect answers into `row["answer"]` and shuffled options."""
    correct = row.pop(columns["correct answer"]) if "correct answer" in columns else None
    if correct is not None:
        row["answer"] = correct
    incorrect = [row.pop(columns[name]) for name in columns if name.startswith("incorrect answer")]
    if not incorrect:
        return []
    cells = [correct, *incorrect]
    order = random.Random(repr(list(map(str, cells)))).sample(range(len(cells)), len(cells))
    row["answer"] = _LETTERS[order.index(0)]
    return [cells[index] for index in order]


def append_options(question: str, options: Options) -> str:
    lines = "".join(f"\n{letter}. {text}" for letter, text in options.texts.items())
    instruction = "Answer with the letter of the right option."
    return f"{question}\n{lines}\n\n{instruction}" if lines else question


class AnswerKeys:
    """Reads each answer as a label, a text, or an index from 0, as MMLU's numbers are.

    An answer such as C among the options C, O, N and H is ambiguous. The file's other rows must
    then determine which interpretation applies.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[str, str, bool, dict[str, set[str]]]] = []

    def add_row(self, location: str, answer: str, options: Options, is_integer: bool) -> str:
        """Register the next row. Return the letters that `answer` could mean."""
        letters = options.texts.keys() or set(_LETTERS)
        is_index = answer.isdecimal() and len(answer) < 3 and options.texts and not options.letters
        matches: dict[str, set[Any]] = {
            "label": {options.letters.get(answer) or read_option(answer)} & letters,
            "index": set(_LETTERS[int(answer) :][:1] if is_index else ()) & letters,
            "text": {letter for letter, text in options.texts.items() if text == answer},
        }
        if options.is_shuffled:
            matches["text"] = set()
        if not (candidates := set().union(*matches.values())):
            expected = "an option's letter, text or 0-based index"
            raise UserError(f"the answer {answer!r} is not {expected}")
        self._rows.append((location, answer, is_integer, matches))
        return "".join(sorted(candidates))

    def resolve_letters(self) -> list[str]:
        """Return each row's letter, or raise for the first row that stays ambiguous."""
        conventions = ("label", "index", "text")
        common = [name for name in conventions if all(found[name] for *_, found in self._rows)]
        letters = []
        for location, answer, is_integer, matches in self._rows:
            applicable = common or conventions
            if is_integer and "index" in applicable and matches["index"]:
                applicable = ["index"]
            candidates = set().union(*(matches[convention] for convention in applicable))
            if len(candidates) > 1:
                raise UserError(
                    f"{location}: the answer {answer!r} could mean "
                    f"{' or '.join(sorted(candidates))}; write its letter in parentheses, as (A)"
                )
            letters.append(candidates.pop())
        return letters


def _read_cell(cell: Any, column: str) -> Options:
    """Read a list of texts or of labeled objects, an object by label, or ARC's parallel lists."""
    items = as_list(cell, column)
    if not any(isinstance(item, Mapping) for item in items):
        return _label_options(items)
    objects = [get_fields(item, f"each option in {column}") for item in items]
    text_field = next((name for name in _TEXT_FIELDS if name in objects[0]), None)
    if text_field is None:
        pairs = [pair for fields in objects for pair in fields.items()]
        return _label_options([text for _, text in pairs], [label for label, _ in pairs])
    label_field = next((name for name in _LABEL_FIELDS if name in objects[0]), "")
    texts, labels = ([fields.get(name) for fields in objects] for name in (text_field, label_field))
    if len(objects) == 1 and isinstance(texts[0], list):
        return _label_options(texts[0], as_list(labels[0], "label") if label_field else None)
    return _label_options(texts, labels if label_field else None)


def _pop_option_columns(row: dict[str, Any], names: Mapping[str, str]) -> Options:
    matches = filter(None, map(_OPTION_COLUMN.fullmatch, names))
    columns = {"".join(match.groups("")): names[match[0]] for match in matches}
    # A column such as `n` or `q`, far from the run of letters that starts at A, is not an option.
    letters = sorted(label for label in columns if label.isalpha())
    labels = [letter for i, letter in enumerate(letters) if _LETTERS.index(letter.upper()) <= i + 2]
    labels = labels if "a" in labels else []
    labels = labels or sorted((label for label in columns if label.isdecimal()), key=int)
    options = _label_options([row.pop(columns[label]) for label in labels], labels)
    return options._replace(letters={})  # `choice1` does not tell whether the answers start at 1


def _label_options(cells: Sequence[Any], labels: Sequence[Any] | None = None) -> Options:
    if len(cells) > len(_LETTERS):
        raise UserError(f"the row has {len(cells)} options, expected at most {len(_LETTERS)}")
    letters, letter_by_number = list(_LETTERS[: len(cells)]), {}
    if labels is not None:
        if len(labels) == len(cells) and all(str(label).isdecimal() for label in labels):
            letter_by_number = dict(zip(map(str, labels), letters, strict=True))
            is_valid = len(letter_by_number) == len(cells)
        else:
            letters = [read_option(str(label)) or "" for label in labels]
            is_valid = all(letters) and len(set(letters)) == len(labels) == len(cells)
        if not is_valid:
            expected = "one distinct letter or number for each option"
            raise UserError(f"the option labels are {reprlib.repr(labels)}, expected {expected}")
    texts = sorted(zip(letters, map(_to_text, cells), strict=True))
    return Options({letter: text for letter, text in texts if text}, letter_by_number)


def _to_text(cell: Any) -> str:
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_missing else str(cell).strip()
