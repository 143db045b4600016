"""Reads messages and tools in the formats of OpenAI, ShareGPT and LLaMA-Factory."""

import contextlib
import json
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from jaxdistill.data.json_text import TableCell, parse_json, to_json
from jaxdistill.data.loss_flags import is_included_in_loss, pop_loss_flags
from jaxdistill.data.messages import IN_MESSAGES, Message, ToolCall
from jaxdistill.data.row_fields import as_list, as_text, get_fields, is_empty, normalize_label
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError

_CALL_ROLES = ("function_call", "tool_call")  # whose content is the call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_calls"), "calls"),
}
_CALL_FIELDS = ("tool_calls", "function_call")
_CONTENT_FIELDS = {"content", "value", *_CALL_FIELDS}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_START = r"""\s*\{.*?(["'])(?:role|from)\1\s*:"""
_MESSAGES_AS_TEXT = re.compile(rf"\s*\[{_MESSAGE_START}", re.DOTALL | re.I)
_MESSAGES_IN_TABLE_CELL = re.compile(rf"\s*+\[?{_MESSAGE_START}", re.DOTALL | re.I)


class MessageReader:
    """Adds unread and ignored fields to `unused`."""

    def __init__(self, ignored: Collection[str], unused: set[str]):
        self._ignored, self._unused = ignored, unused

    def __call__(self, value: Any) -> list[Message]:
        messages: list[Message] = []
        for message in map(self._read_message, as_list(value, "the messages")):
            if messages and _continues_turn(messages[-1], message) and get_data_version() > 1:
                message = _merge_messages(messages.pop(), message)
            messages.append(message)
        return messages

    def _read_message(self, value: Any) -> Message:
        fields = get_fields(value, "a message")
        if not (fields.keys() & _CONTENT_FIELDS and fields.keys() & {"role", "from"}):
            expected = "a role and content, or from and value"
            raise UserError(f"a message needs {expected}: {reprlib.repr(value)}")
        self._record_unused({name: fields.pop(name) for name in self._ignored if name in fields})
        is_empty_list = fields.get("content") == []
        raw_role = _pop_first(fields, "role", "from")
        content = _pop_first(fields, "content", "value")
        if not (role := _ROLES.get(normalize_label(raw_role))):
            raise UserError(f"role {raw_role!r} is not one of {', '.join(_ROLES)}")
        if normalize_label(raw_role) in _CALL_ROLES and not isinstance(content, list):
            content = [{"type": "tool_call", "value": content}]
        if role == "tool" and is_empty_list:
            content = "[]"
        elif role == "tool" and _is_json_result(content):
            content = to_json(content)
        message = self._read_content(role, content, _pop_first(fields, *_CALL_FIELDS))
        loss_flags = pop_loss_flags(fields)
        if role == "assistant":
            is_trained = is_included_in_loss(loss_flags)
            keys = [name for name in REASONING_FIELDS if isinstance(fields.get(name), str)]
            if message.content.lstrip().startswith("<think>"):  # the field would repeat it
                keys = []
            reasoning = message.reasoning or as_text(_pop_first(fields, *keys), "the reasoning")
            message = message._replace(reasoning=reasoning)
            message = message._replace(is_response=is_trained and _has_output(message))
        elif message.calls or message.reasoning:
            raise UserError(f"only an assistant's turn may have tool calls or reasoning: {role=}")
        elif role == "tool":
            name, call_id = (as_text(_pop_first(fields, k), k) for k in ("name", "tool_call_id"))
            message = message._replace(tool_name=name, call_id=call_id)
        self._record_unused(fields)
        return message

    def _read_content(self, role: str, content: Any, calls: Any) -> Message:
        parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": [calls]}
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, Mapping):
                parts["text"].append(part)
                continue
            fields = get_fields(part, "a part")
            if (kind := normalize_label(fields.pop("type", "text"))) not in _PART_TYPES:
                raise UserError(f"only text can be read, not a part of type {reprlib.repr(kind)}")
            if not fields.keys() & {"text", "value", kind}:
                raise UserError(f"a part needs text or a value: {reprlib.repr(part)}")
            if kind in self._ignored and kind != "text":
                self._record_unused({kind: part})
                continue
            parts[_PART_TYPES[kind]].append(_pop_first(fields, "text", "value", kind))
            self._record_unused(fields)
        text, reasoning = (
            "".join(as_text(part, f"the {role}'s content") for part in parts[kind])
            for kind in ("text", "reasoning")
        )
        calls = (call for part in parts["calls"] for call in as_list(part, "the tool calls"))
        return Message(role, text, reasoning=reasoning, calls=tuple(map(self._read_call, calls)))

    def _read_call(self, value: Any) -> ToolCall:
        fields = get_fields(value, "a tool call")
        fields |= get_fields(_as_object(fields.pop("function", ""), "a call's function"), "a call")
        name, call_id = (as_text(_pop_first(fields, k), f"a call's {k}") for k in ("name", "id"))
        if not name:
            raise UserError(f"a tool call needs a name: {reprlib.repr(value)}")
        arguments = _pop_first(fields, "arguments", "parameters")
        self._record_unused({key: fields[key] for key in fields.keys() - {"type", "index"}})
        return ToolCall(name, _as_object(arguments, f"the arguments of {name}"), call_id)

    def _record_unused(self, fields: Mapping[str, Any]) -> None:
        self._unused.update(key + IN_MESSAGES for key in fields if not is_empty(fields[key]))


