"""Decides whether an extracted answer equals the reference, by the type of value of each."""

import re
from fractions import Fraction

from jaxdistill.rewards.math import algebra, units
from jaxdistill.rewards.math.datetimes import Moment, is_same_moment, parse_moment
from jaxdistill.rewards.math.intervals import convert_inequality
from jaxdistill.rewards.math.notation import normalize_notation, split_list, split_top_level
from jaxdistill.rewards.math.numbers import Number, are_close, parse_number
from jaxdistill.rewards.math.words import count_words, is_phrase, normalize_phrase
from jaxdistill.rewards.options import read_option

_EQUALS = r"(?<![<>!])="
_VARIABLE = re.compile(r"(?:[A-Za-z]+|\\[A-Za-z]+(?: [A-Z]+)?)(?:_\{?\w+\}?)?(?:\([\w, ]+\))?")
_BASE_SUFFIX = re.compile(r"([\dA-F]+)_(?:\{ ?(\d\d?) ?\}|(\d\d?))")
_LABEL = re.compile(r"(.*[\d})])[\s~\\,;]*(\\(?:text|mathrm|mbox)\{[^{}]+\}(?:\^\{?-?\d\}?)?)")
_VALUE_WORD = re.compile(
    r"(?i)\b(?:or|not|than|maybe|plus|minus|least|most|squared|cubed|factorial|pi|[eijk]|[ap]\.?m"
    r"|hundred|thousand|[mb]illion|trillion)(?:th)?s?\b|\d(?!\d*-[a-z])|\{ ?(?:and|to|\w+ths?)\b"
)
_EULER_NUMBER = re.compile(r"(?<![A-Za-z\\])e(?![-+{]?[-+]?\w)")
_OPTION_LABEL = re.compile(r"^\([A-E]\) ?(?=[-\d\\])(?!- |\\(?:cdot|times|c[ua]p))")  # as in AMC
_INTERVAL = re.compile(r"(?:\S+ ?\\in ?)?([(\[].+,.+[)\]])")
_DECIMAL_COMMA = re.compile(r"\W*\d+,\d+\D*")
_RATIO = re.compile(r"(\d+) ?: ?(\d+)")


def are_equivalent(answer: str, reference: str) -> bool:
    if (letter := read_option(reference)) and letter == read_option(answer):
        return True
    plain = _OPTION_LABEL.sub("", normalize_notation(answer))
    if _compare(plain, _OPTION_LABEL.sub("", normalize_notation(reference))):
        return True
    (actual, actual_label), (expected, expected_label) = map(_split_label, (answer, reference))
    value_units = (units.split_quantity(value).unit for value in (actual, expected))
    if not (actual_label or expected_label) or any(value_units):
        return False
    is_same_label = actual_label == expected_label or not (actual_label and expected_label)
    return is_same_label and _compare(actual, expected)


def _split_label(text: str) -> tuple[str, str]:
    r"""Separate a final `\text{...}` that is no known unit, or the "dozen" of a count of dozens."""
    plain = normalize_notation(text)
    if dozens := re.fullmatch(r"(.*\d) (dozen)s?(?: [a-z]+)*", plain):
        return dozens[1], dozens[2]
    match = _LABEL.fullmatch(text.strip(" $."))
    if not match or _VALUE_WORD.search(match[2]) or is_quantity(plain) or parse_moment(plain):
        return plain, ""
    return normalize_notation(match[1]), _remove_spaces(normalize_notation(match[2]))


def _compare(answer: str, reference: str) -> bool:
    """Each rule returns a verdict for the types that it knows, and None for others."""
    if not answer or _remove_spaces(answer) == _remove_spaces(reference):
        return bool(answer)
    for rule in _RULES:
        if (verdict := rule(answer, reference)) is not None:
            return verdict
    return _compare_quantities(answer, reference)


def _compare_moments(answer: str, reference: str) -> bool | None:
    actual, expected = parse_moment(answer), parse_moment(reference)
    if actual and expected:
        return is_same_moment(actual, expected)
    if not (actual or expected) or _has_equals(answer) != _has_equals(reference):
        return None
    if compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", reference if actual else answer):
        return parse_moment("-".join(compact.groups())) == (actual or expected)
    if ratio := _RATIO.fullmatch(answer if actual else reference):  # 5:12 may be 5/12, never 10/24
        other = _remove_spaces(reference if actual else answer)
        if other in (f"{ratio[1]}/{ratio[2]}", rf"\frac{{{ratio[1]}}}{{{ratio[2]}}}"):
            return True
    return bool(actual and _is_whole_hour(actual, reference))


