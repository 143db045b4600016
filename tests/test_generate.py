import json
import re

import pytest

from jaxdistill import generate as command
from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import decode_targets, make_echo_rows, make_job, read_jsonl, write_jsonl


@pytest.fixture
def generate_rows(fixture_directory, tmp_path):
    """Return a function that generates from `rows` and returns the output lines."""

    def generate_rows(rows, **settings):
        settings = {
            "model": str(fixture_directory / "rollout_model"),
            "prompts": str(write_jsonl(tmp_path / "prompts.jsonl", rows)),
            "output": str(tmp_path / "out.jsonl"),
            "max_new_tokens": 10,
        } | settings
        generate(GenerationConfig(**settings))
        return read_jsonl(tmp_path / "out.jsonl")

    return generate_rows


def test_output_is_valid_training_data_with_loss_only_on_new_completions(
    generate_rows, configure, tmp_path
):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, builders.WORDS, strict=False)
    ]
    rows = [{"question": row["prompt"], "answer": "old", "ID": 7.5} for row in make_echo_rows(6)]
    lines = generate_rows([*rows, {"messages": turns}], samples=2, system_prompt="up")
    assert [line["messages"][1]["content"] for line in lines[:12:2]] == [
        row["question"] for row in rows
    ]
    assert (lines[0]["answer"], lines[0]["ID"]) == ("old", 7.5)
    contents = [turn["content"] for turn in lines[-1]["messages"][:-1]]
    assert contents == ["up", "red", "green", "blue"]
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}

    job = make_job(configure(f"data={{train: {tmp_path}/out.jsonl, allow_truncation: true}}"))
    [split] = job.datasets.splits.train
    assert [decode_targets(job.models.chat, split[i].example) for i in range(len(split))] == [
        [response + "<|im_end|>" * (line["finish_reason"] == "stop")]
        for line in lines
        if (response := line["messages"][-1]["content"]).strip()
    ]


def test_generation_resumes_from_any_truncation_point(generate_rows, tmp_path):
    rows, file = make_echo_rows(5), tmp_path / "out.jsonl"
    generate_rows(rows, samples=3)
    expected = file.read_bytes()
    for size in (
        0,
        10,
        expected.index(b"\n") + 1,
        len(expected) // 2,
        len(expected) - 1,
        len(expected),
    ):
        file.write_bytes(expected[:size])
        generate_rows(rows, samples=3)
        assert file.read_bytes() == expected


def test_mismatched_job_is_rejected_and_leaves_the_output_unchanged(generate_rows, tmp_path):
    lines = generate_rows(rows := make_echo_rows(2))
    with pytest.raises(UserError, match=r"temperature is 0\.5, expected 1\.0"):
        generate_rows(rows, temperature=0.5)
    with pytest.raises(UserError, match="fingerprint of prompts is "):
        generate_rows(rows[::-1])
    with pytest.raises(UserError, match=r"mine\.jsonl exists"):
        generate_rows(rows, output=str(write_jsonl(tmp_path / "mine.jsonl", rows)))
    assert read_jsonl(tmp_path / "out.jsonl") == lines
    assert read_jsonl(tmp_path / "mine.jsonl") == rows


@pytest.mark.parametrize("order", [[1, 2, 3], [0, 1, 3], [0, 1, 2, 3, 3]])
def test_output_with_removed_or_added_lines_is_not_resumed(generate_rows, tmp_path, order):
    lines = generate_rows(make_echo_rows(2), samples=2)
    edited = write_jsonl(tmp_path / "out.jsonl", [lines[i] for i in order]).read_bytes()
    with pytest.raises(UserError, match=r"line \d: the file was edited"):
        generate_rows(make_echo_rows(2), samples=2)
    assert (tmp_path / "out.jsonl").read_bytes() == edited


def test_input_column_named_like_an_output_column_is_replaced(generate_rows):
    [line] = generate_rows([{"prompt": "up", "Reply_Tokens": -1, "sample": "mine"}])
    assert list(line) == ["sample", "messages", "finish_reason", "reply_tokens"]


def test_output_on_eight_devices_matches_one_device(generate_rows, tmp_path, eight_devices):
    expected = generate_rows(make_echo_rows(9))
    (tmp_path / "out.jsonl").unlink()
    eight_devices()
    assert generate_rows(make_echo_rows(9), tensor=2) == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(" ", "there is no prompt"), (" red" * 2048, "tokens, expected fewer than .* 2,048")],
)
def test_invalid_row_is_reported_before_any_output_is_written(
    generate_rows, tmp_path, prompt, message
):
    model = builders.write_model(
        tmp_path / "model", builders.make_tokenizer(), max_position_embeddings=2048
    )
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        generate_rows([{"prompt": "up"}, {"prompt": prompt}], model=str(model))
    assert not (tmp_path / "out.jsonl").exists()


def test_prompt_flag_and_text_file_give_the_same_line(fixture_directory, tmp_path, capfd):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfred: 1 # cat\r\n\r\n")
    outputs = []
    for flags in ["--prompt", "red: 1 # cat"], ["--prompts", f"{tmp_path}/a.txt"]:
        command.main(
            [f"{fixture_directory}/rollout_model", *flags, "--greedy", "--max-new-tokens", "10"]
        )
        outputs.append(json.loads(capfd.readouterr().out))
    assert outputs[0] == outputs[1]
    assert outputs[0]["messages"][0] == {"role": "user", "content": "red: 1 # cat"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rollout_model"], "give either --prompt or --prompts"),
        (
            ["rollout_model", "--prompt=up", "--top-p=2"],
            "--top-p: should be less than or equal to 1",
        ),
        (
            ["rollout_model", "--prompt=up", "--stop-tokens=[red cat]"],
            "--stop-tokens: 'red cat' is 2",
        ),
        (["rollout_model", "--prompts=data.model.csv"], "no file matches data.model.csv"),
        (
            ["rollout_model", "--prompts=d/*.jsonl", "--output=d/a.jsonl"],
            "would be one of the --prompts",
        ),
        (
            ["rollout_model", "--prompt=up", "--tensor=2"],
            "--tensor 2 does not fit the 1 device(s).",
        ),
        (["student", "--prompt=up"], "--chat-template: no model has a chat template"),
    ],
)
def test_error_names_the_flag(fixture_directory, arguments, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        command.main([f"{fixture_directory}/{arguments[0]}", *arguments[1:]])
