"""The built-in tools. The model reads their docstrings."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from jaxdistill import sandbox

_MAX_EXPRESSION_CHARACTERS = 1000
_MAX_DIGITS = 1000
_MAX_OUTPUT_CHARACTERS = 2000
_LIMITS = sandbox.Limits(seconds=5)
_TOO_LARGE = f"a number may have at most {_MAX_DIGITS} digits"


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (2 + 3) * 4.5
    """
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"an expression may have at most {_MAX_EXPRESSION_CHARACTERS} characters")
    value = _evaluate_node(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # 0.1 + 0.2 is 0.3


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program. It can import only the standard library.
    """
    ending, output = sandbox.run(code, _LIMITS)
    if len(output) > _MAX_OUTPUT_CHARACTERS:  # an error is at the end, so keep that too
        half = _MAX_OUTPUT_CHARACTERS // 2
        output = f"{output[:half]}\n[...]\n{output[-half:]}"
    status_message = {
        "ok": "" if output.strip() else "The program printed nothing.",
        "error": "The program failed.",
        "time": f"The program was stopped after {_LIMITS.seconds:g} seconds.",
        "output": "The program was stopped, as it printed too much.",
    }[ending]
    return "\n".join(filter(None, [output.rstrip(), status_message]))


def _compute_power(base: float, exponent: float) -> float:
    """Exponentiation is the only slow operation, so check the result's size first."""
    if abs(base) > 1 and exponent > _MAX_DIGITS / math.log10(abs(base)):
        raise ValueError(_TOO_LARGE)
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _evaluate_node(node: ast.expr) -> float:
    value: Any
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            pass
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic: use + - * / // % ** only")
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if abs(value) >= 10**_MAX_DIGITS:
        raise ValueError(_TOO_LARGE)
    return value
