"""The location and permissions of cache directories."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from jaxdistill.utils.errors import UserError

_GROUP_AND_OTHER_ACCESS = stat.S_IRWXG | stat.S_IRWXO


def get_cache_directory() -> Path:
    """Return the root of all caches, whose contents can be recomputed."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxdistill"


def get_compilation_cache_directory() -> Path:
    return get_cache_directory() / "compiled"


def create_private_directory(path: Path, setting: str) -> None:
    """Create `path` with mode 700, or remove group and other access from it if it exists.

    If `path` is under the cache root, restrict the root too. Other parents keep their mode.

    Raises:
        UserError: `path` is not writable. The message names `setting`, which selects its location.
    """
    cache_root = get_cache_directory()
    is_in_cache = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(cache_root))
    try:
        create_writable_directory(path, setting, stat.S_IRWXU)
    finally:  # a read-only cache must be private too
        restrict_to_owner(path)
        if is_in_cache:
            restrict_to_owner(cache_root)


def create_writable_directory(path: Path, setting: str, mode: int = 0o777) -> None:
    """Create `path` if it is missing, and raise `UserError` naming `setting` if it is read-only."""
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(
            f"cannot write to the cache directory {path}: {error.strerror}. "
            f"Set {setting} to a writable directory."
        ) from error


def restrict_to_owner(path: Path) -> None:
    """Remove group and other access from `path`, if it exists and the user owns it."""
    with contextlib.suppress(OSError):  # some file systems are read-only or have no modes
        status = path.stat()
        if status.st_mode & _GROUP_AND_OTHER_ACCESS and status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP_AND_OTHER_ACCESS)
