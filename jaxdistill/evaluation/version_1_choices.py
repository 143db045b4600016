"""Multiple-choice rows under data version 1, so that a stored run's validation stays the same.

These rows were accepted when the run started, and its fingerprint detects any edit.
"""

import itertools
import string
from typing import Any

from jaxdistill.data.row_fields import as_list, normalize_label
from jaxdistill.evaluation.choices import Options, pop_answer_columns


def pop_options(row: dict[str, Any]) -> Options:
    """Remove the option columns from `row`, and set its `answer` if one of them holds it."""
    names = {normalize_label(name): name for name in row}
    if shuffled := pop_answer_columns(row, names):
        cells = shuffled
    elif column := next((name for name in ("choices", "options") if name in names), None):
        cells = as_list(row.pop(names[column]), column)
    else:
        columns = itertools.takewhile(names.__contains__, string.ascii_lowercase)
        cells = [row.pop(names[name]) for name in columns]
        cells = list(itertools.takewhile(lambda cell: cell not in ("", None), cells))
    texts = (str(cell).strip() for cell in cells)
    return Options(dict(zip(string.ascii_uppercase, texts, strict=False)), {})


def find_letter(answer: str, options: Options, is_integer: bool) -> str:
    """Read `answer` as a letter, or else as an index from 0 or an option's text."""
    if answer.upper() in list(options.texts or string.ascii_uppercase):
        return answer.upper()
    by_index = list(options.texts)[int(answer) :][:1] if answer.isdecimal() else []
    by_text = [letter for letter, text in options.texts.items() if text == answer]
    return next(iter(by_index + by_text if is_integer else by_text + by_index), answer)
