"""Reads the per-message fields that include a message in the loss, or exclude it."""

from collections.abc import Mapping
from typing import Any

from jaxdistill.data.row_fields import is_empty, normalize_label
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError, format_key

_WEIGHT_FIELDS = ("weight", "loss_weight")
_INCLUDING_FIELDS = (
    *_WEIGHT_FIELDS,
    *("loss", "loss_scale", "loss_mask", "step_loss_mask", "has_loss", "compute_loss"),
    *("train", "training", "trainable", "learn"),
)
_EXCLUDING_FIELDS = ("masked",)
# `mask: true` has opposite meanings in different formats. The others select parts of a message.
_UNSUPPORTED_FIELDS = ("mask", "train_detail", "training_detail")
_BOOLEANS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false"), False)


def pop_loss_flags(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the loss flags from a message's `fields`, and return those that have a value."""
    names: tuple[str, ...] = (*_INCLUDING_FIELDS, *_EXCLUDING_FIELDS, *_UNSUPPORTED_FIELDS)
    if get_data_version() == 1:  # only the first weight that has a value counts
        names = tuple(name for name in _WEIGHT_FIELDS if not is_empty(fields.get(name, "")))[:1]
    flags = {name: fields.pop(name) for name in names if name in fields}
    return {name: value for name, value in flags.items() if not is_empty(value)}


def is_included_in_loss(flags: Mapping[str, Any]) -> bool:
    decisions = set()
    for name, value in flags.items():
        hint = f"or list the field in {format_key('data.columns.ignore')}"
        if name in _UNSUPPORTED_FIELDS:
            raise UserError(f"a message's {name} is not supported. Use weight: 0 or 1, {hint}")
        if (is_set := _BOOLEANS.get(normalize_label(value))) is None:
            expected = "0 or 1, or true or false"
            raise UserError(f"a message's {name} must be {expected}, not {value}. Fix it, {hint}")
        decisions.add(is_set != (name in _EXCLUDING_FIELDS))
    if len(decisions) > 1:
        raise UserError(f"a message's loss flags contradict each other: {dict(flags)}")
    return False not in decisions
