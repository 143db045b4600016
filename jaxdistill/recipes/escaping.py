"""Escapes labels, so that spreadsheets and Markdown renderers show them as text."""

import re
import unicodedata

_FORMULA_PREFIXES = ("=", "+", "-", "@")
# `_` inside a word, `<` before a space and a lone `&` have no meaning, and stay readable.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$#]|<(?! )|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")


def escape_csv_value(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    is_formula = unicodedata.normalize("NFKC", value).lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with its Markdown and HTML syntax escaped."""
    entities = {"|": "&#124;", "<": "&lt;", "&": "&amp;"}
    line = " ".join(text.splitlines())
    return _MARKDOWN_SYNTAX.sub(lambda match: entities.get(match[0], f"\\{match[0]}"), line)
