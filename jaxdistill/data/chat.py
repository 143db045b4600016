"""Applies a chat template and finds the loss tokens, without `{% generation %}` tags.

Each response is trained as it would be generated: its prompt is rendered with the generation
prompt and encoded separately, and the response's ids follow.
"""

import datetime
import functools
import hashlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from jaxdistill.data.encoding import Encoder
from jaxdistill.data.messages import PLAIN_TEXT, Message, Turn
from jaxdistill.data.shared_prefixes import SequenceSuffix, join_turns
from jaxdistill.data.sliding_window import WindowMismatchError, render_in_window
from jaxdistill.data.template import PROBE_QUESTION, Template, inline_reasoning
from jaxdistill.utils.errors import UserError, format_key

# An instruct model's `eos_token` is often its end-of-turn token instead of one of these.
_END_OF_TEXT_TOKENS = ("<|endoftext|>", "<|end_of_text|>")
_LAST_TAG = re.compile(r"(?P<tag><(?P<slash>/?)(?P<name>\w+)>)\s*$")


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        date: datetime.date,
        variables: Mapping[str, Any],
        plain_text_tokenizer: PreTrainedTokenizerFast | None = None,
    ):
        """For a teacher, the student's `plain_text_tokenizer` sets plain text's BOS and EOS."""
        self.tokenizer = tokenizer
        self.template = template = Template(tokenizer, date, variables)
        added_tokens = tokenizer.added_tokens_decoder.values()
        names = [token.content for token in added_tokens if token.content.strip()]

        self._turn_suffix = user_turn = ""
        if template.source:
            answer = Message("assistant", "PROBEREPLY")
            rendered = template.render_messages([PROBE_QUESTION, answer])
            _, response, self._turn_suffix = rendered.rpartition(answer.content)
            if not response:
                raise UserError("the chat template omits the assistant's responses")
            # Omit the tools, whose instructions contain the tokens that a tool call needs.
            no_tools: dict[str, Any] = {"tools": []} if variables.get("tools") else {}
            user_turn = template.render([PROBE_QUESTION.as_dict()], **no_tools)
        # Text between a response and its end token is part of the response. If the template has
        # no end token there, `eos_token` is used, because generation needs a stop token.
        suffix = self._turn_suffix
        candidates = [(suffix.index(name), name) for name in names if name in suffix]
        end_index, end_token = min(candidates, default=(0, tokenizer.eos_token))
        if end_token is None:
            raise UserError("neither the chat template nor the tokenizer has a stop token")
        self._response_suffix, self._end_token = suffix[:end_index], end_token
        self.plain_text_tokenizer = plain = plain_text_tokenizer or tokenizer
        text_end_tokens = (name for name in _END_OF_TEXT_TOKENS if name in names)
        end_of_text = next(text_end_tokens, plain.eos_token or end_token)
        vocabulary = tokenizer.get_vocab()
        self.end_of_turn: int = vocabulary[end_token]
        self.end_of_text: int = vocabulary[end_of_text]
        self.start_of_text = [i for i in plain.encode("a")[:1] if i == plain.bos_token_id]

        control_tokens = {end_token, end_of_text, *(name for name in names if name in user_turn)}
        control_tokens.update(token.content for token in added_tokens if token.special)
        markup_tokens = [name for name in names if name in template.source]
        self.encoder = Encoder(tokenizer.backend_tokenizer, control_tokens, markup_tokens)

        # The names of stored teacher caches depend on `identity`.
        inputs = template.source, variables, tokenizer.special_tokens_map
        settings = repr((inputs, (self.start_of_text, self.end_of_text)))
        serialized = settings + tokenizer.backend_tokenizer.to_str()
        self.identity = hashlib.sha256(serialized.encode()).hexdigest()

    def render_turns(self, messages: Sequence[Message], is_truncated: bool = False) -> list[Turn]:
        """Return the text of each response with its prompt."""
        messages = list(map(self._escape_message, messages))
        if not messages or messages[0].role == PLAIN_TEXT:
            texts = (message.content for message in messages if message.is_response)
            return [Turn(text, "", not is_truncated, is_plain_text=True) for text in texts]
        if is_truncated and (last := messages[-1]).reasoning and not (last.content or last.calls):
            reasoning = last.reasoning.lstrip("\n")  # a template would close the tag
            messages[-1] = last._replace(content=f"<think>\n{reasoning}", reasoning="")
        messages = self.template.adapt_messages(messages)

        def render_turn(history: list[Message], index: int) -> Turn:
            return self._render_last_turn(history, not is_truncated or index < len(messages) - 1)

        try:
            return list(self._drop_shared_prefixes(render_in_window(messages, render_turn)))
        except WindowMismatchError:
            indices = (index for index, message in enumerate(messages) if message.is_response)
            turns = (render_turn(messages[: index + 1], index) for index in indices)
            return list(self._drop_shared_prefixes(turns))

    def render_prompt(self, context: Sequence[Message]) -> str:
        """Return `context` with the generation prompt, or "" if `context` is empty."""
        if not context:
            return ""
        messages = self.template.adapt_messages(list(map(self._escape_message, context)))
        return self.template.render_messages(messages, add_generation_prompt=True)

    @functools.cached_property
    def probe_prompt(self) -> str:
        """The text between the end of a user message's content and the completion."""
        return self.render_prompt([PROBE_QUESTION]).rpartition(PROBE_QUESTION.content)[2]

    def contains_control_token(self, conversation: Sequence[Message]) -> bool:
        return any(self._escape_message(message) != message for message in conversation)

    def encode_suffixes(self, conversations: Sequence[list[Turn]]) -> list[list[SequenceSuffix]]:
        """Encode each conversation, without the tokens that a sequence shares with the previous."""
        turns = [turn for conversation in conversations for turn in conversation]
        prompts = self.encoder.encode([turn.prompt for turn in turns])
        responses = self.encoder.encode([turn.response for turn in turns], is_continuation=True)
        encoded = zip(turns, prompts, responses, strict=True)
        groups = (itertools.islice(encoded, len(conversation)) for conversation in conversations)
        return [join_turns(self._restore_prefixes(group)) for group in groups]

    def decode(self, ids: np.ndarray, stop_token_ids: Collection[int] = ()) -> str:
        """Return the text of `ids`, without a final stop token."""
        tokens = (ids[:-1] if ids[-1].item() in stop_token_ids else ids).tolist()
        return self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)

    def decode_tokens(self, ids: np.ndarray) -> list[str]:
        """Return each token's text. A multi-token character belongs to its last token."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self.tokenizer.backend_tokenizer, i) or "" for i in ids.tolist()]

    def _drop_shared_prefixes(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        """Keep memory and tokenization time linear in the length of a conversation."""
        previous, end_token = "", self._end_token
        for turn in turns:
            index = previous.rfind(end_token)
            while index > 0 and not turn.prompt.startswith(previous[: index + len(end_token)]):
                index = previous.rfind(end_token, 0, index)
            previous, index = turn.prompt, max(index, 0)
            yield turn._replace(prompt=turn.prompt[index:], shared_length=index)

    def _restore_prefixes(
        self, turns: Iterable[tuple[Turn, list[int], list[int]]]
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Yield each turn's context and loss tokens, reusing the ids before an added token."""
        text, ids = "", np.zeros(0, np.int32)
        for turn, suffix_ids, response_ids in turns:
            previous_text, text = text, text[: turn.shared_length] + turn.prompt
            end_indices = np.flatnonzero(ids == self.end_of_turn) if turn.shared_length else ()
            if not turn.shared_length:
                ids = np.array(suffix_ids, np.int32)
            elif suffix_ids[0] == self.end_of_turn and (
                len(end_indices) == previous_text.count(self._end_token)
            ):  # tokenizers split text at added tokens before they encode it
                end = end_indices[-previous_text.count(self._end_token, turn.shared_length)]
                ids = np.concatenate([ids[:end], suffix_ids], dtype=np.int32)
            else:  # whether this tokenizer matches the end token depends on the text around it
                ids = np.array(self.encoder.encode([text])[0], np.int32)
            end_id = self.end_of_text if turn.is_plain_text else self.end_of_turn
            end_ids = [end_id] if turn.has_end_token else []
            if turn.is_plain_text:
                document = self.start_of_text + ids.tolist() + end_ids
                yield np.array(document[:1], np.int32), document[1:]
            else:
                yield ids, response_ids + end_ids

    def _escape_message(self, message: Message) -> Message:
        """`content` may contain markup, such as <think>; fields that the template wraps may not."""
        if message.role == "tool":
            return self.encoder.escape_markup(message)
        content = self.encoder.escape(message.content)
        if message.reasoning or message.calls or message.tools:
            message = self.encoder.escape_markup(message)
        return message if content == message.content else message._replace(content=content)

    def _render_last_turn(self, messages: list[Message], has_end_token: bool) -> Turn:
        *context, last = messages
        prompt = self.template.render_messages(context, add_generation_prompt=True)
        if not has_end_token and "<think>" in last.content.rpartition("</think>")[2]:
            return Turn(prompt, _strip_open_tag(prompt, last.content), has_end_token)
        response = self._render_response(context, prompt, last)
        if response is None:
            # Some templates, such as DeepSeek-R1's, strip the reasoning from a finished response.
            verbatim = _strip_open_tag(prompt, inline_reasoning(last).content)
            if has_end_token:
                _check_tags(prompt, verbatim)
            # Mistral's only moves the system message, and still adds a space before the response.
            probe = self.template.render_messages([PROBE_QUESTION], add_generation_prompt=True)
            response = self._render_response([PROBE_QUESTION], probe, last)
            if response is None and last.calls:
                raise UserError("the chat template does not render the tool calls as one response")
            response = response or verbatim
        suffix = self._response_suffix if has_end_token else ""
        return Turn(prompt, response + suffix, has_end_token)

    def _render_response(self, context: list[Message], prompt: str, last: Message) -> str | None:
        """Return the text appended for `last`, or None if `prompt` changes or text is omitted."""
        text = self.template.render_messages([*context, last])
        if not text.startswith(prompt) or (last.calls and not text.endswith(self._turn_suffix)):
            return None
        response = text[len(prompt) :].removesuffix(self._turn_suffix)
        call_names = (call.name for call in last.calls)
        expected = _strip_open_tag(prompt, last.content), last.reasoning, *call_names
        compact = "".join(response.split())
        return response if all("".join(part.split()) in compact for part in expected) else None


def _strip_open_tag(prompt: str, content: str) -> str:
    """Remove a leading tag, such as <think>, from `content` if `prompt` ends with it."""
    tag = _LAST_TAG.search(prompt[-100:])
    if tag and content.lstrip().startswith(tag["tag"]):
        return content.lstrip().removeprefix(tag["tag"]).lstrip("\n")
    return content


def _check_tags(prompt: str, response: str) -> None:
    """`response` must close a tag that `prompt` opens, and no tag that `prompt` has closed."""
    tag = _LAST_TAG.search(prompt[-100:])
    if tag and bool(tag["slash"]) == (f"</{tag['name']}>" in response):
        raise UserError(
            f"the chat template ends the prompt with {tag['tag']}, but this response has "
            f"{'its own' if tag['slash'] else 'no'} </{tag['name']}>. Change "
            f"{format_key('data.template_args')} or {format_key('data.chat_template')} to match."
        )
