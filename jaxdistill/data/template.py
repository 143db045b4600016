"""Renders a chat template, and detects what it omits by rendering probe conversations."""

import datetime
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from jaxdistill.data.message_formats import REASONING_FIELDS
from jaxdistill.data.messages import IN_MESSAGES, Message, ToolCall
from jaxdistill.utils.errors import UserError, format_key

_MARKER, _CALL_ID = "PROBESEEN", "probe0001"  # Mistral's call ids have nine characters
_CALL = ToolCall("probe", {"probe_key": "value"}, _CALL_ID)
PROBE_QUESTION = Message("user", "Question")
PROBE_TOOL_CALL = Message("assistant", "", calls=(_CALL,))

_ANSWER = Message("assistant", "Answer")
_TOOL = {"name": _MARKER, "description": "A", "parameters": {"type": "object", "properties": {}}}
_MARKED_CALL = Message("assistant", "", calls=(_CALL._replace(arguments={"key": _MARKER}),))
_MARKED_RESULT = Message("tool", _MARKER, tool_name=_CALL.name, call_id=_CALL_ID)
_TEXT_BESIDE_CALLS = "text beside tool calls"
# For each feature that a template may omit, a conversation that has _MARKER in that feature.
_PROBES = {
    "the system turn": [Message("system", _MARKER), PROBE_QUESTION],
    "a later system turn": [PROBE_QUESTION, _ANSWER, Message("system", _MARKER), PROBE_QUESTION],
    "the tools": [PROBE_QUESTION._replace(tools=({"type": "function", "function": _TOOL},))],
    "tool calls": [PROBE_QUESTION, _MARKED_CALL],
    "tool results": [PROBE_QUESTION, PROBE_TOOL_CALL, _MARKED_RESULT],
    _TEXT_BESIDE_CALLS: [PROBE_QUESTION, PROBE_TOOL_CALL._replace(content=_MARKER)],
}


class Template:
    """`source` is empty if the model has no template, which is an error only when rendering."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, date: datetime.date, variables: Mapping[str, Any]
    ):
        self._tokenizer, self.variables = tokenizer, variables
        source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.source = _substitute_date(source, date)
        self._supports_feature = functools.cache(self._probe_feature)
        _check_variables(self.source, variables)

    def render_messages(
        self, messages: Sequence[Message], add_generation_prompt: bool = False
    ) -> str:
        """The tools in `messages`, if any, override the run's."""
        key = self._reasoning_key if any(message.reasoning for message in messages) else ""
        dicts = [message.as_dict(key) for message in messages]
        overrides: dict[str, Any] = {"tools": list(tools)} if (tools := messages[0].tools) else {}
        return self.render(dicts, add_generation_prompt, **overrides)

    def render(self, dicts: list[Any], add_generation_prompt: bool = False, **changes: Any) -> str:
        """Render message dicts, with `changes` to the template's variables."""
        self._require_source()
        options: dict[str, Any] = {"chat_template": self.source, "tokenize": False}
        options["add_generation_prompt"] = add_generation_prompt
        variables = {**self.variables, **changes}
        try:
            return str(self._tokenizer.apply_chat_template(dicts, **options, **variables))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template fails: {error}") from error

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Convert `messages` to the form that the template renders, or raise if it omits data."""
        self._require_source()
        for feature in _iterate_features(messages):
            if not self._supports_feature(feature):
                hint = f"Set {format_key('data.chat_template')} to another template"
                if feature == "the tools":
                    hint += f", or list their column in {format_key('data.columns.ignore')}"
                raise UserError(f"the chat template would omit {feature}. {hint}")
        inlined = map(self._adapt_reasoning, messages)
        return [m._replace(content="") if self._drops_text(m) else m for m in inlined]

    def list_unused_fields(self, messages: Sequence[Message]) -> set[str]:
        """Llama 3 cannot render text and a tool call in one turn. That is reported, not raised."""
        affected = map(self._adapt_reasoning, filter(self._drops_text, messages))
        return {_TEXT_BESIDE_CALLS + IN_MESSAGES for message in affected if message.content}

    def _adapt_reasoning(self, message: Message) -> Message:
        needs_inlining = message.reasoning and not self._reasoning_key
        return inline_reasoning(message) if needs_inlining else message

    def _drops_text(self, message: Message) -> bool:
        return bool(message.calls) and not self._supports_feature(_TEXT_BESIDE_CALLS)

    def _probe_feature(self, feature: str) -> bool:
        probe = _PROBES[feature]
        try:
            return _MARKER in self.render_messages(probe, probe[-1].role != "assistant")
        except UserError:  # templates raise on an unknown role
            return False

    @functools.cached_property
    def _reasoning_key(self) -> str:
        """The message field from which the template reads reasoning, or "" if there is none."""
        question, answer = PROBE_QUESTION.as_dict(), _ANSWER._replace(reasoning=_MARKER)
        texts = ((key, self.render([question, answer.as_dict(key)])) for key in REASONING_FIELDS)
        return next((key for key, text in texts if _MARKER in text), "")

    def _require_source(self) -> None:
        if not self.source:
            raise UserError(
                "no model has a chat template, which is required except for plain text. Name a "
                f".jinja file, or set {format_key('student.tokenizer')} to an instruct model",
                key="data.chat_template",
            )


def inline_reasoning(message: Message) -> Message:
    """Move `reasoning` into `content`, in the format of DeepSeek-R1, Qwen3 and most data sets."""
    if not message.reasoning:
        return message
    content = f"<think>\n{message.reasoning.strip('\n')}\n</think>\n\n{message.content}"
    return message._replace(content=content, reasoning="")


def _iterate_features(messages: Sequence[Message]) -> Iterator[str]:
    for index, message in enumerate(messages):
        if message.calls:
            yield "tool calls"
        if message.role == "tool":
            yield "tool results"
        if message.role == "system":
            yield "a later system turn" if index else "the system turn"
    if messages[0].tools:
        yield "the tools"


def _substitute_date(template: str, date: datetime.date) -> str:
    """Replace each `strftime_now` call with `date`, so that a resumed run renders the same text."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template = re.sub(call, lambda match: repr(date.strftime(match[2])), template)
    if re.search(r"strftime_now\s*\(", template):
        raise UserError("the chat template may call strftime_now only with a literal format")
    return template


def _check_variables(template: str, variables: Mapping[str, Any]) -> None:
    for name, value in variables.items():
        if not re.search(rf"\b{re.escape(name)}\b", template):
            key = name if name == "tools" else format_key(f"data.template_args.{name}")
            raise UserError(f"the chat template never reads {key}")
        if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off"):
            raise UserError(f"write true or false, not {value}", key=f"data.template_args.{name}")
