"""Local and `gs://` files, with atomic writes."""

# ruff: noqa: F401
from jaxdistill.utils.files.caches import create_private_directory, get_cache_directory
from jaxdistill.utils.files.io import (
    MODEL_MARKER_FILE,
    AppendLine,
    StagingDirectory,
    acquire_lock,
    copy_path,
    explain_full_disk,
    is_empty,
    open_for_append,
    read_json,
    read_lines,
    write_atomically,
    write_lines,
    write_text,
)
from jaxdistill.utils.files.paths import expand_glob, is_remote, resolve_path
from jaxdistill.utils.files.temporary import PARTIAL_PREFIX, create_temporary_directory
