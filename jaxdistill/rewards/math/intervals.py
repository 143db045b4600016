"""Rewrites bounds on a variable as intervals."""

import re

from jaxdistill.rewards.math.notation import split_top_level

_RELATION = re.compile(r"([<>]=?|\\[lg](?:t|eq?|eqslant)(?![A-Za-z]))")
_VARIABLE = re.compile(r"[A-Za-z](?:_\{?\w\}?)?|\\(?:alpha|beta|gamma|theta|phi|lambda|mu|omega)")


def convert_inequality(text: str) -> str | None:
    r"""Return `(1, 2] \cup (3, \infty)` for `1 < x \le 2 or x > 3`, or None for other text.

    The variable must be isolated, so that repeating the problem's inequality does not match.
    """
    parts = [_convert_bounds(part) for part in split_top_level(text, ",? or ")]
    converted = [part for part in parts if part]
    if len(converted) < len(parts) or len({variable for variable, _ in converted}) > 1:
        return None
    return r" \cup ".join(interval for _, interval in converted)


def _convert_bounds(text: str) -> tuple[str, str] | None:
    """Return the variable and its interval."""
    pieces = [piece.strip() for piece in _RELATION.split(text)]
    directions = {relation.startswith((">", r"\g")) for relation in pieces[1::2]}
    if len(directions) != 1 or not all(pieces):
        return None
    variable = pieces[2] if len(pieces) == 5 or not _VARIABLE.fullmatch(pieces[0]) else pieces[0]
    if directions == {True}:
        pieces.reverse()
    if len(pieces) == 3:
        is_upper_bound = pieces[0] == variable
        pieces = [r"-\infty", "<", *pieces] if is_upper_bound else [*pieces, "<", r"\infty"]
    if len(pieces) != 5 or not _VARIABLE.fullmatch(variable):
        return None
    includes_lower, includes_upper = (bool(re.search("[=e]", x)) for x in pieces[1::2])
    opening, closing = "[" if includes_lower else "(", "]" if includes_upper else ")"
    return variable, f"{opening}{pieces[0]}, {pieces[4]}{closing}"
