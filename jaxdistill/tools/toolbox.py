"""Runs tool calls. An error in a call becomes the result that the model reads."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import pydantic
from transformers.utils import chat_template_utils

from jaxdistill import sandbox
from jaxdistill.config.plugins import find_function
from jaxdistill.data.messages import ToolCall
from jaxdistill.tools import shipped
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.timeout import ExecutionTimeout, check_main_thread, enforce_timeout

MAX_RESULT_CHARACTERS = 2000
MAX_CALLS_PER_TURN = 8

_BUILTIN_TOOLS: dict[str, Any] = {"calculator": shipped.calculator, "python": shipped.python}
_SCHEMA_ERRORS = (
    chat_template_utils.DocstringParsingException,
    chat_template_utils.TypeHintParsingException,
    NameError,
    TypeError,
)


class Toolbox:
    def __init__(self, names: Sequence[str], timeout_seconds: float | None):
        check_main_thread(timeout_seconds, "rollout.tool_seconds")
        tools = [find_function(name, _BUILTIN_TOOLS) for name in names]
        for name, tool in zip(names, tools, strict=True):
            if inspect.iscoroutinefunction(tool):
                raise UserError(f"{name} is async; expected a synchronous function")
        if shipped.python in tools:
            sandbox.require()
        try:
            self.schemas = list(map(chat_template_utils.get_json_schema, tools))
        except _SCHEMA_ERRORS as error:
            raise UserError(f"a tool needs type hints and an Args docstring: {error}") from error
        self._functions = {tool.__name__: pydantic.validate_call(tool) for tool in tools}
        if len(self._functions) < len(tools):
            raise UserError(f"two tools have the same name in {list(names)}; expected unique names")
        self._timeout_seconds = timeout_seconds

    def run_calls(self, calls: Sequence[ToolCall]) -> list[tuple[str, str]]:
        """Return the tool's name and its result for each call."""
        texts = [_sanitize_result(self._run_call(call)) for call in calls[:MAX_CALLS_PER_TURN]]
        limit_error = f"Error: only the first {MAX_CALLS_PER_TURN} calls of a turn are run"
        return list(zip(self.list_result_names(calls), [*texts, limit_error], strict=False))

    def list_result_names(self, calls: Sequence[ToolCall]) -> list[str]:
        names = [call.name if call.name in self._functions else "error" for call in calls]
        return [*names[:MAX_CALLS_PER_TURN], "error"] if len(calls) > MAX_CALLS_PER_TURN else names

    def _run_call(self, call: ToolCall) -> str:
        if call.error:
            return f"Error: {call.error}"
        if call.name not in self._functions:
            return f"Error: no tool is named {call.name!r}; there are {', '.join(self._functions)}"
        try:
            with enforce_timeout(self._timeout_seconds):
                result = self._functions[call.name](**call.arguments)
            return result if isinstance(result, str) else json.dumps(result, default=str)
        except ExecutionTimeout:
            return f"Error: the tool took more than {self._timeout_seconds:g} seconds"
        except UserError:  # such as a sandbox that has stopped working
            raise
        except pydantic.ValidationError as error:
            messages = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(messages)}"
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"


def _sanitize_result(text: str) -> str:
    if len(text) > MAX_RESULT_CHARACTERS:
        text = f"{text[:MAX_RESULT_CHARACTERS]} [cut]"
    return text.encode(errors="replace").decode()
