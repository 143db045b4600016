"""The fingerprint of a job's data. A resume compares it, so it must not change between releases.

It depends only on values: not on file names, the token cache's layout, or Python's `repr`.
"""

import collections
import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash

from jaxdistill.data.corpus import Corpus

# The columns that a run reads. An entirely empty one is skipped, so a new feature may add a
# column without changing the fingerprints of stored runs.
_COLUMNS = ("ids", "is_response", "prompt", "domain", "answer", "json")
_HASHED_NAMES = {"is_response": "is_reply"}  # stored fingerprints cover these spellings


def compute_data_fingerprint(splits: Iterable[tuple[Corpus, np.ndarray]]) -> str:
    """Each of `splits` is a corpus and the indices of the rows that are used."""
    digests_by_split = []
    for corpus, row_indices in splits:
        digests: dict[str, object] = {"rows": xxhash.xxh3_128_hexdigest(_to_bytes(row_indices))}
        for column in _COLUMNS:
            if column_digests := _hash_column(corpus.iterate_column(column)):
                digests[_HASHED_NAMES.get(column, column)] = column_digests
        digests_by_split.append(digests)
    return xxhash.xxh3_128_hexdigest(json.dumps(digests_by_split, sort_keys=True).encode())


def _hash_column(chunks: Iterable[pa.Array]) -> list[str]:
    """Return digests of the lengths at each list depth and of the values, for any chunking."""
    digests: dict[int, xxhash.xxh3_128] = collections.defaultdict(xxhash.xxh3_128)
    is_empty = True
    for values in chunks:
        depth = 0
        while pa.types.is_list(values.type):
            digests[depth].update(_to_bytes(values.value_lengths().fill_null(0)))
            values, depth = values.flatten(), depth + 1
        if pa.types.is_string(values.type):
            texts = values.to_pylist()
            digests[depth].update("".join(json.dumps(text or "") for text in texts).encode())
            is_empty &= not any(texts)
        else:
            digests[depth].update(_to_bytes(values))
            is_empty &= not len(values)
    return [] if is_empty else [digest.hexdigest() for digest in digests.values()]


def _to_bytes(integers: np.ndarray | pa.Array) -> bytes:
    return np.asarray(integers, "<i4").tobytes()
