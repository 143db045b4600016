"""Tools, reasoning and plain text, in the message formats of other projects."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.common import Columns, Source
from jaxdistill.data.conversations import ConversationReader, RowRequirements
from jaxdistill.data.json_text import parse_json
from jaxdistill.data.messages import Message, ToolCall
from jaxdistill.data.sources import open_source
from jaxdistill.evaluation.problems import read_problems
from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.training import train
from jaxdistill.training.exporting import save_student_metadata
from jaxdistill.training.summary import _describe_split
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import CALL, TOOL_ROW, WEATHER, make_chat_format, make_job, write_jsonl

TOOL_TEMPLATE = "{{ tools | tojson }}" + builders.CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
)
EXPECTED = [
    Message("system", "up", tools=({"type": "function", "function": WEATHER},)),
    Message("user", "one"),
    Message("assistant", "", True, calls=(ToolCall("weather", {"city": "北京", "days": 2}),)),
    Message("tool", '{"sky": "clear"}'),
    Message("assistant", "blue", True),
]
CALL_WITH_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


def parse_row(row, requirements=RowRequirements(), **columns):  # noqa: B008
    reader = ConversationReader(Columns(**columns), None, requirements)
    return reader(parse_json(json.dumps(row))), reader.unused_fields


def make_parts(key, *texts, kind="text"):
    return [{"type": kind, key: text} for text in texts]


ROWS_BY_FORMAT = {
    "openai": {
        "tools": TOOL_ROW["tools"],
        "messages": [
            {"role": "developer", "content": "up"},
            {"role": "user", "content": make_parts("text", "o", "ne"), "tool_calls": None},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL_WITH_TEXT}]},
            {"role": "tool", "content": {"sky": "clear"}},
            {"role": "assistant", "content": "blue", "annotations": []},
        ],
    },
    "older openai": {
        "functions": [WEATHER],
        "messages": [
            *TOOL_ROW["messages"][:2],
            {"role": "assistant", "content": None, "function_call": CALL_WITH_TEXT},
            {"role": "function", "content": '{"sky": "clear"}'},
            {"role": "assistant", "content": "blue"},
        ],
    },
    "sharegpt": {
        "system": "up",
        "tools": json.dumps([WEATHER]),
        "conversations": [
            {"from": "human", "value": "one"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"sky": "clear"}'},
            {"from": "gpt", "value": "blue"},
        ],
    },
    "llama-factory": {
        "tools": json.dumps(TOOL_ROW["tools"]),
        "messages": [
            {"role": "system", "content": make_parts("value", "up"), "loss_weight": 0.0},
            {"role": "user", "content": make_parts("value", "one"), "loss_weight": 0.0},
            {
                "role": "assistant",
                "content": make_parts("value", json.dumps(CALL), kind="tool_call"),
            },
            {"role": "tool", "content": make_parts("value", '{"sky": "clear"}')},
            {"role": "assistant", "content": make_parts("value", "blue"), "loss_weight": 1.0},
        ],
    },
}
ROWS_BY_FORMAT["trl"] = {
    "tools": TOOL_ROW["tools"],
    "prompt": ROWS_BY_FORMAT["openai"]["messages"][:2],
    "completion": ROWS_BY_FORMAT["openai"]["messages"][2:],
}


@pytest.mark.parametrize("name", ROWS_BY_FORMAT)
def test_each_message_format_gives_the_same_conversation(name):
    conversation, unused = parse_row(ROWS_BY_FORMAT[name])
    assert (conversation.messages, unused) == (EXPECTED, set())


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"content": "red", "reasoning_content": "hm", "reasoning": None}, "reasoning_content"),
        ({"content": "red", "thinking": "hm"}, "thinking"),
        (
            {"content": make_parts("value", "hm", kind="reasoning") + make_parts("value", "red")},
            "reasoning",
        ),
    ],
)
def test_reasoning_is_read_unless_ignored_and_then_reported_as_unused(fields, ignored):
    row = {"prompt": "one", "response": [{"role": "assistant"} | fields], "tools": ["search"]}
    conversation, unused = parse_row(row, ignore="tools")
    assert (conversation.messages[1], unused) == (
        Message("assistant", "red", True, "hm"),
        {"tools"},
    )
    conversation, unused = parse_row(row, ignore=["tools", ignored])
    assert conversation.messages[1] == Message("assistant", "red", True)
    assert unused == {"tools", f"{ignored} (in messages)"}


def test_alpaca_history_comes_first_and_its_text_column_is_unused():
    row = {"instruction": "b", "output": 2, "history": [["a", 1]], "system": "up", "text": "### b"}
    conversation, unused = parse_row(row)
    assert [turn.content for turn in conversation.messages] == ["up", "a", "1", "b", "2"]
    assert [turn.content for turn in conversation.messages if turn.is_response] == ["1", "2"]
    assert unused == {"text"}


def test_sharegpt_preference_pair_may_choose_a_tool_call():
    *context, call = ROWS_BY_FORMAT["sharegpt"]["conversations"][:2]
    sides = {"conversations": context, "chosen": call, "rejected": {"from": "gpt", "value": "blue"}}
    conversation, _ = parse_row(ROWS_BY_FORMAT["sharegpt"] | sides, RowRequirements(pairs=True))
    assert (conversation.messages, conversation.rejected) == (
        EXPECTED[:3],
        [*EXPECTED[:2], EXPECTED[4]],
    )


def test_verl_parquet_is_read_without_null_padding(tmp_path):
    other = json.loads(json.dumps(TOOL_ROW).replace("city", "town").replace("descr", "inscr"))
    originals = [TOOL_ROW, other]
    rows = [
        {"prompt": row["messages"][:4], "tools": row["tools"], "reward_model": {"ground_truth": 7}}
        for row in originals
    ]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    reader = ConversationReader(
        Columns(),
        None,
        RowRequirements(train_responses=False, prompts=True, answer_domains=(None,)),
    )
    stored = open_source(Source(path=str(path)), "train", ResolvedInputs()).read()
    for (_, row), original in zip(stored, originals, strict=True):
        conversation = reader(row)
        assert [turn.as_dict() for turn in conversation.prompt] == original["messages"][:4]
        assert (list(conversation.prompt[0].tools), conversation.answer) == (original["tools"], "7")


def test_generate_preserves_tools_for_rollouts_and_training(fixture_directory, configure, tmp_path):
    (template := tmp_path / "all.jinja").write_text(TOOL_TEMPLATE)
    settings = {
        "model": str(fixture_directory / "rollout_model"),
        "chat_template": str(template),
        "max_new_tokens": 2,
    }
    prompts, output = write_jsonl(tmp_path / "in.jsonl", [TOOL_ROW]), tmp_path / "out.jsonl"
    for _ in range(2):  # the second time, it resumes from its own output
        generate(GenerationConfig(**settings, prompts=str(prompts), output=str(output)))
    [line] = builders.read_jsonl(output)
    context = TOOL_ROW["messages"][:4]
    assert line["tools"] == TOOL_ROW["tools"]
    assert line["messages"][:-1] == [*context[:2], context[2] | {"weight": 0}, context[3]]

    data = f"data={{train: {output}, eval: null, chat_template: {template}, "
    data += "allow_truncation: true}"
    job, on_policy = (make_job(configure(data, f"objective.name={n}")) for n in ("sft", "gkd"))
    expected = job.models.chat.tokenizer.apply_chat_template(
        context, line["tools"], add_generation_prompt=True
    )
    [(ids, is_response)] = job.datasets.splits.train[0][0].example
    prompt = on_policy.datasets.splits.train[0][0].prompt
    assert list(prompt) == list(ids[~is_response]) == expected["input_ids"]


def test_problem_question_is_the_user_message_when_a_tool_result_follows(tmp_path):
    row = ROWS_BY_FORMAT["sharegpt"] | {"choices": ["red", "blue"], "answer": "B"}
    benchmark = Benchmark(data=str(write_jsonl(tmp_path / "a.jsonl", [row])), kind="choice")
    [problem], _ = read_problems(benchmark, ResolvedInputs())
    assert problem.question.startswith("one")
    assert "blue" in problem.question
    assert [problem.prompt[0], *problem.prompt[2:]] == [EXPECTED[0], *EXPECTED[2:4]]


@pytest.mark.parametrize("has_bos", [False, True])
def test_plain_text_is_all_in_the_loss_and_ends_with_end_of_text(has_bos):
    bos = {"bos_token": "<|im_start|>", "add_bos_token": True} if has_bos else {}
    chat = make_chat_format(builders.make_tokenizer(eos_token="<|im_end|>", **bos))
    conversation, _ = parse_row({"Text": "red cat", "prompt": None})
    [(ids, is_response)] = builders.encode_messages(chat, conversation.messages)
    assert list(ids) == chat.tokenizer.encode("red cat<|endoftext|>")
    assert list(is_response) == [False] + [True] * (2 + has_bos)
    [(ids, _)] = builders.encode_messages(
        chat, parse_row({"body": "a<|endoftext|>"}, text="body")[0].messages
    )
    assert list(ids).count(0) == 1
    with pytest.raises(UserError, match="no column named prompt"):
        parse_row({"text": "red"}, RowRequirements(prompts=True))


def test_a_base_model_with_no_template_trains_on_plain_text(configure, tmp_path):
    rows = [{"text": f"{word} red cat"} for word in builders.WORDS]
    data = f"data={{train: {write_jsonl(tmp_path / 'a.jsonl', rows)}, eval: null, eval_share: 0.2}}"
    result = train(configure(data, "teacher=null", "objective.name=sft", "train.steps=4"))
    before, after = (line["eval/nll"] for line in result.metrics if "eval/nll" in line)
    assert after < before


@pytest.mark.parametrize(
    ("student", "has_chat_rows", "stop_token_ids", "has_template"),
    [
        ("student", False, ["<|endoftext|>"], False),
        ("rollout_model", False, ["<|endoftext|>", "<|im_end|>"], True),
        ("teacher", False, ["<|im_end|>", "<|endoftext|>"], True),
        ("student", True, ["<|im_end|>", "<|endoftext|>"], True),
    ],
)
def test_export_uses_the_stop_token_of_its_plain_text(
    configure, fixture_directory, tmp_path, student, has_chat_rows, stop_token_ids, has_template
):
    rows = [{"text": "red cat"}, *builders.make_echo_rows(1 if has_chat_rows else 0)]
    data = f"data={{train: {write_jsonl(tmp_path / 'a.jsonl', rows)}, eval: null}}"
    directory = RunDirectory(tmp_path / "described")
    job = make_job(configure(data, f"student.model={fixture_directory / student}"))
    save_student_metadata(job.models, job.datasets.splits, job.config.data, directory)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory.student_metadata)
    generation = json.loads((directory.student_metadata / "generation_config.json").read_text())
    assert tokenizer.convert_ids_to_tokens(generation["eos_token_id"]) == stop_token_ids
    assert (tokenizer.eos_token, bool(tokenizer.chat_template)) == (stop_token_ids[0], has_template)


def test_teacher_changes_neither_plain_text_delimiters_nor_exported_tokens(configure, tmp_path):
    special = "<s>", "<|im_start|>", "<|im_end|>"
    base = builders.make_tokenizer(None, special, bos_token="<s>")
    instruct = builders.make_tokenizer(special=special, bos_token=special[1], eos_token=special[2])
    job = make_job(
        configure(
            f"student.model={builders.write_model(tmp_path / 'base', base)}",
            f"teacher.model={builders.write_model(tmp_path / 'instruct', instruct)}",
            f"data={{train: {write_jsonl(tmp_path / 'a.jsonl', [{'text': 'up'}])}, eval: null}}",
            "data.system_prompt=unseen",
        )
    )
    [(ids, _)] = job.datasets.splits.train[0][0].example
    assert job.models.chat.decode(ids) == "up<s>"
    directory = RunDirectory(tmp_path / "described")
    save_student_metadata(job.models, job.datasets.splits, job.config.data, directory)
    config = json.loads((directory.student_metadata / "config.json").read_text())
    assert (config["bos_token_id"], config["eos_token_id"]) == (0, 0)
    assert "unseen" not in config.values()


def test_txt_file_is_not_plain_text_by_default(configure, tmp_path):
    (tmp_path / "book.txt").write_text("red cat\n")
    data = f"data={{train: {tmp_path / 'book.txt'}, eval: null}}"
    with pytest.raises(UserError, match=r"one prompt per line.*data.columns.text=prompt"):
        make_job(configure(data))
    job = make_job(configure(data, "data.columns.text=prompt"))
    [(ids, _)] = job.datasets.splits.train[0][0].example
    assert job.models.chat.decode(ids) == "red cat<|endoftext|>"


def test_summary_does_not_report_reward_columns_as_unused(configure, tmp_path, working_sandbox):
    rows = [{"prompt": "one", "test_list": ["assert f()"], "source": "mine"}]
    data = f"data={{train: {write_jsonl(tmp_path / 'a.jsonl', rows)}, eval: null}}"
    job = make_job(configure(data, "objective.name=grpo", "reward.name=code"))
    assert _describe_split(job.datasets.splits.train[0], job).endswith(
        "for the reward ['test_list'], unused ['source']"
    )


@pytest.mark.parametrize(
    "output",
    [
        '[{"name": "Bob", "role": "manager"}]',
        '[{"from": "A", "to": "B"}]',
        "[{'name': 'Bob', 'role': 'admin'}]",
        '[{"role": "assistant", "content": "hi"}]',
    ],
)
def test_json_response_is_trained_verbatim(output):
    assert parse_row({"instruction": "Q", "output": output})[0].messages[-1].content == output


def test_response_truncated_in_its_reasoning_gets_no_closing_tag():
    truncated = {"role": "assistant", "content": None, "reasoning_content": "one tw"}
    conversation, _ = parse_row(
        {"messages": [{"role": "user", "content": "Q"}, truncated], "finish_reason": "length"}
    )
    [turn] = make_chat_format().render_turns(conversation.messages, conversation.is_truncated)
    assert (turn.response, turn.has_end_token) == ("<think>\none tw", False)


def test_no_field_is_duplicated_or_lost():
    duplicated = {"role": "assistant", "content": "<think>r</think>a", "reasoning": "r"}
    conversation, unused = parse_row({"messages": [duplicated, {"role": "tool", "content": []}]})
    assert [(message.content, message.reasoning) for message in conversation.messages] == [
        ("<think>r</think>a", ""),
        ("[]", ""),
    ]
    assert unused == {"reasoning (in messages)"}
    with pytest.raises(UserError, match="the prompt ends with an assistant turn"):
        parse_row({"prompt": [{"role": "user", "content": "Q"}, duplicated], "completion": "more"})


def test_evaluate_accepts_a_row_with_tools(evaluate, tmp_path):
    (tmp_path / "all.jinja").write_text(TOOL_TEMPLATE)
    result = evaluate([TOOL_ROW], kind="exact", chat_template=str(tmp_path / "all.jinja"))
    assert result.metrics["reply_tokens"].value > 0
