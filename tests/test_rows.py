"""Reading rows from files, and parsing them into conversations."""

import csv
import gzip
import io
import json
import math
import re

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxdistill.config.common import Columns, Source
from jaxdistill.data.conversations import ConversationReader
from jaxdistill.data.messages import Message
from jaxdistill.data.sources import open_source
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError
from tests.builders import write_jsonl

ROWS = [
    {"prompt": "007", "response": "NA"},
    {"prompt": "2024-01-02", "response": "1.50"},
    {"prompt": 'a, "b"\nc', "response": "蒸馏\u2028 "},
]
USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
ROW_SYSTEM = {"role": "system", "content": "row"}
PAIR = [Message("user", "Q"), Message("assistant", "A", True)]


def read_rows(path, resolved_inputs=None, **source):
    reader = open_source(
        Source(path=str(path), **source), "train", resolved_inputs or ResolvedInputs()
    )
    return [row for _, row in reader.read()]


def serialize_rows(suffix):
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), binary := io.BytesIO())
        return binary.getvalue()
    text = io.StringIO()
    if suffix == ".json":
        json.dump(ROWS, text, indent=1)
    elif suffix == ".jsonl":
        text.write("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS))
    else:
        writer = csv.DictWriter(text, ROWS[0], delimiter={".csv": ",", ".tsv": "\t"}[suffix])
        writer.writeheader()
        writer.writerows(ROWS)
    return text.getvalue().encode("utf-8-sig")


@pytest.mark.parametrize("gzip_suffix", ["", ".gz"])
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_every_format_preserves_values(tmp_path, suffix, gzip_suffix):
    path = tmp_path / f"data [1]{suffix}{gzip_suffix}"
    path.write_bytes((gzip.compress if gzip_suffix else bytes)(serialize_rows(suffix)))
    assert read_rows(path) == ROWS


@pytest.mark.parametrize("delimiter", [";", "\t", "; "])
def test_csv_delimiter_is_detected_and_crlf_in_a_cell_is_normalized(tmp_path, delimiter):
    text = '\r\nprompt|response\r\na, b, c|"1,5\r\n2"\r\n'.replace("|", delimiter)
    (tmp_path / "a.csv").write_bytes(text.encode("utf-8-sig"))
    assert read_rows(tmp_path / "a.csv") == [{"prompt": "a, b, c", "response": "1,5\n2"}]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".txt"])
def test_oversized_line_is_rejected_before_its_end_is_read(tmp_path, suffix):
    path = tmp_path / f"a{suffix}.gz"
    path.write_bytes(gzip.compress(b"x" * 11_000_000, 1) + b"would be refused as not gzip")
    with pytest.raises(UserError, match="line 1: a row may have at most 10,000,000 characters"):
        read_rows(path)


def test_a_glob_reads_its_files_in_name_order(tmp_path):
    write_jsonl(tmp_path / "b.jsonl", ROWS[1:])
    write_jsonl(tmp_path / "a.jsonl", ROWS[:1])
    assert read_rows(tmp_path / "*.jsonl") == ROWS


def test_hub_data_set_is_read_at_the_resolved_commit(tmp_path, monkeypatch):
    for commit, rows in ("old", ROWS), ("new", ROWS[:1]):
        (tmp_path / commit).mkdir()
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / commit / "test.parquet")
    load, heads = datasets.load_dataset, iter(["old", "new"])

    def load_from_directory(repo_id, subset, split, revision):
        assert repo_id == "someone/data"
        return load(str(tmp_path / revision), subset, split=split, cache_dir=tmp_path / "arrow")

    monkeypatch.setattr(datasets, "load_dataset", load_from_directory)
    monkeypatch.setattr(
        huggingface_hub,
        "resolve_revision",
        lambda *_, **__: huggingface_hub.ResolvedRevision(resolved=next(heads)),
    )
    resolved_inputs = ResolvedInputs()
    assert read_rows("someone/data", resolved_inputs, split="test") == ROWS
    assert read_rows("someone/data", resolved_inputs, split="test") == ROWS
    assert read_rows("someone/data", ResolvedInputs(), split="test") == ROWS[:1]
    with pytest.raises(UserError, match='Unknown split "train"'):
        read_rows("someone/data", resolved_inputs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n\n{"prompt": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'[\n  {"prompt": "x"}\n]', "line 1: .* one JSON array, name it .json"),
        ("a.jsonl", b'{\n  "prompt": "x"\n}', "line 1: .* must be on one line"),
        ("a.json", b"{}\n{}\n", "name it .jsonl"),
        ("a.csv", b'prompt,response\n"x\ny",z\n1,2,3\n', "a.csv, line 4: 3 fields"),
        ("a.csv", b'prompt,response\nx,"never closed\n', "a.csv, line 2: not valid CSV"),
        ("a.csv", b"prompt,prompt\nx,y\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.jsonl.gz", b"{}", "Not a gzipped file"),
        ("a.parquet", b"{}", "cannot read"),
        ("a.xlsx", b"", "must end in .jsonl"),
        ("missing.jsonl", None, "no file matches"),
    ],
)
def test_invalid_file_error_names_the_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path / name)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [USER, ASSISTANT], "prompt": None}, {}),
        ({"messages": json.dumps([USER, ASSISTANT | {"role": "Assistant"}])}, {}),
        ({"messages": [USER, ASSISTANT], "conversations": []}, {}),
        ({"Conversations": [{"From": "Human", "Value": "Q"}, {"from": "gpt", "value": "A"}]}, {}),
        ({"chat": [USER, ASSISTANT]}, {"messages": "chat"}),
        ({"prompt": "Q", "response": "A"}, {}),
        ({"Question ": "Q", "ANSWER": "A"}, {}),
        ({"instruction": "Q", "input": "", "output": "A"}, {}),
        ({"prompt": [USER], "completion": [ASSISTANT]}, {}),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ASSISTANT])}, {}),
        (
            {"prompt": "Q", "input": math.nan, "system": math.nan, "output": "A", "messages": None},
            {},
        ),
        ({"problem": "Q", "target": [ASSISTANT]}, {"prompt": "problem", "response": "target"}),
    ],
)
def test_each_row_format_gives_the_same_messages(row, columns):
    reader = ConversationReader(Columns(**columns), None)
    assert reader(row).messages == PAIR
    assert not reader.unused_fields