def _is_whole_hour(moment: Moment, reference: str) -> bool:
    """GSM8K writes 4 for 4 pm."""
    if moment.date or moment.seconds is None or not re.fullmatch(r"\d\d?", reference):
        return False
    return int(reference) * 3600 in (moment.seconds, moment.seconds % 43200 or 43200)


def _compare_intervals(answer: str, reference: str) -> bool | None:
    """An inequality on one side may equal an interval on the other."""
    if (interval := _INTERVAL.fullmatch(reference)) and (actual := convert_inequality(answer)):
        return _compare(actual, interval[1])
    if (interval := _INTERVAL.fullmatch(answer)) and (expected := convert_inequality(reference)):
        return _compare(interval[1], expected)
    return None


def _compare_lists(answer: str, reference: str) -> bool | None:
    """The items of a bare list may come in any order."""
    if is_quantity(reference) and _DECIMAL_COMMA.fullmatch(answer) and not is_quantity(answer):
        return _compare(answer.replace(",", "."), reference)
    actual = [answer] if is_quantity(answer) else split_list(answer)
    expected = [reference] if is_quantity(reference) else split_list(reference)
    if len(expected) == 1 < len(actual) and " or " in answer and _is_restated(actual, reference):
        return True
    if len(actual) != len(expected) or len(actual) == 1:
        return None
    for item in expected:
        match = next((candidate for candidate in actual if _compare(candidate, item)), None)
        if match is None:
            return False
        actual.remove(match)
    return True


def _is_restated(items: list[str], reference: str) -> bool:
    """Return whether `items` are spellings of `reference`, as in "14/3 or 4.67"."""
    match = next((x for x in items if _compare(x, reference)), None) if len(items) <= 3 else None
    if match is None:
        return False
    exact = parse_number(match) or _evaluate(match)
    return all(
        _compare(item, match)
        or (exact and (number := parse_number(item)) and number.is_rounding_of(exact.value))
        for item in items
    )


def _compare_tuples(answer: str, reference: str) -> bool | None:
    """Tuples and intervals, item by item."""
    brackets = answer[0] + answer[-1]
    if brackets not in ("()", "[]", "(]", "[)") or brackets != reference[:1] + reference[-1:]:
        return None
    if any(len(split_top_level(text, r"\\cup|[-+*/]|\\times")) > 1 for text in (answer, reference)):
        return None
    actual, expected = (split_list(text[1:-1]) for text in (answer, reference))
    if len(actual) != len(expected) or len(actual) == 1:
        return None
    return all(map(_compare, actual, expected))


def _compare_equations(answer: str, reference: str) -> bool | None:
    """Reduce `x = 5` to 5 where the other side is a value, or assigns the same variable."""
    if len(split_list(answer)) > 1 or len(split_list(reference)) > 1:
        return None
    actual, expected = split_top_level(answer, _EQUALS), split_top_level(reference, _EQUALS)
    if len(expected) == 1:
        return _compare(actual[-1], reference) if len(actual) > 1 else None
    is_same_target = len(actual) == 1 or _remove_spaces(actual[0]) == _remove_spaces(expected[0])
    if is_same_target and _VARIABLE.fullmatch(expected[0]):
        return _compare(actual[-1], expected[-1])
    return None


def _compare_approximations(answer: str, reference: str) -> bool | None:
    r"""In `a \approx b`, b counts only if a is a variable or rounds to b."""
    if len(expected := split_top_level(reference, r"\\approx")) == 2:
        values = (x for x in expected if (x and not _VARIABLE.fullmatch(x)) or x == r"\pi")
        return any(_compare(answer, value) for value in values)
    if len(actual := split_top_level(answer, r"\\approx")) != 2:
        return None
    exact, rounded = actual
    if exact and _compare(exact, reference):
        return True
    value, number = algebra.evaluate_constant(exact), _read_number(rounded)
    is_consistent = value is None or (number and number.is_rounding_of(value))
    return bool(is_consistent) and _compare(rounded, reference)


def _compare_phrases(answer: str, reference: str) -> bool | None:
    if any(is_phrase(text) and not is_quantity(text) for text in (answer, reference)):
        return normalize_phrase(answer) == normalize_phrase(reference)
    return None


