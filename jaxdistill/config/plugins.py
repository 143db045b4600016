"""Resolves the functions that a config names, by built-in name or by import path."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from jaxdistill.utils.errors import UserError


def find_function(name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if name in built_in:
        return built_in[name]
    if "." not in name and ":" not in name:
        raise UserError(
            f"{name!r} is not one of {', '.join(built_in)}, "
            "or an import path such as my_module:my_function"
        )
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import {name!r}: {error}") from error
    if not callable(function):
        raise UserError(f"{name!r} is not a function")
    return function


def bind_options(
    function: Callable[..., Any], /, *arguments: str, **options: Any
) -> Callable[..., Any]:
    """Bind `options`, after checking that `function` accepts them and positional `arguments`."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{name}=..." for name in options)])
        raise UserError(f"the function cannot be called with ({call}): {error}") from error
    return functools.partial(function, **options)
