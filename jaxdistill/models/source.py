"""Locates a model's files in a directory or on the Hub. Weights are downloaded on demand."""

import dataclasses
import fnmatch
import json
from pathlib import Path
from typing import Any

from jaxdistill.config.shipped import locate_input
from jaxdistill.models.peft_adapter import MERGE_ADVICE
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, has_training_keys

_METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"

# The error message for each unsupported format, by its file patterns.
_UNSUPPORTED_FORMATS = {
    ("adapter_config.json",): f"has only a PEFT adapter: {MERGE_ADVICE}",
    ("model-*-of-*.safetensors",): f"has shards but no {_INDEX_FILE}: download it again",
    ("pytorch_model*.bin", "*.pth", "*.pt"): (
        "has only pickled weights, which can run code and are never read. Use a revision that has "
        "safetensors or, if you trust the files, convert them with transformers' save_pretrained"
    ),
    ("*.gguf",): "has only GGUF weights: use the model that they were converted from",
}


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    commit: str | None  # None for a local directory
    directory: Path

    @classmethod
    def resolve(cls, name: str, revision: str | None, inputs: ResolvedInputs) -> "ModelSource":
        directory = locate_input(name)
        if directory.is_file():
            raise UserError(f"{name} is a file; expected a model directory")
        if (directory / "run.json").exists():
            advice = f"use {directory / 'model'}, or `export` a checkpoint"
            raise UserError(f"{name} is a run directory; {advice}")
        if directory.is_dir():
            if revision:
                raise UserError(f"{name} is a local directory, so it has no revision {revision!r}")
            return cls(name, None, directory)
        commit = inputs.resolve_commit("model", name, revision)
        return cls(name, commit, hub.download_model_files(name, commit, _METADATA_FILES))

    def has_file(self, file: str) -> bool:
        return (self.directory / file).exists()

    def require_file(self, file: str) -> Path:
        """Return the path of `file`, after checking that it is readable and not an LFS pointer."""
        path = self.directory / file
        try:
            with path.open("rb") as stream:
                start = stream.read(len(_LFS_POINTER))
        except FileNotFoundError as error:
            raise UserError(f"{self.name} has no {file}: download it again") from error
        except OSError as error:
            raise UserError(f"cannot read {path}: {error}") from error
        if start == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer: run `git lfs pull` in its directory")
        return path

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            value = json.loads(self.require_file(file).read_bytes())
        except ValueError as error:
            raise UserError(f"{self.directory / file} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise UserError(f"{self.directory / file} must hold a JSON object")
        return value

    def read_config(self) -> dict[str, Any]:
        if not self.has_file("config.json"):
            has_weights = self.lists_file(_SINGLE_FILE, _INDEX_FILE)
            reason = None if has_weights else self._describe_unsupported_format()
            raise UserError(f"{self.name} {reason or 'has no config.json'}")
        return self.read_json("config.json")

    def list_weight_files(self) -> list[str]:
        """Return the names of the safetensors files. Only their index is downloaded."""
        if self.lists_file(_SINGLE_FILE):
            return [_SINGLE_FILE]
        if not self.lists_file(_INDEX_FILE):
            if self.commit and hub.list_repository_files(self.name, self.commit) is None:
                raise UserError(hub.describe_hub_error(f"{self.name}'s {_SINGLE_FILE}"))
            advice = ". For random weights, set init: random" if has_training_keys() else ""
            default = f"has no {_SINGLE_FILE} or {_INDEX_FILE}{advice}"
            raise UserError(f"{self.name} {self._describe_unsupported_format() or default}")
        return sorted(set(self._read_weight_map().values()))

    def list_remote_tensors(self) -> list[str] | None:
        """Return the tensor names of a Hub model without downloading its weights, if possible."""
        assert self.commit is not None
        if self.lists_file(_SINGLE_FILE):
            return hub.list_tensors(self.name, self.commit, _SINGLE_FILE)
        return list(self._read_weight_map())

    def list_downloads(self, files: list[str]) -> list[hub.Download]:
        commit = self.commit
        return hub.list_downloads(self.name, commit, self.directory, files) if commit else []

    def fetch_files(self, files: list[str]) -> list[Path]:
        if self.commit:
            hub.check_disk_space(self.list_downloads(files))
            hub.download_model_files(self.name, self.commit, files)
        return [self.require_file(file) for file in files]

    def _read_weight_map(self) -> dict[str, str]:
        self.fetch_files([_INDEX_FILE])
        return self.read_json(_INDEX_FILE).get("weight_map", {})

    def lists_file(self, *patterns: str) -> bool:
        """Return whether any file matches `patterns`, including files not yet downloaded."""
        listed = hub.list_repository_files(self.name, self.commit) if self.commit else None
        names = listed or [path.name for path in self.directory.glob("*")]
        return any(fnmatch.filter(names, pattern) for pattern in patterns)

    def _describe_unsupported_format(self) -> str | None:
        formats = _UNSUPPORTED_FORMATS.items()
        return next((message for patterns, message in formats if self.lists_file(*patterns)), None)
