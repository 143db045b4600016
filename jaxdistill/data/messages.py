"""Messages and rendered turns, independent of the format that they were read from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

PLAIN_TEXT = "text"  # the role of a document, which is a one-message conversation
IN_MESSAGES = " (in messages)"  # the suffix of an unused field's name, if it is not a column


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str = ""  # why a generated call could not be parsed

    def as_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return _drop_empty(id=self.id, type="function", function=function)


class Message(NamedTuple):
    role: str  # system, user, assistant, tool or PLAIN_TEXT
    content: str
    is_response: bool = False  # included in the loss
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""  # set in a tool result, like `call_id`
    call_id: str = ""
    tools: tuple[dict[str, Any], ...] = ()  # tool schemas, in a conversation's first message

    def as_dict(self, reasoning_key: str = "reasoning_content") -> dict[str, Any]:
        """Return the form that `apply_chat_template` takes, which has `tools` as an argument."""
        fields = {"role": self.role, "content": self.content}
        if not (self.reasoning or self.calls or self.role == "tool"):
            return fields
        return fields | _drop_empty(
            **{reasoning_key: self.reasoning},
            tool_calls=[call.as_dict() for call in self.calls],
            name=self.tool_name,
            tool_call_id=self.call_id,
        )


class Turn(NamedTuple):
    prompt: str
    response: str  # without the end-of-turn token
    has_end_token: bool = True  # false if `response` is truncated
    is_plain_text: bool = False  # if so, the text is in `prompt`, because it starts a sequence
    # `prompt` omits this many characters of the previous turn's. It then starts with an end token.
    shared_length: int = 0


def exclude_from_loss(messages: Iterable[Message]) -> list[Message]:
    return [message._replace(is_response=False) for message in messages]


def _drop_empty(**fields: Any) -> dict[str, Any]:
    """Templates test whether a key is defined, not whether its value is empty."""
    return {key: value for key, value in fields.items() if value}
