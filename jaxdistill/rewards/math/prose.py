"""Finds the values in running text: numbers with their units, formulas, dates and times."""

import re
from typing import NamedTuple

from jaxdistill.rewards.math import units
from jaxdistill.rewards.math.comparison import is_quantity
from jaxdistill.rewards.math.datetimes import MOMENT_PATTERN
from jaxdistill.rewards.math.notation import normalize_notation
from jaxdistill.rewards.math.numbers import SCALES

_MATH_SPAN = (
    r"\\begin\{\w?matrix\}[\s\S]{1,2000}?\\end\{\w?matrix\}|\$\$[^$]+\$\$|\\\[[\s\S]{1,2000}?\\\]|\\\(.{1,2000}?\\\)"
    r"|(?<![\\\d])\$(?![\d,.]+ +[A-Za-z]{2})(?:\\.|[^$\n\\])+\$(?!\d)"  # not between two prices
)
_TEXT_GROUP = r"\\(?:text|mathrm|mbox)\{[^{}]*\}"
_CJK = "\u3000-\u303f\u4e00-\u9fff\uff0c\uff1a"
# Tokens end at whitespace, but a formula, a date or a time is one token.
_TOKEN = re.compile(rf"\n|(?:{_MATH_SPAN}|{MOMENT_PATTERN}|{_TEXT_GROUP}|[^\s{_CJK}])+|[{_CJK}]+")
_HAS_VALUE = re.compile(r"\d|[¼-¾⅐-⅞π∞]|\\(?!times|cdot|div|approx)[A-Za-z(\[]|\$.+\$")
_IDENTIFIER = re.compile(r"(?!sqrt|log|sin|cos|tan)[A-Za-z]{2,}-?\d\w*\W*|</?\w+>|#\d+\W*")
_OPERATOR = re.compile(
    r"[-+*/^=<>x\u00d7\u2212·÷±≈≤≥]|[<>*]=|\*\*|\\(?:times|cdot|div|approx|cup|in|pm|[lg]eq?)"
)
_VARIABLE = re.compile(r"[-(]*(?:[A-Za-z]|pi)\)*")
_CURRENCY = re.compile(r"USD|EUR|GBP|INR|Rs\.?|\\?\$|[€£¥₹]")
_NEGATION = re.compile(r"(?i)(?:not|n't)(?: be| equal)?$|\b(?:than|except)$|≠$")
_ALTERNATIVE = re.compile(
    r"(?:[a-z]+,? ){0,2}\(?(?:or|(?:or,? |but )?(?:maybe|perhaps|possibly|probably),?)"
)
_PUNCTUATION = ".,;:!?"
_MAX_GAP_TOKEN_COUNT = 8  # operators with no operand between them


class Span(NamedTuple):
    text: str
    token_index: int


def take_sentence(text: str) -> str:
    """Return the first sentence or line of `text`."""
    for token in _TOKEN.finditer(text := text.lstrip()):
        word = token[0].rstrip('*"').removesuffix(r"\!")
        if word == "\n" or word.endswith((".", "!", "?", "。")):
            return text[: token.end()].strip()
    return text


def find_values(text: str, joins_lists: bool) -> list[Span]:
    """Return the values in order. Alternatives and the ends of a range are one value."""
    tokens, spans, index, last_end = _TOKEN.findall(text), list[Span](), 0, 0
    while index < len(tokens):
        if not _starts_value(tokens, index):
            index += 1
            continue
        start, index = index, _find_end(tokens, index, joins_lists)
        value = _strip_punctuation(" ".join(tokens[start:index]))
        previous = tokens[start - 1] if start else ""
        is_remark = value[:1] == "(" and start and _is_value(previous) and previous[-1] not in ".,"
        is_negated = _NEGATION.search(" ".join(tokens[max(start - 2, 0) : start]))
        if not _HAS_VALUE.search(value) or is_remark or is_negated:
            continue
        if spans and _are_alternatives(tokens, spans[-1].token_index, last_end, start):
            spans[-1] = spans[-1]._replace(text=f"{spans[-1].text} or {value}")
        else:
            spans.append(Span(value, start))
        last_end = index
    return spans


def _are_alternatives(tokens: list[str], start: int, end: int, next_start: int) -> bool:
    """Return whether the words between two values make them alternatives or a range."""
    gap = " ".join(tokens[end:next_start])
    if gap == "to":  # not in "rises from 3 to 5"
        return start == 0
    if gap == "and":
        return tokens[start - 1 : start] == ["between"]
    return bool(_ALTERNATIVE.fullmatch(gap))


def _is_value(token: str) -> bool:
    return bool(_HAS_VALUE.search(token)) and not _IDENTIFIER.fullmatch(token)


def _starts_value(tokens: list[str], index: int) -> bool:
    token, following = tokens[index], "".join(tokens[index + 1 : index + 2])
    if _CURRENCY.fullmatch(token) or token in ("negative", "minus"):
        return _is_value(following)
    return _is_value(token) or bool(_VARIABLE.fullmatch(token) and _OPERATOR.fullmatch(following))


def _find_end(tokens: list[str], start: int, joins_lists: bool) -> int:
    """Return the index after the last token of the value that begins at `start`."""
    end = start + 1
    for index in range(start + 1, len(tokens)):
        if index > end + _MAX_GAP_TOKEN_COUNT:
            break
        previous, token = tokens[index - 1].rstrip("*") or "*", tokens[index]
        word = token.strip("*").rstrip(_PUNCTUATION + "*")
        text = " ".join(tokens[max(start, index - 50) : index])
        is_open = sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))
        continues_list = previous[-1] == "," and (joins_lists or is_open or token == "or")
        is_abbreviation = previous in ("sq.", "cu.", "Rs.")
        if token == "\n" or (previous[-1] in _PUNCTUATION and not continues_list | is_abbreviation):
            break
        if _OPERATOR.fullmatch(token) or token == "or" or (token == "and" and joins_lists):
            continue
        if continues_list or _OPERATOR.fullmatch(previous) or previous in ("and", "or"):
            is_part = _is_value(token) or (word not in "aI" and _VARIABLE.fullmatch(word))
        elif _is_value(token) and token[0] != "(":
            is_part = _is_value(previous) or index == start + 1
            if not is_part:  # after a unit, only as in "1 hour 30 minutes"
                is_part = is_quantity(normalize_notation(" ".join(tokens[start : index + 2])))
        else:
            is_part = word.lower() in SCALES or _is_unit(word, is_last=word != token)
        if not is_part:
            break
        end = end if word == "per" else index + 1
    return end


def _is_unit(word: str, is_last: bool) -> bool:
    is_preposition = word == "in" and not is_last
    return word == "pi" or (not is_preposition and units.is_unit_word(normalize_notation(word)))


def _strip_punctuation(value: str) -> str:
    """Remove the punctuation and unmatched parentheses of the surrounding sentence."""
    value = value.strip("*\"'").rstrip(_PUNCTUATION + "*\"'")
    excess = sum(map(value.count, "([{")) - sum(map(value.count, ")]}"))
    if excess > 0:
        return value.removeprefix("(")
    return value.rstrip(")}").rstrip('"') if excess < 0 else value
