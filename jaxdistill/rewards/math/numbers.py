"""Reads a number exactly, in digits or in English words, and compares two numbers."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_RELATIVE_TOLERANCE = Fraction(1, 10**6)
_ABSOLUTE_TOLERANCE = Fraction(5, 10**7)
_FLOAT_TOLERANCE = Fraction(1, 10**14)
_MIN_ROUNDED_DIGITS = 6

_UNSIGNED = (
    r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+|(?:_\d{3})+|(?:'\d{3})+|(?:,\d\d)+,\d{3})|\d+)"
    r"(?:\.(?:\d{3}(?: \d{3})*(?: \d{1,3})|\d*))?|\.\d+"
)
_EXPONENT = r"[-+]? ?\d{1,4}"
_DECIMAL = re.compile(
    rf"(?P<mantissa>{_UNSIGNED})(?: ?[eE](?:(?P<e>[-+]?\d{{1,4}})|\{{(?P<braced>{_EXPONENT})\}})"
    rf"| ?(?:\\times|\\cdot|[xX*]) ?10 ?\^ ?[{{(] ?(?P<power>{_EXPONENT}) ?[}})])?"
)
_FRACTION = re.compile(
    rf"(?:(?P<whole>\d+)(?: and | |(?=\\)))?(?:(-?(?:{_UNSIGNED})) ?/ ?(-?(?:{_UNSIGNED}))"
    rf"|\\frac ?(?:\{{ ?(-?(?:{_UNSIGNED})) ?\}}|(\d)) ?(?:\{{ ?(-?(?:{_UNSIGNED})) ?\}}|(\d)))"
)
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar|dot) ?\{?(\d+)\}?")
_ORDINAL_SUFFIX = re.compile(r"(?<=\d) ?(?:\^\{ ?(?:st|nd|rd|th)\}|st|nd|rd|th)$")
_SIGN = re.compile(r"(?i)(-|minus |negative )?\+? ?(.*)")

_SMALL_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINAL_WORDS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_CARDINALS = {word: value for value, word in enumerate(_SMALL_WORDS.split())} | {
    word: 10 * value for value, word in enumerate(_TENS_WORDS.split(), 2)
}
_ORDINALS = {word: value for value, word in enumerate(_ORDINAL_WORDS.split(), 1)}
_DENOMINATORS = {
    word + plural: value
    for word, value in (_ORDINALS | {"quarter": 4}).items()
    for plural in ("", "s")
    if value > 2
} | {"half": 2, "halves": 2}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
SCALES |= {"crore": 10**7, "billion": 10**9, "trillion": 10**12}
NUMBER_WORDS = frozenset({*_CARDINALS, *SCALES, *_DENOMINATORS})


class Number(NamedTuple):
    value: Fraction
    resolution: Fraction | None = None  # of a decimal's last digit; None if it cannot be rounded

    def scale(self, factor: Fraction | int) -> "Number":
        return Number(self.value * factor, self.resolution and abs(self.resolution * factor))

    def is_rounding_of(self, value: Fraction) -> bool:
        return 2 * abs(self.value - value) <= (self.resolution or 0)


def parse_number(text: str) -> Number | None:
    """Return the number that all of `text` spells, in normalized notation."""
    sign = _SIGN.fullmatch(_ORDINAL_SUFFIX.sub("", text))
    if not sign:
        return None
    head, _, last_word = sign[2].rpartition(" ")
    number = _parse_digits(sign[2]) or _parse_words(sign[2])
    if not number and last_word.lower() in SCALES and (number := _parse_digits(head)):
        number = number.scale(SCALES[last_word.lower()])
    return number.scale(-1) if number and sign[1] else number


def are_close(first: Number, second: Number) -> bool:
    """Integers and fractions must be equal. A decimal may be a rounding to six digits or more."""
    difference, size = abs(first.value - second.value), abs(first.value)
    decimals = [(x, y, x.resolution) for x, y in ((first, second), (second, first)) if x.resolution]
    if not difference or not decimals:
        return not difference
    if difference <= min(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * size):
        return True
    for decimal, other, resolution in decimals:
        digits = abs(decimal.value) / resolution
        # Rounding to six places leaves fewer significant digits, as in 0.083333.
        min_digit_count = 4 if resolution == Fraction(1, 10**6) else _MIN_ROUNDED_DIGITS
        if digits >= 10 ** (min_digit_count - 1) and decimal.is_rounding_of(other.value):
            return True
        is_short = other.resolution and abs(other.value) / other.resolution < 10**12
        if digits >= 10**15 and is_short and difference <= _FLOAT_TOLERANCE * size:
            return True  # a float's representation error, as in 4.500000000000001e33
    return False


def _parse_digits(text: str) -> Number | None:
    if re.fullmatch(r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})", text):  # 1.234,5
        text = text.replace(".", "").replace(",", ".")
    if match := _DECIMAL.fullmatch(text):
        exponent = int((match["e"] or match["braced"] or match["power"] or "0").replace(" ", ""))
        decimal_count = len(match["mantissa"].partition(".")[2].replace(" ", ""))
        resolution = Fraction(1, 10**decimal_count) if decimal_count else None
        return Number(_to_fraction(match["mantissa"]), resolution).scale(Fraction(10) ** exponent)
    if match := _FRACTION.fullmatch(text):
        numerator, denominator = (_to_fraction(term) for term in match.groups()[1:] if term)
        if denominator and (not match["whole"] or 0 < numerator < denominator):
            return Number(_to_fraction(match["whole"] or "0") + numerator / denominator)
    if match := _REPEATING.fullmatch(text):
        whole, prefix, period = match.groups()
        tail = _to_fraction(period) / (10 ** len(period) - 1) / 10 ** len(prefix)
        return Number(_to_fraction(f"0{whole}.{prefix}") + tail)
    if re.fullmatch(r"0x[\dA-Fa-f]+|0b[01]+", text):
        return Number(Fraction(int(text, 0)))
    return None


def _to_fraction(digits: str) -> Fraction:
    return Fraction(Decimal(re.sub("[, _']", "", digits)))


def _parse_words(text: str) -> Number | None:
    words = ["one" if word == "a" else word for word in re.split(r",? |-", text.lower())]
    if not words[-1].isalpha() or text.lower() == "a":
        return None
    if words == ["half"]:
        words = ["one", "half"]
    if (integer := _parse_integer_words(words)) is not None and words[0:-1] != ["one"]:
        return Number(Fraction(integer))
    if words[-1] in _DENOMINATORS and words[-2:-1] and words[-2] in _CARDINALS:
        has_whole = words[-3:-2] == ["and"]
        whole = _parse_integer_words(words[:-3]) if has_whole else 0
        numerator = _parse_integer_words(words[-2:-1] if has_whole else words[:-1])
        if whole is None or numerator is None:
            return None
        return Number(whole + Fraction(numerator, _DENOMINATORS[words[-1]]))
    if "point" in words:
        index = words.index("point")
        whole = _parse_integer_words(words[:index])
        digits = [_CARDINALS.get(word, 10) for word in words[index + 1 :]]
        if whole is not None and digits and max(digits) < 10:
            return _parse_digits(f"{whole}.{''.join(map(str, digits))}")
    return None if integer is None else Number(Fraction(integer))


def _parse_integer_words(words: list[str]) -> int | None:
    total, group, limit = 0, 0, 100  # the next small word must be below `limit`
    for index, word in enumerate(words):
        is_last = index == len(words) - 1
        value = _CARDINALS.get(word, _ORDINALS.get(word) if is_last else None)
        if value is not None and value < limit:
            group, limit = group + value, 10 if value >= 20 else 0
        elif word in SCALES and (group or not index):
            group, limit = (group or 1) * SCALES[word], 100
            total, group = (total + group, 0) if SCALES[word] > 100 else (total, group)
        elif not (word == "and" and index and words[index - 1] in SCALES and not is_last):
            return None
    return total + group if words else None