def _compare_ratios(answer: str, reference: str) -> bool | None:
    """The algebra would divide 1:2:3 from left to right, and so equate it with 1:3:2."""
    actual, expected = split_top_level(answer, ":"), split_top_level(reference, ":")
    if max(len(actual), len(expected)) < 3:
        return None
    quotients = [[rf"\frac{{{x}}}{{{first}}}" for x in rest] for first, *rest in (actual, expected)]
    return len(actual) == len(expected) and all(map(algebra.are_equal_expressions, *quotients))


def _compare_bases(answer: str, reference: str) -> bool | None:
    """The base of 52_8 may be omitted, but not changed."""
    actual, expected = _BASE_SUFFIX.fullmatch(answer), _BASE_SUFFIX.fullmatch(reference)
    if actual and expected:
        return (actual[1], actual[2] or actual[3]) == (expected[1], expected[2] or expected[3])
    if any(match and match[1][0].isdecimal() for match in (actual, expected)):
        return (actual[1] if actual else answer) == (expected[1] if expected else reference)
    return None


_RULES = (
    _compare_moments,
    _compare_intervals,
    _compare_lists,
    _compare_tuples,
    _compare_equations,
    _compare_approximations,
    _compare_phrases,
    _compare_ratios,
    _compare_bases,
)


def _compare_quantities(answer: str, reference: str) -> bool:
    """Either side may omit the unit. If both have one, the answer is converted."""
    actual = units.split_quantity(answer, bool(units.split_quantity(reference).unit))
    expected = units.split_quantity(reference, bool(actual.unit))
    if actual.unit and expected.unit:
        factor = units.find_conversion(actual.unit, expected.unit)
        return factor is not None and _compare_values(actual.value, expected.value, factor)
    if units.PERCENT in (actual.unit, expected.unit):
        scale = Fraction(1, 100) if actual.unit else Fraction(100)
        if _compare_values(actual.value, expected.value, scale):
            return True
        # A reference below 1 is a proportion, not a percentage without its sign.
        if actual.unit and (number := parse_number(expected.value)) and abs(number.value) < 1:
            return False
    if _compare_values(actual.value, expected.value):
        return True
    # The m of `2 m` may also be a variable.
    is_symbolic = any(not x.unit and re.search("[A-Za-z]", x.value) for x in (actual, expected))
    return is_symbolic and bool(actual.unit or expected.unit) and _compare_values(answer, reference)


def _compare_values(answer: str, reference: str, factor: Fraction = Fraction(1)) -> bool:
    """Return whether `answer` times `factor` is `reference`."""
    if any(_EULER_NUMBER.search(text) for text in (answer, reference)):  # so 2e-1 is a difference
        answer, reference = (re.sub(r"e(?=[-+])", "e ", text) for text in (answer, reference))
    actual, expected = parse_number(answer), parse_number(reference)
    literal = actual or expected
    if literal and literal.resolution and literal.value:  # a decimal may round a constant
        actual, expected = actual or _evaluate(answer), expected or _evaluate(reference)
    if actual and expected:
        return are_close(actual.scale(factor), expected)
    if any(not x and count_words(text, 4) for x, text in ((actual, answer), (expected, reference))):
        return _remove_spaces(answer).casefold() == _remove_spaces(reference).casefold()
    answer, reference = _to_latex(answer), _to_latex(reference)
    if factor != 1:
        answer = rf"\frac{{{factor.numerator}}}{{{factor.denominator}}} \cdot ({answer})"
    return algebra.are_equal_expressions(answer, reference)


def is_quantity(text: str) -> bool:
    """Return whether `text`, in normalized notation, is one number with or without a unit."""
    return _read_number(text) is not None


def _read_number(text: str) -> Number | None:
    return parse_number(text) or parse_number(units.split_quantity(text).value)


def _evaluate(text: str) -> Number | None:
    value = None if count_words(text, 4) else algebra.evaluate_constant(text)
    return None if value is None else Number(value)


def _to_latex(text: str) -> str:
    number = parse_number(text)
    if number is None or max(map(int.bit_length, number.value.as_integer_ratio())) > 14_000:
        return text  # Python does not print an integer of more than 4,300 digits
    numerator, denominator = number.value.as_integer_ratio()
    return str(numerator) if denominator == 1 else rf"\frac{{{numerator}}}{{{denominator}}}"


def _has_equals(text: str) -> bool:
    return len(split_top_level(text, _EQUALS)) > 1


def _remove_spaces(text: str) -> str:
    """Keep those between digits, since 1 1/2 is not 11/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
