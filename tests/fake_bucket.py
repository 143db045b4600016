"""A replacement for gcsfs that stores objects in a local directory."""

import shutil
from pathlib import Path

import fsspec
import pytest


class FakeBucketFileSystem(fsspec.AbstractFileSystem):
    """Like gcsfs, each instance caches listings until that same instance writes."""

    protocol = ("gs", "gcs")

    def __init__(self, root, **options):
        super().__init__(**options)
        self._root = Path(root)

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        entries = self._ls_from_cache(path)
        if entries is None:
            local_path = self._root / path
            if local_path.is_file():
                entries = [self._describe_entry(local_path)]
            else:
                entries = self.dircache[path] = list(
                    map(self._describe_entry, local_path.iterdir())
                )
        return entries if detail else [entry["name"] for entry in entries]

    def _describe_entry(self, local_path):
        return {
            "name": str(local_path.relative_to(self._root)),
            "type": "directory" if local_path.is_dir() else "file",
            "size": local_path.stat().st_size,
        }

    def _prepare_write(self, path):
        self.dircache.clear()
        local_path = self._root / self._strip_protocol(path)
        local_path.parent.mkdir(parents=True, exist_ok=True)
        return local_path

    def _open(self, path, mode="rb", **_):
        if mode != "rb":
            return self._prepare_write(path).open(mode)
        self.info(path)  # gcsfs looks up the object's size, in the cached listing if it has one
        return (self._root / path).open(mode)

    def put_file(self, lpath, rpath, **_):
        shutil.copyfile(lpath, self._prepare_write(rpath))

    def makedirs(self, path, exist_ok=False):
        """A bucket has no directories, so gcsfs neither writes nor drops a cached listing."""

    def mkdir(self, path, create_parents=True, **_):
        self.makedirs(path)

    def rm_file(self, path):
        self._prepare_write(path).unlink()

    def mv(self, *_, **__):
        pytest.fail("a bucket cannot rename")
