"""Arrow files of tokenized rows. Each ends with a checksum, so that a damaged one is rebuilt."""

import functools
import importlib.metadata
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import pyarrow as pa
import xxhash

from jaxdistill.utils.files import explain_full_disk, write_atomically

_CHECKSUM_SIZE = xxhash.xxh3_128().digest_size
# All that tokenization imports. `ChatFormat.identity` covers the tokenizer and the template.
TOKENIZATION_PACKAGES = ("data", "config", "storage", "utils")
_TOKENIZATION_LIBRARIES = ("tokenizers", "transformers", "jinja2")

type Batches = Iterable[pa.RecordBatch]


@functools.cache
def hash_tokenization_code() -> str:
    """Return a cache key component that changes with any code that can affect the tokens."""
    root = Path(__file__).parents[1]
    paths = (path for name in TOKENIZATION_PACKAGES for path in sorted((root / name).rglob("*.py")))
    versions = [importlib.metadata.version(name) for name in _TOKENIZATION_LIBRARIES]
    sources = b"".join(map(Path.read_bytes, paths))
    return xxhash.xxh3_128_hexdigest(sources + repr(versions).encode())


def load_or_build(path: Path, schema: pa.Schema, build_batches: Callable[[], Batches]) -> pa.Buffer:
    """Memory-map the Arrow file at `path`, and first write it if it is missing or damaged."""
    if path.is_file():
        with path.open("rb") as stream:
            if os.fstat(stream.fileno()).st_size > _CHECKSUM_SIZE:
                buffer = _map_stream(stream)
                contents, checksum = buffer[:-_CHECKSUM_SIZE], buffer[-_CHECKSUM_SIZE:]
                if xxhash.xxh3_128_digest(memoryview(contents)) == checksum.to_pybytes():
                    return contents
    with write_atomically(path) as temporary_path, temporary_path.open("w+b") as stream:
        temporary_path.chmod(0o600)
        contents = _write_batches(stream, schema, build_batches())
        stream.write(xxhash.xxh3_128_digest(memoryview(contents)))
    return contents


def build_temporary(directory: Path, schema: pa.Schema, batches: Batches) -> pa.Buffer:
    """Memory-map `batches` from an unnamed file, which the system deletes when the process ends."""
    with explain_full_disk(directory), tempfile.TemporaryFile(dir=directory) as stream:
        return _write_batches(stream, schema, batches)


def _write_batches(stream: IO[bytes], schema: pa.Schema, batches: Batches) -> pa.Buffer:
    with pa.ipc.new_file(stream, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    stream.flush()
    return _map_stream(stream)


def _map_stream(stream: IO[bytes]) -> pa.Buffer:
    return pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
