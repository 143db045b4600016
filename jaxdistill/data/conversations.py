"""Converts a row in any supported format into a conversation."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxdistill.config.common import Columns
from jaxdistill.data import message_formats as formats
from jaxdistill.data.answers import parse_answer_cell, read_answer
from jaxdistill.data.json_text import TableCell, parse_table_cell, to_json
from jaxdistill.data.messages import PLAIN_TEXT, Message, exclude_from_loss
from jaxdistill.data.row_fields import RowFields, as_text, is_empty, list_columns, normalize_label
from jaxdistill.data.sources import MAX_ROW_CHARACTERS
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError, format_key

MAX_MESSAGES = 1000

_FORMAT_FIELDS = ("messages", "prompt", "response", "context", "text")
_TEXT_FIELDS = ("prompt", "response", "chosen", "rejected", "context", "text", "domain")
_OTHER_FINISH_REASON_COLUMNS = ("stop_reason", "done_reason")
_LENGTH_FINISH_REASONS = ("length", "max_tokens", "max_output_tokens")


class RowRequirements(NamedTuple):
    """What a job reads from each row."""

    train_responses: bool = True  # if so, a lone `answer` column is also the response
    eval_responses: bool = False  # read the responses even without `train_responses`
    prompts: bool = False  # for sampling; a row may then have no response
    max_new_tokens: int = 0  # reserved after each of the `prompts`
    domains: tuple[str, ...] = ()  # if any, each row must be in one of them
    answer_domains: tuple[str | None, ...] = ()  # whose rows need a reference answer
    whole_rows: bool = False  # store every column
    reward_columns: tuple[str, ...] = ()  # stored even without `whole_rows`
    pairs: bool = False  # a chosen and a rejected response
    strata: bool = False  # read the domain for data.eval_share, even without `domains`

    @property
    def reads_responses(self) -> bool:
        return self.train_responses or self.eval_responses

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """The requirements that affect tokenization."""
        flags = self._replace(eval_responses=self.reads_responses, max_new_tokens=0, domains=())
        return flags, bool(self.domains)


class Conversation(NamedTuple):
    """A parsed row."""

    messages: list[Message]
    is_truncated: bool  # the last response reached its token limit when it was generated
    domain: str | None
    answer: str
    other_columns: dict[str, Any]
    rejected: list[Message] | None = None  # `messages`, with the rejected response last
    stratum: str = ""  # data.eval_share splits each stratum separately

    @property
    def prompt(self) -> list[Message]:
        """The messages before the last response, or none if the last user message is blank."""
        user_messages = [message for message in self.messages if message.role == "user"]
        if not user_messages or not user_messages[-1].content.strip():
            return []
        return list(itertools.dropwhile(lambda m: m.role == "assistant", self.messages[::-1]))[::-1]


class ConversationReader:
    """Parses rows, and records which of their columns are used and which are not."""

    def __init__(
        self,
        columns: Columns,
        system_prompt: str | None,
        requirements: RowRequirements = RowRequirements(),  # noqa: B008
        domain: str | None = None,
        replace_system_prompt: bool = False,
    ):
        """With `replace_system_prompt`, `system_prompt` replaces a row's system messages."""
        if columns.text and (requirements.prompts or requirements.pairs):
            raise UserError("plain text has no prompt, but one is needed", key="data.columns.text")
        names = columns.model_dump(exclude={"ignore"})
        self._configured = {field: normalize_label(name) for field, name in names.items() if name}
        self._has_configured_format = any(field in self._configured for field in _FORMAT_FIELDS)
        self._ignored = [normalize_label(name) for name in columns.ignore]
        self._system_prompt, self._domain = system_prompt, domain
        self._replace_system_prompt = replace_system_prompt
        expected = "a prompt" if requirements.prompts else "text, or a prompt and a response"
        expected = "a prompt, with chosen and rejected" if requirements.pairs else expected
        columns_key = format_key("data.columns")
        self._hint = f"A row needs messages, or {expected}; {columns_key} can name them"
        settings = columns, system_prompt, domain, replace_system_prompt
        self.identity = repr((settings, requirements.cache_key))
        self.requirements = requirements
        self.used_columns: set[str] = set()
        self.unused_fields: set[str] = set()
        self._stores_rows = requirements.whole_rows or bool(requirements.reward_columns)
        self.stores_ignored_columns = bool(columns.ignore) and self._stores_rows
        self._read_messages = formats.MessageReader(self._ignored, self.unused_fields)
        self._answer_columns = list_columns("answer", self._configured)
        text_columns = (list_columns(field, self._configured) for field in _TEXT_FIELDS)
        self._text_columns = {"system"}.union(*text_columns)

    def __call__(self, row: Any) -> Conversation:
        cells, requirements = RowFields(row, self._configured, self._hint), self.requirements
        nonempty = {name for name, value in cells.items() if not is_empty(value)}
        ignored = {name: cells.pop(name) for name in self._ignored if name in cells}
        domain = self._read_domain(cells) if requirements.domains else None
        needs_answer = domain in requirements.answer_domains
        answer = read_answer(self._pop_label(cells, "answer")) if needs_answer else ""
        rejected = None
        if requirements.pairs:
            messages, rejected = self._read_preference_pair(cells)
        elif self._is_plain_text(cells):
            text = as_text(cells.pop_field("text"), "the text")
            messages = [Message(PLAIN_TEXT, text, bool(text.strip()))]
        else:
            reads_response = requirements.reads_responses or (needs_answer and not answer)
            messages = self._add_preamble(self._read_conversation(cells, reads_response), cells)
        _check_size(messages + (rejected or [])[-1:])
        if needs_answer and not answer and messages and messages[-1].is_response:
            answer = messages[-1].content
        is_truncated = not requirements.pairs and self._read_is_truncated(cells)
        stratum = domain or (self._read_stratum(cells) if requirements.strata else "")
        unread = cells.keys() | ignored.keys()
        self.used_columns |= nonempty - unread
        self.unused_fields |= nonempty & unread
        others = {name: value for name, value in row.items() if normalize_label(name) in unread}
        return Conversation(messages, is_truncated, domain, answer, others, rejected, stratum)

    def serialize_row(self, row: Mapping[str, Any]) -> str | None:
        """Return the columns of `row` that `requirements` stores, as a JSON object."""
        if not self._stores_rows:
            return None
        stores_all, stored_columns = self.requirements.whole_rows, self.requirements.reward_columns
        names = (name for name in row if stores_all or normalize_label(name) in stored_columns)
        return to_json({name: self._parse_cell(normalize_label(name), row[name]) for name in names})

    def _parse_cell(self, column: str, cell: Any) -> Any:
        """Return the value that a table's cell would have in JSONL."""
        if not isinstance(cell, TableCell):
            return cell
        if column in self._answer_columns and column != self._configured.get("response"):
            return parse_answer_cell(cell)
        is_text = column in self._text_columns
        return formats.parse_text_cell(cell) if is_text else parse_table_cell(cell)

    def _read_domain(self, cells: RowFields) -> str:
        return self._domain or as_text(self._pop_label(cells, "domain"), "the domain").strip()

    def _read_stratum(self, cells: RowFields) -> str:
        """Return the domain of a row that need not have one."""
        columns = cells.find_columns("domain")
        return self._domain or (str(cells.pop(columns[0])).strip() if columns else "")

    def _read_is_truncated(self, cells: RowFields) -> bool:
        """The first column with a value decides: `generate` copies the others from its input."""
        reason = cells.pop("finish_reason", "")
        if get_data_version() == 1 or not self.requirements.reads_responses:
            return bool(reason == "length")
        for name in _OTHER_FINISH_REASON_COLUMNS:
            reason = reason or cells.pop(name, "")
        return normalize_label(reason) in _LENGTH_FINISH_REASONS

    def _pop_label(self, cells: RowFields, field: str) -> Any:
        """Return the cell of `field`, and remove it unless it is also the response."""
        is_trained = self.requirements.train_responses and not self._has_messages(cells)
        keeps_response = is_trained or "response" in self._configured
        kept = {name: cells[name] for name in cells.find_columns("response")[:1] if keeps_response}
        value = cells.pop_field(field, optional=field not in self._configured)
        cells.update(kept)
        return value

    def _is_plain_text(self, cells: RowFields) -> bool:
        if self._has_configured_format or self.requirements.prompts or "text" not in cells:
            return "text" in self._configured
        # Next to a response, `text` is more likely a prompt than a document.
        find = cells.find_nonempty if cells.find_nonempty("text") else cells.find_columns
        return not any(map(find, ("messages", "prompt", "response")))

    def _has_messages(self, cells: RowFields) -> bool:
        if self._has_configured_format:
            return "messages" in self._configured
        find = cells.find_nonempty if cells.find_columns("prompt") else cells.find_columns
        return bool(find("messages"))

    def _read_conversation(self, cells: RowFields, reads_response: bool) -> list[Message]:
        if self._has_messages(cells):
            return self._read_messages(cells.pop_field("messages"))
        # If the prompt is text, so is a response that looks like serialized messages.
        prompts = (cells[name] for name in cells.find_nonempty("prompt"))
        is_text = all(isinstance(formats.parse_text_or_messages(cell), str) for cell in prompts)
        prompt = self._read_prompt(cells)
        return prompt + (self._read_response(cells, is_text) if reads_response else [])

    def _read_prompt(self, cells: RowFields) -> list[Message]:
        prompt = formats.parse_text_or_messages(cells.pop_field("prompt"))
        if isinstance(prompt, list):
            messages = exclude_from_loss(self._read_messages(prompt))
            if messages and messages[-1].role == "assistant" and not self.requirements.pairs:
                raise UserError(
                    "the prompt ends with an assistant turn, but prefilling is not supported. "
                    f"Name a whole conversation with {format_key('data.columns.messages')}"
                )
            return messages
        if "context" in self._configured:
            contexts = [as_text(cells.pop_field("context"), "the context")]
        else:  # a configured prompt column is the whole prompt
            names = [] if "prompt" in self._configured else cells.find_columns("context")
            contexts = [as_text(cells.pop(name), name) for name in names]
        content = "\n\n".join(filter(None, [as_text(prompt, "the prompt"), *contexts]))
        history = str(cells.get("history"))  # a `history` that is not a list is another column
        has_history = (history if get_data_version() == 1 else history.lstrip()).startswith("[")
        messages = formats.read_history(cells.pop("history")) if has_history else []
        return [*messages, Message("user", content)]

    def _read_response(self, cells: RowFields, is_text: bool) -> list[Message]:
        is_optional = self.requirements.prompts and "response" not in self._configured
        cell = cells.pop_field("response", is_optional)
        if is_text and isinstance(cell := formats.parse_text_cell(cell), str):
            return [formats.make_assistant_message(as_text(cell, "the response"))]
        messages = self._parse_response(cell)
        if messages[0].role != "assistant":
            key = format_key("data.columns.messages")
            raise UserError(f"the response contains a whole conversation; name it with {key}")
        return messages

    def _parse_response(self, cell: Any) -> list[Message]:
        value = formats.parse_text_or_messages(cell)
        if isinstance(value, list):
            return self._read_messages(value) or [formats.make_assistant_message("")]
        return [formats.make_assistant_message(as_text(value, "the response"))]

    def _read_preference_pair(self, cells: RowFields) -> tuple[list[Message], list[Message]]:
        """Each side is a response to the prompt, or a whole conversation that ends in one."""
        chosen = self._parse_response(cells.pop_field("chosen"))
        rejected = self._parse_response(cells.pop_field("rejected"))
        if chosen[:-1] != rejected[:-1] or {chosen[-1].role, rejected[-1].role} != {"assistant"}:
            raise UserError("chosen and rejected must differ only in their last assistant turn")
        has_prompt = self._configured.get("prompt", "prompt") in cells or len(chosen) == 1
        if has_prompt and not cells:
            raise UserError("chosen and rejected are responses, so the row needs a prompt too")
        prompt = self._read_conversation(cells, reads_response=False) if has_prompt else []
        if len(chosen) == 1 and prompt and prompt[-1].role == "assistant":
            raise UserError("the prompt of a pair must not end with an assistant turn")
        if any(message.role == "user" for message in chosen):
            # `chosen` and `rejected` repeat the prompt, but perhaps not its system message.
            contents = {message.content.strip() for message in chosen}
            if any(m.role == "user" and m.content.strip() not in contents for m in prompt):
                self.unused_fields.add("prompt (differs from the one in chosen and rejected)")
            prompt = [message for message in prompt if message.role == "system" != chosen[0].role]
        messages = [*exclude_from_loss(prompt + chosen[:-1]), chosen[-1]]
        *context, response = self._add_preamble(messages, cells)
        if not (response.is_response and rejected[-1].is_response) or response == rejected[-1]:
            return context, context
        return [*context, response], [*context, rejected[-1]]

    def _add_preamble(self, messages: list[Message], cells: RowFields) -> list[Message]:
        """Add the system message and the tool schemas, which have their own columns."""
        if self._replace_system_prompt:
            messages = [message for message in messages if message.role != "system"]
        if messages and messages[0].role != "system":
            row_system = "" if self._replace_system_prompt else cells.pop("system", "")
            if (system := as_text(row_system, "system") or self._system_prompt) is not None:
                messages.insert(0, Message("system", system))
        if messages and (columns := cells.find_nonempty("tools")):
            messages[0] = messages[0]._replace(tools=formats.read_tools(cells.pop(columns[0])))
        # A message before the first user message is not a response.
        starts = (i for i, m in enumerate(messages) if m.role == "user" and m.content.strip())
        start = next(starts, len(messages))
        return exclude_from_loss(messages[:start]) + messages[start:]


def _check_size(messages: list[Message]) -> None:
    if (count := len(messages)) > MAX_MESSAGES:
        raise UserError(f"a row may have at most {MAX_MESSAGES:,} messages, not {count:,}")
    size = sum(len(str(field)) for message in messages for field in message if field)
    if size > MAX_ROW_CHARACTERS:
        raise UserError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters, not {size:,}")
