"""Detects edits to the data, template and model files that a recipe's finished trials read."""

import glob
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from jaxdistill.config.shipped import locate_input
from jaxdistill.recipes.stage_runs import StageRun
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import expand_glob, is_remote
from jaxdistill.utils.files.paths import get_bucket_filesystem

Digests = dict[str, dict[str, str]]  # by the path in the config, then by file

_PATH_KEY = re.compile(
    r"(.+\.)?(path|prompts|judge_prompts|chat_template|model|tokenizer|kl_teacher|judge)"
)
_FREE_FORM_KEYS = ("options", "template_args")
_MODEL_FILE = re.compile(r"\.(safetensors|jinja)|^tokenizer|(config|tokens|tokens_map)\.json$")


def list_inputs(trial: StageRun) -> dict[str, str]:
    """Return the paths in the config by key, with `!from STAGE` for another trial's output."""
    return dict(_find_paths(trial.dump_portable_config()))


class InputFiles:
    """Compares input files with the digests that finished trials recorded."""

    def __init__(self) -> None:
        self._digest_cache: dict[tuple[str, object], str] = {}
        self._recorded: list[tuple[StageRun, Digests]] = []

    def add_finished(self, trial: StageRun, digests: Digests) -> None:
        self._recorded.append((trial, digests))

    def check_unchanged(self, trial: StageRun) -> Digests:
        """Return the digests of the inputs of `trial`, or raise `UserError` if one changed."""
        digests = self._compute_digests(trial)
        for finished, expected in self._recorded:
            for name in sorted(digests.keys() & expected.keys()):
                if differences := digests[name].items() ^ expected[name].items():
                    file = min(differences)[0]
                    change = "modified" if file in expected[name] else "added"
                    change = change if file in digests[name] else "removed"
                    location = f"{file} ({name})" if name.startswith("!from ") else file
                    raise build_changed_input_error(location, change, finished)
        return digests

    def _compute_digests(self, trial: StageRun) -> Digests:
        """Omit Hub ids, which commits pin, and trained models, which `is_finished` covers."""
        sources = {f"!from {source.name}": source for source in trial.all_sources}
        digests = {}
        for name in dict.fromkeys(list_inputs(trial).values()):
            if name not in sources:
                files = _list_files(name, locate_input(name))
            elif sources[name].command == "generate":
                files = _list_files(sources[name].artifact.name, sources[name].artifact)
            else:
                continue
            if files:
                digests[name] = {label: self._compute_digest(file) for label, file in files.items()}
        return digests

    def _compute_digest(self, file: Path) -> str:
        key = str(file), _get_file_version(file)
        if key not in self._digest_cache:
            with file.open("rb") as stream:
                digest = hashlib.file_digest(stream, xxhash.xxh3_128)  # type: ignore[arg-type]
            self._digest_cache[key] = digest.hexdigest()
        return self._digest_cache[key]


def build_changed_input_error(file: str, change: str, trial: StageRun) -> UserError:
    return UserError(
        f"{file} was {change} after {trial.directory} ran, so trials would differ in their inputs. "
        "Undo the change, delete the trials that read it, or choose another output_dir."
    )


def _find_paths(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping | list):
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            if name not in _FREE_FORM_KEYS:
                yield from _find_paths(child, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, str) and _PATH_KEY.fullmatch(key) and ".columns." not in f".{key}":
        yield key, value


def _list_files(name: str, path: Path) -> dict[str, Path]:
    """Return the files of a file, glob or model directory, by the name that a message shows."""
    if path.is_dir():
        files = (file for file in path.iterdir() if _MODEL_FILE.search(file.name))
        return {f"{name.rstrip('/')}/{file.name}": file for file in files if file.is_file()}
    if path.exists():
        return {name: path}
    matches = expand_glob(path) if glob.has_magic(name) else []
    return {str(file): file for file in matches if file.is_file()}


def _get_file_version(file: Path) -> object:
    if is_remote(file):
        return get_bucket_filesystem().ukey(str(file))
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns
