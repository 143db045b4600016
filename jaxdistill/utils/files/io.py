"""Reads, atomic writes and appends."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files.paths import get_bucket_filesystem, is_remote
from jaxdistill.utils.files.temporary import create_temporary_directory

AppendLine = Callable[[bytes], None]

# A bucket cannot rename a directory, so this file is copied last and marks a model as complete.
MODEL_MARKER_FILE = "generation_config.json"
_UPLOAD_INTERVAL_SECONDS = 120
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_empty(path: Path) -> bool:
    """Return whether `path` is missing or has zero bytes."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return not file.read(1)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a JSONL file, if it exists, without a last line truncated by a crash."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return list(map(json.loads, lines))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_json[T](path: Path, schema: type[T]) -> T | None:
    """Return the contents of `path` validated as `schema`, or None if it is missing."""
    try:
        return pydantic.TypeAdapter(schema).validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"{path} is damaged, or from a newer jaxdistill ({reason})") from error


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def copy_path(source: Path, target: Path) -> None:
    """Copy a file or directory, local or on `gs://`. Each file is written atomically."""
    if source.is_dir():
        for entry in sorted(source.iterdir(), key=lambda entry: entry.name == MODEL_MARKER_FILE):
            copy_path(entry, target / entry.name)
    elif is_remote(target):  # an open file would be stored even after an error
        get_bucket_filesystem().put_file(str(source), str(target))
    else:
        with write_atomically(target) as path, source.open("rb") as src, path.open("wb") as dst:
            shutil.copyfileobj(src, dst)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a local path for a file or directory, which is moved to `path` on success."""
    local_parent = None if is_remote(path) else path.parent
    with explain_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(local_parent) as directory:
            temporary_path = directory / path.name
            yield temporary_path
            if local_parent:
                temporary_path.replace(path)
            else:
                copy_path(temporary_path, path)


@contextlib.contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Name `path` in a disk-full error. It matches the text, as exception types vary by library."""
    try:
        yield
    except Exception as error:
        for reason in map(os.strerror, _DISK_FULL_ERRNOS):
            if reason in str(error):
                raise OSError(
                    f"cannot write {path}: {reason}. Previously saved files are intact; "
                    "free disk space, and run the same command again."
                ) from error
        raise


def acquire_lock(path: Path, error_message: str) -> contextlib.AbstractContextManager[Any]:
    """Lock a local `path`, or raise `error_message` if it is locked. A bucket has no locks."""
    import filelock

    if is_remote(path):
        return contextlib.nullcontext()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise UserError(error_message) from error
    except OSError as error:
        raise UserError(f"cannot write to {path.parent}: {error}") from error


@contextlib.contextmanager
def open_for_append(
    path: Path, on_line: Callable[[bytes], None] = lambda _: None
) -> Iterator[AppendLine]:
    """Pass each complete line to `on_line`, then drop any partial line and start appending."""
    with (
        explain_full_disk(path),
        contextlib.closing(StagingDirectory(path.parent)) as staging,
        staging.fetch(path.name).open("a+b") as file,
    ):
        file.seek(0)
        size = 0
        for line in (line for line in file if line.endswith(b"\n")):
            on_line(line)
            size += len(line)
        file.truncate(size)

        def append_line(line: bytes) -> None:
            file.write(line)
            file.flush()
            staging.upload_if_due()

        yield append_line


class StagingDirectory:
    """A local directory for appended files: `target` itself, or a copy if it is on `gs://`."""

    def __init__(self, target: Path):
        self._target, self._last_upload = target, time.monotonic()
        self._local_copy = tempfile.TemporaryDirectory() if is_remote(target) else None
        self._uploaded_sizes: dict[Path, int] = {}
        self.directory = Path(self._local_copy.name) if self._local_copy else target

    def fetch(self, name: str) -> Path:
        file = self.directory / name
        if self._local_copy and (self._target / name).exists():
            copy_path(self._target / name, file)
            self._uploaded_sizes[file] = file.stat().st_size
        return file

    def upload(self) -> None:
        for file in filter(Path.is_file, self.directory.rglob("*") if self._local_copy else ()):
            if (size := file.stat().st_size) != self._uploaded_sizes.get(file):
                copy_path(file, self._target / file.relative_to(self.directory))
                self._uploaded_sizes[file] = size
        self._last_upload = time.monotonic()

    def upload_if_due(self) -> None:
        if time.monotonic() - self._last_upload > _UPLOAD_INTERVAL_SECONDS:
            self.upload()

    def close(self) -> None:
        self.upload()
        if self._local_copy:
            self._local_copy.cleanup()
