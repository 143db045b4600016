"""Values fixed when a job starts, so that a later resume gets the same tokens and weights."""

import contextlib
import contextvars
import datetime
import os
from collections.abc import Iterator
from typing import Any

import pydantic

from jaxdistill.storage import hub

# Increment when the same input yields different examples. A job keeps its initial version.
DATA_VERSION = 2
MODEL_VERSION = 2  # likewise, when the same model files yield different weights or prompts


class ResolvedInputs(pydantic.BaseModel):
    date: datetime.date = pydantic.Field(default_factory=datetime.date.today)
    commits: dict[str, str] = {}
    directory: str = pydantic.Field(default_factory=os.getcwd)  # the base of relative paths
    data_version: int = DATA_VERSION
    model_version: int = MODEL_VERSION

    @pydantic.model_validator(mode="before")
    @classmethod
    def _default_stored_version(cls, fields: Any, info: pydantic.ValidationInfo) -> Any:
        """A stored record without a version predates the field."""
        is_stored = info.mode == "json" and isinstance(fields, dict)
        return {"data_version": 1, "model_version": 1} | fields if is_stored else fields

    def get_model_commit(self, repo_id: str, revision: str | None) -> str | None:
        """Return a model's resolved commit, or None for a local directory."""
        return self.commits.get(_format_commit_key("model", repo_id, revision))

    def resolve_commit(self, repo_type: str, repo_id: str, revision: str | None) -> str:
        """Return the commit of a Hub revision. Only the job's first call queries the Hub."""
        key = _format_commit_key(repo_type, repo_id, revision)
        if key not in self.commits:
            self.commits[key] = hub.resolve_revision(repo_type, repo_id, revision)
        return self.commits[key]


_default_inputs = contextvars.ContextVar[ResolvedInputs | None]("default_inputs", default=None)


def get_default_inputs() -> ResolvedInputs:
    """Return the inputs of the enclosing `use_default_inputs`, or else new ones."""
    return _default_inputs.get() or ResolvedInputs()


@contextlib.contextmanager
def use_default_inputs(resolved_inputs: ResolvedInputs) -> Iterator[None]:
    """Use `resolved_inputs` for each job that starts in this context and has no record yet."""
    token = _default_inputs.set(resolved_inputs)
    try:
        yield
    finally:
        _default_inputs.reset(token)


def _format_commit_key(repo_type: str, repo_id: str, revision: str | None) -> str:
    return f"{repo_type}:{repo_id}@{revision or 'main'}"
