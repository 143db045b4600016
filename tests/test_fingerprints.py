"""The data fingerprint that a resume compares."""

import pyarrow as pa

from jaxdistill.data.fingerprints import _hash_column
from tests import builders


def test_fingerprint_depends_on_row_values_and_order_only(configure, tmp_path):
    def compute_fingerprint(name, rows):
        file = builders.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        return builders.make_job(configure(f"data.train={file}")).compute_fingerprints()[
            "data.train"
        ]

    rows = builders.make_echo_rows(3)
    original = compute_fingerprint("original", rows)
    assert compute_fingerprint("wider", [row | {"note": "unused"} for row in rows]) == original
    assert compute_fingerprint("reversed", rows[::-1]) != original
    assert compute_fingerprint("edited", [*rows[:2], rows[2] | {"response": "up"}]) != original


def test_column_hash_depends_on_values_and_boundaries_but_not_on_storage():
    expected = _hash_column([pa.array([[[1, 2], [3]], [[4]]])])
    int8_lists = pa.list_(pa.list_(pa.int8()))
    assert (
        _hash_column([pa.array([[[1, 2], [3]]], int8_lists), pa.array([[[4]]], int8_lists)])
        == expected
    )
    assert _hash_column([pa.array([[[1], [2, 3]], [[4]]])]) != expected
    assert _hash_column([pa.array(["ab", "c"])]) != _hash_column([pa.array(["a", "bc"])])
    assert (
        _hash_column([pa.array(["", None])])
        == _hash_column([pa.array([[], None], int8_lists)])
        == []
    )
