"""Inputs that could be misread silently, the token cache, and the data of stored runs."""

import csv
import json

import numpy as np
import pytest

from jaxdistill.config.schema import DataConfig
from jaxdistill.data.conversations import RowRequirements
from jaxdistill.data.messages import Message
from jaxdistill.data.splits import load_splits
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import decode_targets, make_chat_format, make_echo_rows, write_jsonl

CHAT = make_chat_format()
USER = {"role": "user", "content": "one"}
PROMPTS_ONLY = RowRequirements(train_responses=False, prompts=True, max_new_tokens=4)
WITH_ANSWERS = PROMPTS_ONLY._replace(answer_domains=(None,))
VERSION_1 = ResolvedInputs.model_validate_json('{"date": "2020-02-03"}')


@pytest.fixture
def load_data(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxdistill.data.corpus.get_cache_directory", lambda: tmp_path / "cache")

    def load_data(
        rows, suffix=".jsonl", requirements=None, chat=CHAT, resolved_inputs=None, **settings
    ):
        path = tmp_path / f"data{suffix}"
        if isinstance(rows, str):
            path.write_text(rows, encoding="utf-8")
        elif suffix == ".csv":
            with path.open("w", newline="") as stream:
                cells = (
                    [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
                    for row in rows
                )
                csv.writer(stream).writerows([rows[0], *cells])
        else:
            write_jsonl(path, rows)
        config = DataConfig(train=str(path), **settings)
        return load_splits(
            config,
            requirements or RowRequirements(),
            chat,
            resolved_inputs or ResolvedInputs(),
            lambda _: None,
        )

    return load_data


def make_response(content, **fields):
    return {"role": "assistant", "content": content} | fields


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ({"style": "rule", "ground_truth": "21"}, "21"),
        (["1", "2"], "1, 2"),
        (["$69$,$84$.", r"$\$5$"], r"69,84., \$5"),
        ("[1, 2]", "[1, 2]"),
    ],
)
def test_answers_and_reward_columns_are_equal_in_csv_and_jsonl(load_data, suffix, cell, expected):
    row = {"prompt": '{"a": 1}', "final_answer": cell, "numbers": [3, 5]}
    assert load_data([row], suffix, WITH_ANSWERS).train[0][0].answer == expected
    requirements = PROMPTS_ONLY._replace(whole_rows=True)
    assert load_data([row], suffix, requirements).train[0][0].columns == row


@pytest.mark.parametrize(
    ("suffix", "cell", "expected"),
    [(".csv", {"ground_truth": "21"}, '{"ground_truth": "21"}'), (".jsonl", ["$1$,$2$"], "1$,$2")],
)
def test_data_version_1_keeps_its_answers(load_data, suffix, cell, expected):
    splits = load_data(
        [{"prompt": "one", "answer": cell}], suffix, WITH_ANSWERS, resolved_inputs=VERSION_1
    )
    assert splits.train[0][0].answer == expected


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": "False"}, {"masked": True}])
def test_a_loss_flag_excludes_its_message(load_data, flag):
    rows = [{"messages": [USER, make_response("red", **flag), USER, make_response("up")]}]
    assert decode_targets(CHAT, load_data(rows).train[0][0].example) == ["up<|im_end|>"]


def test_text_and_tool_call_messages_are_one_turn(load_data):
    template = builders.CHATML.replace(
        "<|im_end|>", "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>"
    )
    chat = make_chat_format(builders.make_tokenizer(template))
    call = {"role": "tool_call", "content": json.dumps(builders.CALL)}
    splits = load_data([{"messages": [USER, make_response("up"), call, call]}], chat=chat)
    turn = make_response("up", tool_calls=[{"type": "function", "function": builders.CALL}] * 2)
    expected = chat.tokenizer.apply_chat_template([USER, turn], tokenize=False)
    assert chat.decode(splits.train[0][0].example[0].ids) + "\n" == expected


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".tsv", 'prompt\tresponse\na\t"b\nc\td\ne\t12"\n', "line 2: a quotation mark opens"),
        (
            ".tsv",
            "text\tx\n" + 'a\t"b\nc"\n' * 50 + 'a\t"b\nc\t12"\n',
            "line 102: a quotation mark",
        ),
        (".csv", 'prompt,response\na,"b, c\nd,e\nf,12"\n', "line 2: a quotation mark opens"),
        (".csv", "prompt,response\na,b\n\ufeffResponse,Prompt\n", "line 3: the header is repeated"),
        (".jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .* key 'prompt' more than once"),
        (".json", '[{"text": "a"}, {"x": {"y": 1, "y": 2}}]', "row 2: .* key 'y' more than once"),
        (".jsonl", '{"x": ' + "[" * 2000 + "]" * 2000 + "}", "line 1: .* at most 100 levels"),
    ],
    ids=["tsv quotes", "tsv multi-line", "csv quotes", "header", "jsonl key", "json key", "depth"],
)
def test_an_ambiguous_file_is_rejected_with_its_row(load_data, suffix, text, message):
    with pytest.raises(UserError, match=f"data{suffix}, {message}"):
        load_data(text, suffix)


