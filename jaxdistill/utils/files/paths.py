"""Paths and globs that may be local or on `gs://`."""

import glob
from pathlib import Path
from typing import Any


def is_remote(path: str | Path) -> bool:
    return str(path).startswith("gs://")


def resolve_path(name: str | Path) -> Path:
    if not is_remote(name):
        return Path(name).expanduser()
    from etils import epath  # too slow for `--help`

    _disable_listings_cache()
    remote: Any = epath.Path(name)  # implements the `Path` methods that this package uses
    return remote


def expand_glob(pattern: Path) -> list[Path]:
    if not is_remote(pattern):
        return list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))
    names = sorted(get_bucket_filesystem().glob(str(pattern)))
    return [resolve_path(f"gs://{name}") for name in names]


def get_bucket_filesystem() -> Any:
    """Return the fsspec file system for `gs://`."""
    import fsspec

    _disable_listings_cache()
    return fsspec.filesystem("gs")


def _disable_listings_cache() -> None:
    """By default gcsfs caches listings indefinitely, hiding other instances' and hosts' writes."""
    import fsspec.config
    from etils.epath.backend import fsspec_backend

    for protocol in "gs", "gcs":
        options = fsspec.config.conf.setdefault(protocol, {})
        if options.get("use_listings_cache") is not False:
            options["use_listings_cache"] = False
            # etils keeps its first instance, which JAX's compilation cache may have created.
            fsspec_backend._get_filesystem.cache_clear()
