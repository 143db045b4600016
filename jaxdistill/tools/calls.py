"""Parses tool calls and encodes results, in the format of a chat template's probe rendering."""

import contextlib
import json
import re
from typing import NamedTuple

import numpy as np

from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.messages import Message, ToolCall
from jaxdistill.data.template import PROBE_QUESTION, PROBE_TOOL_CALL
from jaxdistill.rewards.reasoning import strip_reasoning
from jaxdistill.tools.toolbox import Toolbox
from jaxdistill.utils.errors import UserError

_RESULT = "PROBERESULT"
[_CALL] = PROBE_TOOL_CALL.calls
[_KEY] = _CALL.arguments
_read_json = json.JSONDecoder(strict=False).raw_decode  # models put line breaks in strings


class CallFormat:
    """For templates that write a call as a JSON object, such as Qwen's and Llama 3's."""

    def __init__(self, chat: ChatFormat):
        self.chat = chat
        render = chat.template.render_messages
        conversation = render([PROBE_QUESTION, PROBE_TOOL_CALL])
        turn = conversation.removeprefix(render([PROBE_QUESTION], add_generation_prompt=True))
        probe = re.search(rf'\{{\s*"name":\s*"{_CALL.name}",\s*"(\w+)":\s*\{{\s*"{_KEY}"', turn)
        if not probe or _RESULT not in self._render_results([(_CALL.name, _RESULT)]):
            raise UserError("the chat template does not write tool calls as JSON, with results")
        self._arguments_key = probe[1]
        marker = turn[: probe.start()].strip().rpartition("\n")[2]
        unmarked = rf'(?=\{{\s*"name":\s*"[^"]*",\s*"{probe[1]}")'  # other JSON is an answer
        self._call_start = re.compile(rf"{re.escape(marker)}\s*" if marker else unmarked)

    def parse_calls(self, completion: str, open_tag: str = "") -> list[ToolCall]:
        text = strip_reasoning(completion, open_tag)
        return [self._parse_call(text, match.end()) for match in self._call_start.finditer(text)]

    def encode_results(self, results: list[tuple[str, str]]) -> list[int]:
        """Return the ids between a turn with calls and the next, for each tool's name and text."""
        return self.chat.encoder.encode([self._render_results(results)], is_continuation=True)[0]

    def parse_results(self, ids: np.ndarray, names: list[str]) -> list[tuple[str, str]]:
        """Invert `encode_results`, given the name of each result."""
        probe_ids = np.array(self.encode_results([(name, _RESULT) for name in names]))
        prefix, *separators, suffix = self.chat.decode(probe_ids).split(_RESULT)
        texts = [self.chat.decode(ids).removeprefix(prefix).removesuffix(suffix)]
        for separator in separators:
            texts[-1:] = texts[-1].partition(separator)[::2] if separator else ("", texts[-1])
        if (quoted := f'{_RESULT}"{_RESULT}') not in self._render_results([(names[0], quoted)]):
            with contextlib.suppress(ValueError):  # Llama's templates write a result as JSON
                texts = [json.loads(f'"{text}"') for text in texts]
        return list(zip(names, texts, strict=False))

    def _parse_call(self, text: str, start: int) -> ToolCall:
        try:
            call, _ = _read_json(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too big")
            return ToolCall("", {}, error=f"the call is not valid JSON ({reason})")
        key = self._arguments_key
        match call:
            case {"name": str(name)} if isinstance(arguments := call.get(key, {}), dict):
                return ToolCall(name, arguments)
        return ToolCall("", {}, error=f'a call needs a "name", and an object of "{key}"')

    def _render_results(self, results: list[tuple[str, str]]) -> str:
        escape = self.chat.encoder.escape_markup  # a result must not contain its delimiters
        messages = [PROBE_QUESTION, PROBE_TOOL_CALL]
        for name, text in results:
            messages.append(Message("tool", escape(text), tool_name=name, call_id=_CALL.id))
        conversation = self.chat.template.render_messages(messages, add_generation_prompt=True)
        end_token = self.chat.tokenizer.convert_ids_to_tokens(self.chat.end_of_turn)
        return conversation.partition(_KEY)[2].partition(str(end_token))[2]


class ResultTranslator(NamedTuple):
    """Rewrites the tool results in a rollout from one chat template's markup to another's."""

    source: CallFormat
    target: CallFormat
    toolbox: Toolbox

    def translate_turn(self, call_ids: np.ndarray, result_ids: np.ndarray) -> list[int]:
        """Return the sampled `call_ids`, then the `target` template's end token and results."""
        calls = self.source.parse_calls(self.source.chat.decode(call_ids, call_ids[-1:].tolist()))
        results = self.source.parse_results(result_ids, self.toolbox.list_result_names(calls))
        end_of_turn = self.target.chat.end_of_turn
        return [*call_ids[:-1].tolist(), end_of_turn, *self.target.encode_results(results)]
