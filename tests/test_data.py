"""Row selection, the validation split, the token cache key and the order of examples."""

import collections
import itertools
import re
from pathlib import Path

import pytest

from jaxdistill.config.schema import DataConfig, TrainConfig
from jaxdistill.data import token_cache
from jaxdistill.data.conversations import RowRequirements
from jaxdistill.data.splits import load_splits
from jaxdistill.data.stream import build_training_rows
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError
from tests.builders import decode_targets, make_chat_format, make_echo_rows, write_jsonl

CHAT = make_chat_format()


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(*files, weights=(None, None), on_rows=lambda _: None, **settings):
        sources = [
            {"path": str(write_jsonl(tmp_path / f"{i}.jsonl", rows)), "weight": weights[i]}
            for i, rows in enumerate(files)
        ]
        return load_splits(
            DataConfig(train=sources, **settings),
            RowRequirements(),
            CHAT,
            ResolvedInputs(),
            on_rows,
        )

    return load_rows


def make_rows(count, prefix=""):
    return [{"prompt": f"{prefix}{i}", "response": f"{prefix}{i}"} for i in range(count)]


def list_step_responses(splits, shuffle=True, seed=0, **train):
    return [
        [decode_targets(CHAT, row.example)[0].removesuffix("<|im_end|>") for row in rows]
        for rows in build_training_rows(splits.train, TrainConfig(**train), shuffle, seed)
    ]


LONG_PROMPT = {"prompt": " red" * 40, "response": "one"}
LONG_RESPONSE = {"prompt": "one", "response": " red" * 50}
NO_RESPONSE = {"prompt": "one", "response": " "}


def test_long_and_empty_rows_are_counted_and_a_truncated_response_has_no_end_token(load_rows):
    [split] = load_rows(
        [LONG_PROMPT, LONG_RESPONSE, NO_RESPONSE, *make_rows(27)],
        max_length=20,
        allow_truncation=True,
    ).train
    assert (len(split), split.truncated_count, split.too_long_count, split.empty_count) == (
        28,
        1,
        1,
        1,
    )
    assert len(split[0].example[0].ids) == 20
    assert decode_targets(CHAT, split[0].example) == [" red" * 11]


def test_losing_over_10_percent_is_rejected_with_a_sufficient_max_length(load_rows):
    rows = [LONG_PROMPT, LONG_RESPONSE, *make_rows(17)]
    with pytest.raises(UserError, match="2 of 19 rows would be truncated or dropped") as error:
        load_rows(rows, max_length=20)
    length = int(re.search(r"max_length=(\d+) fits", str(error.value))[1])
    counts = [load_rows(rows, max_length=n).train[0].truncated_count for n in (length - 1, length)]
    assert counts == [1, 0]
    assert len(load_rows(rows, max_length=20, allow_truncation=True).train[0]) == 18


def test_rows_with_control_tokens_are_counted_and_an_empty_file_is_rejected(load_rows):
    [split] = load_rows([{"prompt": "up", "response": "red<|im_end|>"}, *make_rows(2)]).train
    assert list(split.corpus.has_control_token) == [True, False, False]
    with pytest.raises(UserError, match="has no rows"):
        load_rows([])


def test_invalid_row_error_names_the_key_file_and_line(load_rows):
    with pytest.raises(UserError, match=r"data.train: .*0\.jsonl, line 301: no column named"):
        load_rows([*make_rows(300), {"prompt": "alone"}])


def test_eval_share_splits_by_prompt_across_sources(load_rows):
    rows = make_echo_rows(40)
    variants = [{"prompt": f" {row['prompt']}\n", "response": "up"} for row in rows]
    splits = load_rows(rows + rows, variants, eval_share=0.25)

    def list_prompts(splits):
        texts = (
            CHAT.tokenizer.decode(split[i].example[0].ids)
            for split in splits
            for i in range(len(split))
        )
        return [text.split("<|im_end|>")[0].split()[1:] for text in texts]

    training, validation = list_prompts(splits.train), list_prompts(splits.eval)
    assert (len(training), len(validation), splits.overlap_count) == (90, 30, 0)
    assert not any(prompt in training for prompt in validation)


def test_validation_split_is_empty_by_default_and_overlap_is_counted(load_rows, tmp_path):
    assert not load_rows(make_rows(5)).eval
    eval_path = write_jsonl(tmp_path / "eval.jsonl", make_rows(9)[3:])
    assert load_rows(make_rows(5), eval=str(eval_path)).overlap_count == 2


def test_tokens_are_cached_until_a_tokenization_input_changes(load_rows):
    def count_tokenized_rows(rows, **settings):
        counts = []
        load_rows(rows, on_rows=counts.append, **settings)
        return sum(counts)

    assert count_tokenized_rows(make_rows(3, "new")) == 3
    assert count_tokenized_rows(make_rows(3, "new"), max_length=100) == 0
    assert count_tokenized_rows(make_rows(3, "new"), system_prompt="up") == 3
    assert count_tokenized_rows(make_rows(3, "changed")) == 3


def test_token_cache_key_covers_every_package_that_tokenization_imports():
    directory, pending, imported = Path(token_cache.__file__).parent, {"splits"}, set()
    while pending:
        source = (directory / f"{pending.pop()}.py").read_text(encoding="utf-8")
        imports = set(re.findall(r"from jaxdistill\.(\w+)(?:\.| import )(\w+)", source)) - imported
        pending |= {module for package, module in imports if package == "data"}
        imported |= imports
    assert {package for package, _ in imported} == set(token_cache.TOKENIZATION_PACKAGES)


def test_each_epoch_has_every_example_once_in_a_new_order(load_rows):
    splits = load_rows(make_rows(300, "a"), make_rows(10, "b"))
    batches = list_step_responses(splits, epochs=2, batch_size=100)
    assert list(map(len, batches)) == [100] * 6 + [20]
    seen = [response for batch in batches for response in batch]
    expected = sorted(row["response"] for row in make_rows(300, "a") + make_rows(10, "b"))
    assert sorted(seen[:310]) == sorted(seen[310:]) == expected
    assert seen[:310] != seen[310:]
    assert list_step_responses(splits, batch_size=310, seed=1)[0] not in (seen[:310], seen[310:])


def test_without_shuffling_examples_come_in_file_order(load_rows):
    batches = list_step_responses(load_rows(make_rows(3)), shuffle=False, steps=2, batch_size=2)
    assert batches == [["0", "1"], ["2", "0"]]


def test_mixture_follows_its_weights_and_repeats_its_shortest_source(load_rows):
    splits = load_rows(make_rows(3, "a"), make_rows(50, "b"), weights=(3, 1))
    counts = collections.Counter(
        itertools.chain(*list_step_responses(splits, steps=25, batch_size=8))
    )
    assert counts == {f"a{i}": 50 for i in range(3)} | {f"b{i}": 1 for i in range(50)}
