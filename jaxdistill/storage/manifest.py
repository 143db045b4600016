"""Compares a job's stored manifest with the current one, and rejects a resume if they differ."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic

from jaxdistill.config.common import Section
from jaxdistill.config.keys import flatten_config, is_free_on_resume
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError

StoredInputs = Annotated[ResolvedInputs, pydantic.Field(alias="pins")]


class Manifest(pydantic.BaseModel, validate_by_name=True, serialize_by_alias=True):
    """A stored record of a job. A field's alias is its JSON key."""


def compare_values(
    stored: Mapping[str, Any], current: Mapping[str, Any], keys: Iterable[str] | None = None
) -> list[str]:
    """Describe each of `keys` (by default all) whose value in `current` differs from `stored`."""
    return [
        f"{key} is {json.dumps(current.get(key))}, expected {json.dumps(stored.get(key))}"
        for key in ({**stored, **current} if keys is None else keys)
        if stored.get(key) != current.get(key)
    ]


def compare_configs(stored: Section, current: Section, *ignored_keys: str) -> list[str]:
    """Describe each differing key that changes the result, except for `ignored_keys`."""
    old, new = flatten_config(stored), flatten_config(current)
    keys = (key for key in old | new if not is_free_on_resume(key, *ignored_keys))
    return compare_values(old, new, keys)


def check_resumable(key: str, path: Path, differences: Iterable[str]) -> None:
    """Raise `UserError` if there are `differences`. The config key `key` determines `path`."""
    if lines := "".join(f"\n  {difference}" for difference in differences):
        raise UserError(
            f"cannot resume {path}, because its settings or inputs have changed:{lines}\n"
            "Undo these changes, use a new output path, or delete this one to start again.",
            key=key,
        )


def check_fingerprints(
    key: str, path: Path, stored: Mapping[str, str], current: Mapping[str, str], keys: Iterable[str]
) -> None:
    differences = compare_values(stored, current, keys)
    check_resumable(key, path, (f"fingerprint of {difference}" for difference in differences))
