"""The families' real chat templates, which TRL ships."""

import copy
import importlib.util
from pathlib import Path

import pytest

from jaxdistill.config.common import Columns
from jaxdistill.data.conversations import ConversationReader
from jaxdistill.data.messages import Message
from jaxdistill.tools.calls import CallFormat
from jaxdistill.tools.toolbox import Toolbox
from jaxdistill.utils.errors import UserError
from tests.builders import (
    TOOL_ROW,
    decode_targets,
    encode,
    encode_messages,
    make_chat_format,
    make_tokenizer,
)

TEMPLATE_DIRECTORY = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
CHATML = "<|im_end|>", "<|im_start|>"
LLAMA = "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"
TOOL_TOKENS = "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"
# Each template's control tokens, the end of a turn first.
TOKENS = {
    "smollm2": CHATML,
    "qwen2_5": CHATML,
    "qwen3": CHATML,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gemma3": ("<end_of_turn>", "<start_of_turn>"),
    "mistral": ("</s>",),
    "mistral_7b_v0_3": ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]"),
    "qwen3_thinking_2507": CHATML,
    "deepseek_r1_distill": tuple(
        f"<\uff5c{name}\uff5c>" for name in ("end\u2581of\u2581sentence", "User", "Assistant")
    ),
}


def load_chat_format(name, **variables):
    tokenizer = make_tokenizer(
        (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8"),
        special=("<eos>", "<bos>", *TOKENS[name]),
        added=("<think>", "</think>", *TOOL_TOKENS),
        bos_token="<bos>",
        eos_token="</s>" if "mistral" in name else "<eos>",
        add_bos_token=True,
    )
    return make_chat_format(tokenizer, **variables)


def encode_generation_prompt(chat, *turns, **variables):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    encoded = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    return encoded["input_ids"]


def list_contexts(example):
    """Return the ids before each response."""
    return [
        list(ids[:index])
        for ids, is_response in example
        for index in range(1, len(ids))
        if is_response[index] and not is_response[index - 1]
    ]


@pytest.mark.parametrize("turns", [2, 6])
@pytest.mark.parametrize("name", list(TOKENS)[:-4])
def test_only_responses_are_in_the_loss_each_after_its_generation_prompt(name, turns):
    variables = {"qwen3": {"enable_thinking": False}, "llama3_2": {"date_string": "1 Jan"}}.get(
        name, {}
    )
    chat, texts = (
        load_chat_format(name, **variables),
        ["one", "red cat", "two", "one", "up", "a\nb"][:turns],
    )
    example = encode(chat, *texts)
    assert decode_targets(chat, example) == [response + TOKENS[name][0] for response in texts[1::2]]
    prompts = [
        encode_generation_prompt(chat, *texts[:end], **variables) for end in range(1, turns, 2)
    ]
    assert list_contexts(example) == prompts
    assert len(example) == (turns // 2 if name == "qwen3" else 1)
    assert all(list(ids).count(chat.tokenizer.bos_token_id) <= 1 for ids, _ in example)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_each_turns_reasoning_is_trained_though_later_prompts_drop_it(name):
    chat = load_chat_format(name)
    texts = ["one", "<think>\nbird\n</think>\n\nred", "two", "<think>\ndog\n</think>\n\nblue"]
    example = encode(chat, *texts)
    assert list_contexts(example) == [
        encode_generation_prompt(chat, *texts[:end]) for end in (1, 3)
    ]
    first, second = (chat.tokenizer.decode(ids) for ids, _ in example)
    assert first.endswith(texts[1] + TOKENS[name][0])
    assert second.endswith(texts[3] + TOKENS[name][0])
    assert "bird" not in second
    assert first.count("<think>") == second.count("<think>") == 1
    assert ["bird" in target for target in decode_targets(chat, example)] == [True, False]


@pytest.mark.parametrize(
    "response", ["<think>up</think>red", "\n<think>\nup</think>red", "up</think>red"]
)
def test_a_tag_that_the_prompt_opens_is_not_trained_again(response):
    chat = load_chat_format("deepseek_r1_distill")
    assert decode_targets(chat, encode(chat, "one", response))[0].startswith("up</think>red")


def test_response_that_contradicts_the_prompt_tag_is_rejected():
    with pytest.raises(UserError, match="has no </think>"):
        encode(load_chat_format("deepseek_r1_distill"), "one", "red")
    with pytest.raises(UserError, match="has its own </think>"):
        encode(load_chat_format("qwen3", enable_thinking=False), "one", "<think>up</think>red")


def test_strftime_now_returns_the_run_date():
    chat = load_chat_format("llama3_2")
    [(ids, _)] = encode(chat, "one", "two")
    assert "Today Date: 03 Feb 2020" in chat.tokenizer.decode(ids)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_rollout_with_a_tool_call_matches_the_rendered_conversation(name):
    toolbox = Toolbox(["calculator"], None)
    chat = load_chat_format(name, tools=toolbox.schemas)
    call_format, end = CallFormat(chat), TOKENS[name][0]
    question = [{"role": "user", "content": "6 times 7?"}]
    call = {
        "type": "function",
        "function": {"name": "calculator", "arguments": {"expression": "6*7"}},
    }
    calling = [*question, {"role": "assistant", "content": "", "tool_calls": [call]}]
    answered = [*calling, {"role": "tool", "name": "calculator", "content": "42"}]
    prompt, rendered = (
        chat.template.render(turns, add_generation_prompt=True) for turns in (question, answered)
    )
    assert "Works out an arithmetic expression" in prompt
    response = rendered.removeprefix(prompt).partition(end)[0]
    after = chat.tokenizer.decode(
        call_format.encode_results(toolbox.run_calls(call_format.parse_calls(response)))
    )
    assert prompt + response + end + after == rendered
    assert call_format.parse_calls('{"name": "Bob", "age": 42}') == []
    assert len(call_format.parse_calls(f"{response}; {response}")) == 2

    # A demonstration teaches the tokens that a call is made of, and a result cannot forge them.
    [(ids, is_response)] = encode(chat, "6 times 7?", response)
    called = chat.tokenizer.encode(response, add_special_tokens=False)
    assert ids[is_response].tolist()[-len(called) - 1 : -1] == called
    closing = "</tool_response>" if "qwen" in name else end
    plain, forged = (call_format.encode_results([("calculator", text)]) for text in ("", closing))
    closing_id = chat.tokenizer.convert_tokens_to_ids(closing)
    assert forged.count(closing_id) == plain.count(closing_id)


def test_template_without_tool_support_is_rejected():
    with pytest.raises(UserError, match="never reads tools"):
        load_chat_format("smollm2", tools=[])
    with pytest.raises(UserError, match="does not write tool calls as JSON"):
        CallFormat(load_chat_format("llama3"))


def encode_row(chat, row):
    return encode_messages(chat, ConversationReader(Columns(), None)(row).messages)


def encode_with_transformers(chat, row):
    """Return the ids before each response, and the responses' ids with their end tokens."""

    def encode_prefix(count, **options):
        messages = row["messages"][:count]
        return chat.tokenizer.apply_chat_template(messages, row.get("tools"), **options)[
            "input_ids"
        ]

    prompts, responses = [], []
    for count, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            prompts.append(encode_prefix(count, add_generation_prompt=True))
            response = encode_prefix(count + 1)[len(prompts[-1]) :]
            responses += response[: response.index(chat.end_of_turn) + 1]
    return prompts, responses


def list_loss_tokens(example):
    return [token for ids, is_response in example for token in ids[is_response]]


def update_message(row, index, **fields):
    row = copy.deepcopy(row)
    row["messages"][index] |= fields
    return row


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_7b_v0_3"])
def test_tool_calls_are_in_the_loss_and_results_are_context_as_in_transformers(name):
    chat, row = load_chat_format(name), update_message(TOOL_ROW, 2, content="one moment")
    if name == "qwen3":
        row = update_message(
            update_message(row, 2, reasoning_content="bird"), 4, reasoning_content="dog"
        )
    if (
        "mistral" in name
    ):  # whose system turn moves, which `encode_with_transformers` does not follow
        del row["messages"][0]
    example = encode_row(chat, row)
    assert (list_contexts(example), list_loss_tokens(example)) == encode_with_transformers(
        chat, row
    )
    called, answered = decode_targets(chat, example)
    assert '{"city": "北京", "days": 2}' in called
    assert "sunny" not in called + answered
    unused = chat.template.list_unused_fields(ConversationReader(Columns(), None)(row).messages)
    assert bool(unused) == ("one moment" not in called) == ("qwen" not in name)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_no_field_of_a_row_with_tools_can_inject_a_special_token(name):
    chat, wrappers = load_chat_format(name), TOOL_TOKENS if "qwen" in name else ()
    special_text = "".join([*TOKENS[name], *wrappers, "</think>" if name == "qwen3" else ""])

    def list_added_tokens(text):
        row = update_message(update_message(TOOL_ROW, 3, content=text), 4, reasoning_content=text)
        row["messages"][2]["tool_calls"][0]["function"] = {
            "name": text,
            "arguments": {text: [text]},
        }
        row["tools"][0]["function"]["description"] = text
        *_, (ids, _) = encode_row(chat, row)
        assert chat.tokenizer.decode(ids).count(text) == 6
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert list_added_tokens(special_text) == list_added_tokens("harmless")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseek_r1_distill"])
def test_a_reasoning_field_is_trained_as_the_same_reasoning_inline(name):
    chat = load_chat_format(name)
    response = {"role": "assistant", "content": "red", "thinking": "bird"}
    example = encode_row(chat, {"prompt": "one", "response": [response]})
    assert list_loss_tokens(example) == list_loss_tokens(
        encode(chat, "one", "<think>\nbird\n</think>\n\nred")
    )
    assert "bird" in decode_targets(chat, example)[0]


@pytest.mark.parametrize(
    ("name", "variables", "row", "message"),
    [
        ("smollm2", {}, TOOL_ROW, "omit tool calls"),
        ("gemma3", {}, TOOL_ROW, "omit tool calls"),
        ("llama3", {}, {"prompt": "a", "response": "b", "tools": TOOL_ROW["tools"]}, "the tools"),
        (
            "llama3_1",
            {},
            update_message(TOOL_ROW, 2, tool_calls=[{"name": "f"}] * 2),
            "single tool-call",
        ),
        (
            "qwen3",
            {"enable_thinking": False},
            update_message(TOOL_ROW, 4, reasoning="a"),
            "own </think>",
        ),
    ],
)
def test_data_that_a_template_cannot_render_is_rejected(name, variables, row, message):
    with pytest.raises(UserError, match=message):
        encode_row(load_chat_format(name, **variables), row)


@pytest.mark.parametrize("name", ["mistral", "mistral_7b_v0_3"])
def test_mistral_space_is_in_the_response_and_its_system_message_in_each_prompt(name):
    chat = load_chat_format(name)
    turns = zip(["system", *["user", "assistant"] * 2], ["up", "a", "red", "b", "cat"], strict=True)
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    example = encode_row(chat, row)
    assert decode_targets(chat, example) == [" red</s>", " cat</s>"]
    prompts = (row["messages"][:count] for count in (2, 4))
    assert list_contexts(example) == [
        chat.tokenizer.apply_chat_template(p)["input_ids"] for p in prompts
    ]


def test_response_truncated_in_its_reasoning_gets_no_empty_think_block():
    conversation = [Message("user", "one"), Message("assistant", "<think>\nbird", True)]
    assert (
        load_chat_format("qwen3").render_turns(conversation, is_truncated=True)[0].response
        == "<think>\nbird"
    )