def _has_output(message: Message) -> bool:
    return bool(message.calls or message.content.strip() or message.reasoning.strip())


def _continues_turn(previous: Message, message: Message) -> bool:
    """A turn is reasoning, then text, then calls. Text after text or calls starts another."""
    is_before_text = not (previous.content.strip() or previous.calls) and previous.reasoning
    return previous.role == message.role == "assistant" and bool(message.calls or is_before_text)


def _merge_messages(first: Message, second: Message) -> Message:
    if len({message.is_response for message in (first, second) if _has_output(message)}) > 1:
        raise UserError("consecutive assistant messages form one turn, but their loss flags differ")
    content = "\n\n".join(filter(None, [first.content, second.content]))
    reasoning = "\n\n".join(filter(None, [first.reasoning, second.reasoning]))
    is_response = first.is_response or second.is_response
    return Message("assistant", content, is_response, reasoning, first.calls + second.calls)


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Return the tool schemas in OpenAI's current format, which templates expect."""
    tools = []
    for item in as_list(value, "the tools"):
        tool = _as_object(item, "a tool")
        if "function" not in tool:
            tool = {"type": tool.pop("type", "function"), "function": tool}
        if not (isinstance(tool["function"], dict) and tool["function"].get("name")):
            raise UserError(f"a tool needs a name: {reprlib.repr(item)}")
        tools.append(tool)
    return tuple(tools)


def read_history(value: Any) -> list[Message]:
    """Read Alpaca's `history`, whose responses are also trained on, as in LLaMA-Factory."""
    messages = []
    for pair in as_list(value, "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise UserError(f"history must list [prompt, response] pairs, not {reprlib.repr(pair)}")
        prompt, response = (as_text(text, "history") for text in pair)
        messages += [Message("user", prompt), make_assistant_message(response)]
    return messages


def make_assistant_message(text: str) -> Message:
    return Message("assistant", text, bool(text.strip()))


def parse_text_or_messages(value: Any) -> Any:
    """Return a list if `value` is one or more messages, even as JSON text; otherwise `value`."""
    if isinstance(value, str):
        pattern = _MESSAGES_IN_TABLE_CELL if isinstance(value, TableCell) else _MESSAGES_AS_TEXT
        if not (match := pattern.match(value)):
            return value
        with contextlib.suppress(json.JSONDecodeError):
            parsed = parse_json(value)
            messages = parsed if isinstance(parsed, list) else [parsed]
            if all(map(_is_message, messages)):
                return messages
        if match[1] == "'" and re.search(r"'(content|value)'", value) and value.endswith("}]"):
            raise UserError("the messages are Python literals; expected JSON")
    is_message = isinstance(value, Mapping) and set(map(normalize_label, value)) & {"role", "from"}
    return [value] if is_message else value


def parse_text_cell(cell: Any) -> Any:
    """Return a table cell's messages as a list, and any other JSON in it as text."""
    if not isinstance(cell, TableCell):
        return cell
    with contextlib.suppress(UserError):  # a response may be any text, such as malformed JSON
        if isinstance(messages := parse_text_or_messages(cell), list):
            return messages
    return str(cell)


def _as_object(value: Any, description: str) -> dict[str, Any]:
    """Accept an object or its JSON text. Numbers are parsed, so that templates omit quotes."""
    try:
        parsed = parse_json(value.strip() or "{}") if isinstance(value, str) else value
        result = json.loads(to_json(parsed))
        as_text(json.dumps(result, ensure_ascii=False), description)
    except ValueError:
        result = None
    if not isinstance(result, dict):
        raise UserError(f"{description} must be a JSON object, not {reprlib.repr(value)}")
    return result


def _is_message(value: Any) -> bool:
    """Distinguish a message from other objects with a `role`, such as staff records."""
    items = value.items() if isinstance(value, dict) else ()
    fields = {normalize_label(name): item for name, item in items}
    has_role = normalize_label(fields.get("role") or fields.get("from")) in _ROLES
    return has_role and bool(fields.keys() & _CONTENT_FIELDS)


def _pop_first(fields: dict[str, Any], *names: str) -> Any:
    """Return the first nonempty field of `names`, and remove those that have its value."""
    value = next((fields[name] for name in names if not is_empty(fields.get(name, ""))), "")
    for name in names:
        if fields.get(name) == value:
            fields.pop(name)
    return value


def _is_json_result(content: Any) -> bool:
    """Return whether a tool's result is a JSON value, rather than text or content parts."""
    if not (isinstance(content, list) and content):
        return isinstance(content, dict | list | bool)
    types = (*_PART_TYPES, "image", "image_url", "input_image", "audio", "input_audio", "video")
    return not all(isinstance(part, dict) and part.get("type") in types for part in content)