def test_system_prompt_is_added_only_to_rows_without_one():
    reader = ConversationReader(Columns(), "default")
    assert reader({"messages": [USER, ASSISTANT]}).messages == [Message("system", "default"), *PAIR]
    assert reader({"messages": [ROW_SYSTEM, USER, ASSISTANT]}).messages == [
        Message("system", "row"),
        *PAIR,
    ]
    assert reader({"system": "row", "prompt": "Q", "output": "A"}).messages[0] == Message(
        "system", "row"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT]},
        {"messages": [ROW_SYSTEM, USER, ASSISTANT]},
        {"messages": [ROW_SYSTEM, ROW_SYSTEM, USER, ROW_SYSTEM, ASSISTANT]},
        {"prompt": [ROW_SYSTEM, USER], "response": "A"},
        {"system": "row", "prompt": "Q", "output": "A"},
    ],
)
@pytest.mark.parametrize("system_prompt", ["configured", None])
def test_replace_system_prompt_replaces_all_system_turns_of_a_row(row, system_prompt):
    reader = ConversationReader(Columns(), system_prompt, replace_system_prompt=True)
    expected = [Message("system", system_prompt), *PAIR] if system_prompt else PAIR
    assert reader(row).messages == expected


def test_every_field_is_used_or_reported_as_unused():
    reader = ConversationReader(Columns(), None)
    row = {"instruction": "Q", "context": "passage", "response": 4, "category": "qa"}
    assert reader(row).messages == [
        Message("user", "Q\n\npassage"),
        Message("assistant", "4", True),
    ]
    reader({"messages": [USER, ASSISTANT | {"refusal": "no", "name": None}]})
    assert reader.unused_fields == {"category", "refusal (in messages)"}


def test_configured_prompt_column_disables_default_context_columns():
    row = {"prompt": "Q", "input": "more", "output": "A"}
    assert ConversationReader(Columns(prompt="prompt"), None)(row).messages == PAIR
    both = Columns(prompt="prompt", context="input")
    assert ConversationReader(both, None)(row).messages[0].content == "Q\n\nmore"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response": None},
        {"prompt": "Q", "response": math.nan},
        {"prompt": " ", "response": "A"},
        {"messages": [ASSISTANT]},
        {"messages": None},
    ],
)
def test_row_without_a_prompt_or_response_has_no_loss_tokens(row):
    assert not any(
        message.is_response for message in ConversationReader(Columns(), "system")(row).messages
    )


def test_assistant_messages_in_a_prompt_column_are_excluded_from_the_loss():
    messages = ConversationReader(Columns(), None)(
        {"prompt": [USER, ASSISTANT, USER], "output": "A"}
    ).messages
    assert [message.is_response for message in messages] == [False, False, False, True]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q", "answer": "A"}, "among ['text', 'answer']. A row needs"),
        ({"prompt": "Q", "answer": "1", "response": "A"}, "choose with data.columns.response"),
        ({"prompt": "Q", "response": [USER, ASSISTANT]}, "name it with data.columns.messages"),
        ({"prompt": "Q", "answer": "A", "Answer": "B"}, "differ only in letter case"),
        ({"prompt": "Q", "response": {"text": "A"}}, "the response must be text"),
        ({"prompt": "Q", "response": "\ud83d"}, "surrogate"),
        ({"messages": [{"speaker": "human", "value": "Q"}]}, "needs a role and content"),
        ({"messages": [USER | {"role": "bot"}]}, "role 'bot'"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{}]}]}, "a tool call needs a name"),
        (
            {"messages": [ASSISTANT | {"function_call": {"name": "f", "arguments": "{"}}]},
            "JSON object",
        ),
        ({"messages": [USER | {"tool_calls": [{"name": "f"}]}]}, "only an assistant's turn"),
        ({"messages": [USER, ASSISTANT], "tools": [{"description": "f"}]}, "a tool needs a name"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "type 'image_url'"),
        ({"messages": [{"role": "tool", "content": [{"type": "input_audio"}]}]}, "only text"),
        ({"prompt": str([USER]), "response": "A"}, "are Python literals"),
        ({"prompt": "Q", "response": "A", "history": ["a"]}, "[prompt, response] pairs"),
        ({"text": "x" * 10_000_001}, "at most 10,000,000 characters"),
        ({"messages": [USER, ASSISTANT] * 501}, "at most 1,000 messages"),
        (["Q", "A"], "must be an object"),
    ],
)
def test_invalid_row_error_gives_the_reason(row, message):
    with pytest.raises(UserError, match=re.escape(message)):
        ConversationReader(Columns(), None)(row)
