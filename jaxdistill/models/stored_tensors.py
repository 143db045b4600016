"""Reads slices of a model's safetensors files by name, with any PEFT adapter merged."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash

from jaxdistill.models.peft_adapter import LoraUpdate, find_updates, normalize_name
from jaxdistill.utils.errors import UserError

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_CHUNK_ROWS = 4096  # the head and the embeddings are compared in chunks
_VISION = re.compile(r"(base_model\.model\.)?(model\.)?(vision_tower|multi_modal_projector)\.")


class StoredTensors:
    def __init__(self, files: Iterable[Path], is_tied: bool, is_nested: bool):
        """If `is_tied`, a missing head or embedding matrix is read from the other."""
        self._is_nested = is_nested
        self._locations = {
            _remove_nesting(name): (file, name) for file in files for name in self._list_names(file)
        }
        self._file_stats = {file: _get_size_and_mtime(file) for file, _ in self._locations.values()}
        self._updates: dict[str, LoraUpdate] = {}
        if is_tied and (shared := self._locations.get(EMBEDDING) or self._locations.get(HEAD)):
            self._locations = dict.fromkeys([HEAD, EMBEDDING], shared) | self._locations
        self._check_dtypes()

    def apply_adapter(self, file: Path, config: Mapping[str, Any]) -> None:
        """Make later reads return the weights with the adapter in `file` merged."""
        self._file_stats[file] = _get_size_and_mtime(file)
        self._locations |= {
            _remove_nesting(normalize_name(name)): (file, name) for name in self._list_names(file)
        }
        self._check_dtypes()
        shapes = {name: self.get_shape(name) for name in self._locations}
        self._updates = find_updates(config, shapes)

    @property
    def names(self) -> set[str]:
        """The weights' names, without the adapter's factors."""
        factors = ((u.a_name, u.b_name, u.magnitude_name) for u in self._updates.values())
        return set(self._locations).difference(*factors)

    def get_shape(self, name: str) -> list[int]:
        return self._open_tensor(name).get_shape()

    def get_dtypes(self) -> set[str]:
        merged = {"F32"} if self._updates else set()
        return merged | {self._open_tensor(name).get_dtype() for name in self._locations}

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        if name not in self._updates:
            return self._open_tensor(name)[index]
        rows, columns = index  # DoRA normalizes whole rows
        merged = self._updates[name].merge(self._open_tensor(name)[rows], rows, self.read)
        return merged[:, columns]

    def has_separate_head(self, row_count: int | None = None) -> bool:
        """Return whether the head differs from the embeddings, in the first `row_count` rows."""
        if HEAD not in self._locations or EMBEDDING not in self._locations:
            return False
        if self._updates.keys() & {HEAD, EMBEDDING}:
            return True
        if self._locations[HEAD] == self._locations[EMBEDDING]:
            return False
        shape = self.get_shape(HEAD)
        if shape != self.get_shape(EMBEDDING):
            return True
        end = min(shape[0], row_count or shape[0])
        for start in range(0, end, _CHUNK_ROWS):
            index = (slice(start, min(start + _CHUNK_ROWS, end)),)
            head, embedding = (np.float32(self.read(name, index)) for name in (HEAD, EMBEDDING))
            if not np.array_equal(head, embedding):
                return True
        return False

    def check_unchanged(self) -> None:
        for file, stats in self._file_stats.items():
            if _get_size_and_mtime(file) != stats:
                raise UserError(f"{file} has changed since the run began")

    def compute_fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for file in sorted(self._file_stats):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)  # type: ignore[arg-type,return-value]
        return digest.hexdigest()

    def _check_dtypes(self) -> None:
        if dtypes := ", ".join(sorted(self.get_dtypes() - {"F32", "BF16", "F16"})):
            raise UserError(f"the weights are quantized ({dtypes}): use the unquantized model")

    def _list_names(self, file: Path) -> list[str]:
        names = _open_file(file).keys()
        return [name for name in names if not (self._is_nested and _VISION.match(name))]

    def _open_tensor(self, name: str) -> Any:
        # Reopen the file for each read, so that its pages do not stay memory-mapped.
        file, stored_name = self._locations[name]
        return _open_file(file).get_slice(stored_name)


def is_head(stored_name: str) -> bool:
    return _remove_nesting(stored_name) == HEAD


def _remove_nesting(name: str) -> str:
    """Remove either prefix that a multimodal checkpoint gives its language model's tensors."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def _get_size_and_mtime(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _open_file(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, framework="numpy")
    except OSError as error:
        raise UserError(f"cannot read {file}: {error}") from error
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is truncated or corrupt: download it again ({error})") from error
