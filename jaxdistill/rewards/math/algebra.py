"""Compares LaTeX expressions with math-verify, at a precision that suits their constants."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

_MAX_EXTRA_DIGITS = 10_000
_MAX_EXPRESSION_LENGTH = 2000
_MAX_DEPTH = 30
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,4})(?![\d.])")


def are_equal_expressions(answer: str, reference: str) -> bool:
    expressions = _parse(reference), _parse(answer)
    if any(expression is None for expression in expressions):
        return False
    # The library's tolerances are absolute, so they must shrink with the smallest constant.
    exponents = [0, *(x for expression in expressions for x in _list_exponents(expression))]
    return _import_math_verify().verify(
        *expressions,
        float_rounding=6 - min(exponents),
        numeric_precision=30 + max(map(abs, exponents)),
        timeout_seconds=None,  # its own timeout would be reported as a wrong answer
    )


def evaluate_constant(text: str) -> Fraction | None:
    """Return the value of a real constant expression to 50 digits."""
    value = _evaluate(_parse(text), 50)
    if value is None or not value.is_Float or not -_MAX_EXTRA_DIGITS < _get_exponent(value) < 4000:
        return None
    return Fraction(str(value))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    # The parser is slow on long or deep input, and would read "3 4" as a mixed number.
    if len(text) > _MAX_EXPRESSION_LENGTH or re.match(r"[-\d.]*\d \d", text):
        return None
    if max(itertools.accumulate((x in "([{") - (x in ")]}") for x in text), default=0) > _MAX_DEPTH:
        return None
    math_verify = _import_math_verify()
    # With `units`, the library would remove the variables of `2t` and `3ab`.
    normalization = math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
    )
    config = math_verify.LatexExtractionConfig(
        boxed_match_priority=-1, normalization_config=normalization
    )
    text = _SCIENTIFIC.sub(r"(\1 \\cdot 10^{\2})", text).replace("°", r"^\circ")
    text = text.replace("%", r"\%").replace(r"\$", "")
    parsed = math_verify.parse(
        f"$${text}$$", [config], "no_fallback", "first_match", parsing_timeout=None
    )
    return parsed[0] if parsed else None


def _list_exponents(expression: Any) -> Iterator[int]:
    """Yield the decimal exponent of each nonzero constant in `expression`."""
    if (value := _evaluate(expression, 15)) is not None and (size := abs(value)).is_Float:
        yield max(-_MAX_EXTRA_DIGITS, min(_get_exponent(size), _MAX_EXTRA_DIGITS))
    is_matrix = getattr(expression, "is_Matrix", False) and hasattr(expression, "flat")
    for argument in expression.flat() if is_matrix else getattr(expression, "args", ()):
        yield from _list_exponents(argument)


def _evaluate(expression: Any, digit_count: int) -> Any:
    try:
        return expression.evalf(digit_count, strict=True) if expression.is_number else None
    except Exception:  # SymPy raises many types, for a zero that it cannot prove among others
        return None


def _get_exponent(value: Any) -> int:
    """Return e such that a SymPy `Float` is about 10 ** e."""
    _, _, exponent, bit_count = value._mpf_
    return (exponent + bit_count + 3) * 30103 // 100_000


@functools.cache
def _import_math_verify() -> Any:
    import math_verify  # slow to import

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off
    return math_verify
