"""Temporary directories, and the removal of those that a killed process left behind.

The creating process holds a lock inside its directory. The kernel releases it on any exit.
"""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PARTIAL_PREFIX = ".partial-"
_MKDTEMP_NAME = re.compile(r"[a-z0-9_]{8}")
_LOCK_NAME = ".owner-lock"
_OTHER_HOST_TIMEOUT_SECONDS = 3600


@contextlib.contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent` (by default the system's), and remove it afterwards.

    Abandoned directories in `parent` are removed first.
    """
    parent = parent or Path(tempfile.gettempdir())
    for candidate in parent.glob(f"{PARTIAL_PREFIX}*/"):
        with contextlib.suppress(OSError):  # locked, or removed by another process
            _remove_if_abandoned(candidate)
    lock_file = None
    while lock_file is None:
        directory = Path(tempfile.mkdtemp(f"@{socket.gethostname()}", PARTIAL_PREFIX, parent))
        lock_file = _acquire_lock(directory)
    try:
        with lock_file:
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _acquire_lock(directory: Path) -> IO[bytes] | None:
    """Return the locked file, or None if another process removed `directory` as abandoned first."""
    try:
        lock_file = (directory / _LOCK_NAME).open("ab")
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):  # without lock support, `_remove_if_abandoned` fails too
        fcntl.flock(lock_file, fcntl.LOCK_EX)
    if (directory / _LOCK_NAME).exists():
        return lock_file
    lock_file.close()
    return None


def _remove_if_abandoned(directory: Path) -> None:
    if directory.is_symlink() or directory.stat().st_uid != os.geteuid():
        return
    name, _, hostname = directory.name.removeprefix(PARTIAL_PREFIX).partition("@")
    # Version 0.1 wrote no host name, and put at most one entry in the directory.
    if not _MKDTEMP_NAME.fullmatch(name) or (not hostname and len(os.listdir(directory)) > 1):
        return
    # Some network file systems do not share locks between hosts.
    if hostname not in ("", socket.gethostname()) and _is_recently_modified(directory):
        return
    with (directory / _LOCK_NAME).open("ab") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory, ignore_errors=True)
    directory.rmdir()  # NFS keeps the directory until the lock file is closed


def _is_recently_modified(directory: Path) -> bool:
    cutoff = time.time() - _OTHER_HOST_TIMEOUT_SECONDS
    return any(path.lstat().st_mtime > cutoff for path in [directory, *directory.rglob("*")])