def test_a_separator_directive_and_a_multi_line_cell_are_read(load_data):
    [split] = load_data('sep=;\nprompt;response\na;"b; c\nd; e"\n', ".csv").train
    assert decode_targets(CHAT, split[0].example) == ["b; c\nd; e<|im_end|>"]


@pytest.mark.parametrize("has_bos", [False, True])
def test_each_token_of_a_long_document_is_in_the_loss_once(load_data, has_bos):
    bos = {"bos_token": "<|im_start|>", "add_bos_token": True} if has_bos else {}
    chat = make_chat_format(builders.make_tokenizer(**bos))
    texts = ["red cat", " ".join(builders.WORDS * 9), "up dog"]
    rows = [{"text": text} for text in texts]
    [split] = load_data(rows, chat=chat, max_length=8).train
    sequences = [split[index].example[0] for index in range(len(split))]
    expected = [i for text in texts for i in chat.tokenizer.encode(f"{text}<|endoftext|>")[1:]]
    assert [token for ids, is_response in sequences for token in ids[is_response]] == expected
    assert max(len(ids) for ids, _ in sequences) == 8
    assert all(ids[0] == 1 for ids, _ in sequences) == has_bos
    stored = load_data(
        rows, chat=chat, max_length=8, resolved_inputs=VERSION_1, allow_truncation=True
    )
    assert len(stored.train[0]) == 3


def test_the_truncation_guard_counts_tokens_and_unfinished_responses(load_data):
    long_rows = [*make_echo_rows(19), {"prompt": "one", "response": " red" * 500}]
    with pytest.raises(UserError, match=r"1 of 20 rows .* losing 450 of"):
        load_data(long_rows, max_length=60)
    unfinished_rows = [row | {"finish_reason": "length"} for row in make_echo_rows(3)]
    with pytest.raises(UserError, match="3 have finish_reason: length"):
        load_data(unfinished_rows)
    assert (
        load_data(long_rows, max_length=60, resolved_inputs=VERSION_1).train[0].truncated_count == 1
    )
    assert load_data(unfinished_rows, resolved_inputs=VERSION_1).train[0].truncated_count == 3
    assert load_data(unfinished_rows, allow_truncation=True).train[0].truncated_count == 3


def test_a_new_run_in_a_stored_recipe_has_the_truncation_guard_of_version_1(load_data):
    with pytest.raises(UserError, match="1 of 1 rows would be truncated"):
        load_data(
            [{"prompt": "one", "response": " red" * 500}], max_length=60, resolved_inputs=VERSION_1
        )


@pytest.mark.parametrize(
    ("reasons", "expected_count"),
    [({"stop_reason": "max_tokens"}, 1), ({"finish_reason": "stop", "done_reason": "length"}, 0)],
)
def test_the_first_finish_reason_column_decides(load_data, reasons, expected_count):
    rows = [row | reasons for row in make_echo_rows(1)]
    assert load_data(rows, allow_truncation=True).train[0].truncated_count == expected_count


def test_eval_share_does_not_consume_a_domain_column_that_is_the_response(load_data):
    rows = [{"prompt": word, "domain": "up"} for word in builders.WORDS]
    [split] = load_data(rows, columns={"response": "domain"}, eval_share=0.2).eval
    assert decode_targets(CHAT, split[0].example) == ["up<|im_end|>"]


