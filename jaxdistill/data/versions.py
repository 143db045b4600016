"""Selects the rules for parsing rows, so that a stored job resumes on the data it started with.

The version is a context variable because JSON text is parsed at every depth of a row.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from jaxdistill.storage.resolved_inputs import DATA_VERSION

_version = contextvars.ContextVar("data_version", default=DATA_VERSION)


@contextlib.contextmanager
def use_data_version(version: int) -> Iterator[None]:
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)


def get_data_version() -> int:
    return _version.get()
