"""A teacher's states in a TensorStore key-value store, in a local or `gs://` directory.

A record is one sequence's hidden states, then its log-normalizers, then a checksum. Records are
independent, so any number of hosts and runs can fill one store, in any order, and stop at any time.
"""

import contextlib
import dataclasses
import functools
import math
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorstore
import xxhash

from jaxdistill.utils.files import is_remote
from jaxdistill.utils.files.caches import restrict_to_owner

_METADATA_FILE = "teacher.json"
_CHECKSUM_BYTES = 8


class CacheRecord(NamedTuple):
    hidden_ND: np.ndarray
    log_normalizer_N: np.ndarray  # at temperature 1


@dataclasses.dataclass(eq=False)
class CacheStore:
    """Raises no I/O errors: a failed read is a cache miss, and a failed write is skipped."""

    directory: str
    metadata: str  # JSON that identifies the teacher to a user
    hidden_size: int
    dtype: np.dtype
    count_reserved_bytes: Callable[[Path], float]  # to leave free on a directory's disk
    print_message: Callable[[str], None]
    config_key: str  # that selects `directory`
    is_readable: bool = True
    is_writable: bool = True  # if False, corrupt records are still replaced
    _has_failed: bool = False
    _corrupt_keys: set[str] = dataclasses.field(default_factory=set)
    _written: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # paths and sizes

    def count_free_bytes(self) -> float:
        if is_remote(self.directory):
            return math.inf
        with self._suppress_errors("read"):
            ancestor = self._find_existing_ancestor()
            return shutil.disk_usage(ancestor).free - self.count_reserved_bytes(ancestor)
        return 0

    def count_stored_bytes(self) -> int:
        with contextlib.suppress(OSError):  # another run may be renaming its files
            return sum(file.stat().st_size for file in Path(self.directory).glob("*/*"))
        return 0

    def exists(self) -> bool:
        with self._suppress_errors("read"):
            return self.is_readable and self._kvstore.read(_METADATA_FILE).result().state == "value"
        return False

    def repair_metadata(self) -> None:
        """Make an existing store private, and rewrite its metadata file if that is corrupt."""
        self._restrict_to_owner([_METADATA_FILE])
        with contextlib.suppress(OSError, ValueError):  # a read-only store is usable as it is
            if self._kvstore.read(_METADATA_FILE).result().value != self.metadata.encode():
                self._kvstore.write(_METADATA_FILE, self.metadata.encode()).result()
                self._restrict_to_owner([_METADATA_FILE])

    def should_write(self, key: str) -> bool:
        return self.is_writable or (key in self._corrupt_keys and not self._has_failed)

    def read_records(self, keys: Collection[str]) -> dict[str, CacheRecord]:
        with self._suppress_errors("read"):
            reads = {key: self._kvstore.read(_get_path(key)) for key in keys if self.is_readable}
            hits = [key for key, read in reads.items() if read.result().state == "value"]
            records = {key: self._decode_record(reads[key].result().value) for key in hits}
            self._corrupt_keys.update(key for key, record in records.items() if not record)
            return {key: record for key, record in records.items() if record}
        return {}

    def write_records(self, records: Mapping[str, CacheRecord]) -> None:
        with self._suppress_errors("write"):
            values = {_get_path(key): _encode_record(record) for key, record in records.items()}
            if sum(map(len, values.values())) > self.count_free_bytes():
                raise OSError("the remaining disk space is reserved for checkpoints")
            if not (self._written or self.exists()):
                values[_METADATA_FILE] = self.metadata.encode()
            if not is_remote(self.directory):
                Path(self.directory).mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
            writes = [self._kvstore.write(path, value) for path, value in values.items()]
            errors = list(filter(None, (write.exception() for write in writes)))
            self._restrict_to_owner(values)
            if errors:
                self._evict_newest_records()
                raise errors[0]
            self._written += ((path, len(values[path])) for path in map(_get_path, records))

    def _restrict_to_owner(self, relative_paths: Iterable[str]) -> None:
        """TensorStore creates files with the umask's mode, which a copy of them would keep."""
        if not is_remote(self.directory):
            paths = {Path(self.directory, relative_path) for relative_path in relative_paths}
            for path in {Path(self.directory), *paths, *(path.parent for path in paths)}:
                restrict_to_owner(path)

    def _evict_newest_records(self) -> None:
        """Free space ignores disk quotas, so the cache may have used the run's reserved bytes."""
        is_local = not is_remote(self.directory)
        excess_bytes = self.count_reserved_bytes(self._find_existing_ancestor()) if is_local else 0
        while excess_bytes > 0 and self._written:
            path, size = self._written.pop()
            Path(self.directory, path).unlink(missing_ok=True)
            excess_bytes -= size

    def _find_existing_ancestor(self) -> Path:
        return next(path for path in Path(self.directory, _METADATA_FILE).parents if path.exists())

    @functools.cached_property
    def _kvstore(self) -> tensorstore.KvStore:
        url = self.directory if is_remote(self.directory) else Path(self.directory).as_uri()
        # The checksum detects a torn write after a power failure, so writes need no fsync.
        context = tensorstore.Context({"file_io_sync": False})
        return tensorstore.KvStore.open(f"{url}/", context=context).result()

    def _decode_record(self, value: bytes) -> CacheRecord | None:
        body, checksum = memoryview(value)[:-_CHECKSUM_BYTES], value[-_CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(body) != checksum:
            return None
        split = len(body) - 4 * (len(body) // count_bytes_per_token(self.hidden_size, self.dtype))
        hidden_ND = np.frombuffer(body[:split], self.dtype).reshape(-1, self.hidden_size)
        return CacheRecord(hidden_ND, np.frombuffer(body[split:], np.float32))

    @contextlib.contextmanager
    def _suppress_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.is_readable &= action != "read"
            self.is_writable, self._has_failed = False, True
            reason = str(error).partition(" [")[0]  # TensorStore appends its source lines
            self.print_message(
                f"Cannot {action} the teacher cache in {self.directory}: {reason}. The teacher "
                f"computes the missing states. Set {self.config_key} to use another directory."
            )


def count_bytes_per_token(hidden_size: int, dtype: np.dtype) -> int:
    return hidden_size * dtype.itemsize + 4


def _get_path(key: str) -> str:
    return f"{key[:2]}/{key[2:]}"


def _encode_record(record: CacheRecord) -> bytes:
    buffers = [array.view(np.uint8).data for array in record]
    checksum = xxhash.xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    return b"".join([*buffers, checksum.digest()])
