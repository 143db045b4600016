"""Recognizes answers that are words, which an algebra parser would read as products of letters."""

import re

from jaxdistill.rewards.math.numbers import parse_number

_LETTERS = r"[^\W\d_]"
_PHRASE = re.compile(rf"{_LETTERS}+(?:(?:[.,]? |'|\.|-(?={_LETTERS}{{2}})){_LETTERS}+)*[.!]?")
_SHORT_WORDS = frozenset(("no", "on", "up", "is", "it", "so", "to", "of", "in", "we", "be", "he"))
_COMMAND = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}|\\[A-Za-z]+|_\{\w+\}")
_SYNONYMS = {"true": "yes", "false": "no"}


def is_phrase(text: str) -> bool:
    """Return whether `text`, in normalized notation, consists of words that spell no number."""
    if not _PHRASE.fullmatch(text) or parse_number(text):
        return False
    if re.fullmatch("[IVX]{2}", text):  # a Roman numeral
        return True
    words = (word for word in re.findall(rf"{_LETTERS}+", text) if word not in ("and", "or"))
    return any(_is_word(word) or word[1:].islower() > word.islower() for word in words)


def count_words(text: str, min_length: int = 0) -> int:
    """Count the words of prose in `text`, apart from LaTeX commands and the "and" of a list."""
    words = re.findall(rf"(?<![\w^]){_LETTERS}+(?![\d(_^])", _COMMAND.sub(" ", text))
    return sum(_is_word(x) and len(x) >= min_length and x not in ("and", "or") for x in words)


def normalize_phrase(text: str) -> str:
    phrase = re.sub(r"[-\s]+", " ", re.sub(r"[.!']", "", text.casefold())).strip()
    phrase = re.sub(r"^(?:the|an?) (?=\w\w)", "", phrase)
    return _SYNONYMS.get(phrase, phrase)


def _is_word(word: str) -> bool:
    return len(word) > 2 or word.lower() in _SHORT_WORDS or any(ord(x) > 0x2E80 for x in word)