def test_storage_is_linear_under_a_template_that_rewrites_earlier_turns(load_data, tmp_path):
    template = builders.CHATML.replace(
        "{{ m.content }}", "{{ m.content if loop.revindex < 4 else 'up' }}"
    )
    chat = make_chat_format(builders.make_tokenizer(template))
    messages = [USER, make_response("red cat")] * 100
    example = load_data([{"messages": messages}], chat=chat).train[0][0].example
    prompt = chat.tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    assert example[-1].ids[~example[-1].is_response].tolist() == prompt["input_ids"]
    [path] = (tmp_path / "cache/tokens").iterdir()
    assert path.stat().st_size < sum(ids.nbytes for ids, _ in example) / 5


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("", ""),
        ("{{ m.content }}", "{{ loop.index }} {{ m.content }}"),
        ("{{ m.content }}", "{{ m.content if loop.revindex < 4 else 'up' }}"),
        ("{{ m.content }}", "{{ m.content if loop.revindex < 40 or loop.index < 3 else 'up' }}"),
        ("{{ m.content }}", "{{ m.content }}{{ '!' if loop.first and loop.length > 60 }}"),
        (
            "assistant\n",
            "assistant\n{{ '!' if messages | selectattr('content', 'eq', '30') | list"
            " and not messages | selectattr('content', 'eq', '70') | list }}",
        ),
    ],
    ids=["plain", "numbered", "rewriting", "late rewriting", "by length", "toggled"],
)
def test_each_prompt_of_a_long_conversation_matches_the_template(original, replacement):
    chat = make_chat_format(builders.make_tokenizer(builders.CHATML.replace(original, replacement)))
    texts = [str(index) for index in range(100)]
    sequences = builders.encode(chat, *texts)
    actual = [
        chat.decode(ids[:start])
        for ids, is_response in sequences
        for start in np.flatnonzero(is_response[1:] & ~is_response[:-1]) + 1
    ]
    messages = [{"role": ("user", "assistant")[int(text) % 2], "content": text} for text in texts]
    assert actual == [
        chat.tokenizer.apply_chat_template(
            messages[:index], add_generation_prompt=True, tokenize=False
        )
        for index in range(1, 100, 2)
    ]


def test_rendered_messages_are_linear_in_the_conversations_length(monkeypatch):
    chat, lengths = make_chat_format(), []
    render_messages = chat.template.render_messages

    def count_messages(messages, **options):
        lengths.append(len(messages))
        return render_messages(messages, **options)

    monkeypatch.setattr(chat.template, "render_messages", count_messages)
    chat.render_turns([Message("user", "one"), Message("assistant", "up", True)] * 200)
    assert sum(lengths) < 30 * 400  # rendering each whole history takes 200 * 400


@pytest.mark.parametrize("damage", ["bit", "empty", "truncated"])
def test_a_damaged_token_cache_is_rebuilt(load_data, tmp_path, damage):
    load_data(make_echo_rows(5))
    [path] = (tmp_path / "cache/tokens").iterdir()
    original = path.read_bytes()
    flipped = np.frombuffer(original, np.uint8).copy()
    flipped[len(flipped) // 2] ^= 1
    path.write_bytes({"bit": flipped.tobytes(), "empty": b"", "truncated": original[:-9]}[damage])
    load_data(make_echo_rows(5))
    assert path.read_bytes() == original
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_the_token_cache_contains_no_ignored_or_unread_column(load_data, tmp_path):
    rows = [{"prompt": "one", "response": "up", "tests": "assert f()", "email": "SECRET"}]
    splits = load_data(rows, requirements=RowRequirements(reward_columns=("tests",)))
    assert splits.train[0][0].columns == {"tests": "assert f()"}
    splits = load_data(
        rows, requirements=RowRequirements(whole_rows=True), columns={"ignore": "email"}
    )
    assert splits.train[0][0].columns == rows[0]
    [path] = (tmp_path / "cache/tokens").iterdir()
    assert b"SECRET" not in path.read_bytes()


@pytest.mark.parametrize("seed", range(3))
def test_eval_share_splits_each_domain_with_or_without_routing(load_data, seed):
    domains = ("chat", "math")
    rows = [row | {"domain": domains[i % 2]} for i, row in enumerate(make_echo_rows(24, seed))]
    [split] = load_data(rows, requirements=RowRequirements(domains=domains), eval_share=0.25).eval
    assert [len(split.filter_domain(domain)) for domain in domains] == [3, 3]
    assert (
        load_data(rows, eval_share=0.25).eval[0].row_indices.tolist() == split.row_indices.tolist()
    )
    [stored] = load_data(
        rows,
        requirements=RowRequirements(domains=domains),
        eval_share=0.25,
        resolved_inputs=VERSION_1,
    ).eval
    assert sorted(stored.prompt_hashes) == sorted(stored.corpus.prompt_hash)[:6]


@pytest.mark.parametrize(
    "response", ["a,b\n1,2\n3,4", "def f(a,b):\n    return a,b", "Preis: 3,5\nSumme: 7,0"]
)
def test_a_multi_line_csv_cell_with_a_comma_on_each_line_is_one_cell(load_data, response):
    [split] = load_data([{"prompt": "one", "response": response}], ".csv").train
    assert decode_targets(CHAT, split[0].example) == [f"{response}<|im_end|>"]
