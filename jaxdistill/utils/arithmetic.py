"""Integer arithmetic for shapes. It also accepts NumPy and JAX arrays."""

from typing import Any


def ceil_div(numerator: Any, denominator: int) -> Any:
    return -(-numerator // denominator)
