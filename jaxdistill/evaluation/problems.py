"""Parses a benchmark's rows into problems."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.common import Columns
from jaxdistill.data.conversations import ConversationReader, RowRequirements
from jaxdistill.data.json_text import to_json
from jaxdistill.data.messages import Message
from jaxdistill.data.row_fields import get_fields
from jaxdistill.data.sources import open_source
from jaxdistill.data.versions import get_data_version
from jaxdistill.evaluation import choices, version_1_choices
from jaxdistill.evaluation.choices import AnswerKeys
from jaxdistill.rewards.verifiers import VERIFIERS
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, format_key, prefix_errors


class Problem(NamedTuple):
    location: str
    prompt: list[Message]
    answer: str  # the reference answer; for pairwise, the baseline's response
    row: dict[str, Any]
    follow_up: str = ""  # the user's second turn

    @property
    def question(self) -> str:
        return self.prompt[_find_question_index(self.prompt)].content


def _find_question_index(prompt: list[Message]) -> int:
    """Return the index of the last user turn. Tool calls and their results may follow it."""
    return max(index for index, turn in enumerate(prompt) if turn.role == "user")


def read_problems(
    benchmark: Benchmark, inputs: ResolvedInputs, add_row: Callable[[Problem], int] | None = None
) -> tuple[list[Problem], list[str]]:
    """Return the problems, and the columns that are not in the prompt.

    `add_row` receives each row, and returns the problem count that `benchmark.limit` applies to.
    """
    assert benchmark.data is not None
    kind, columns = str(benchmark.kind), benchmark.data.columns or benchmark.columns or Columns()
    requirements = RowRequirements(
        train_responses=False,
        eval_responses=kind == "pairwise",
        prompts=True,
        answer_domains=(None,) if kind in VERIFIERS else (),
    )
    system_prompt, replace = benchmark.system_prompt or None, bool(benchmark.replace_system_prompt)
    reader = ConversationReader(columns, system_prompt, requirements, replace_system_prompt=replace)
    rows, problems = open_source(benchmark.data, "test", inputs).read(), []
    answer_keys = AnswerKeys()
    for location, row in rows:
        with prefix_errors(location):
            problems.append(_read_problem(location, row, kind, reader, answer_keys))
        if (add_row(problems[-1]) if add_row else len(problems)) == benchmark.limit:
            break
    if not problems:
        raise UserError(f"{benchmark.data.path} has no rows")
    if kind == "choice" and get_data_version() > 1:
        letters = iter(answer_keys.resolve_letters())
        problems = [problem._replace(answer=next(letters)) for problem in problems]
    return problems, sorted(reader.unused_fields - {"test_list"})


def _read_problem(
    location: str, raw_row: Any, kind: str, reader: ConversationReader, answer_keys: AnswerKeys
) -> Problem:
    if not isinstance(raw_row, Mapping):
        raise UserError(f"a row must be an object with named columns, not {reprlib.repr(raw_row)}")
    cells, row = dict(raw_row), json.loads(to_json(raw_row))
    follow_up = _pop_second_turn(cells)
    is_version_1 = get_data_version() == 1
    pop_options = version_1_choices.pop_options if is_version_1 else choices.pop_options
    options = pop_options(cells) if kind == "choice" else None
    entry = reader(cells)
    if not entry.prompt:
        raise UserError("there is no prompt")
    if follow_up and kind != "rating":
        raise UserError(f"the row has a second turn, which needs kind=rating, not kind={kind}")
    if kind in VERIFIERS and not entry.answer:
        key = format_key("data.columns.answer")
        raise UserError(f"there is no answer; name its column with {key}, or set another kind")
    prompt, question_index = entry.prompt, _find_question_index(entry.prompt)
    question, answer = prompt[question_index].content, entry.answer
    if kind == "math" and len(answer) == 1 and len(pop_options(cells).texts) > 1:
        raise UserError("the row has options, which kind=math does not show; use kind=choice")
    if options is not None:
        is_integer = isinstance(get_fields(row, "a row").get("answer"), int)
        question = choices.append_options(question, options)
        if is_version_1:
            answer = version_1_choices.find_letter(answer, options, is_integer)
        else:
            answer = answer_keys.add_row(location, answer, options, is_integer)
    if kind == "code":
        question = _add_signature(question, row)
    if kind == "pairwise":
        if not entry.messages[-1].is_response:
            raise UserError("the row has no baseline response, which kind=pairwise requires")
        answer = entry.messages[-1].content
    prompt[question_index] = prompt[question_index]._replace(content=question)
    return Problem(location, prompt, answer, row, follow_up)


def _pop_second_turn(row: dict[str, Any]) -> str:
    """MT-Bench and Arena-Hard list the user's turns. The first becomes the row's `prompt`."""
    column = "turns" if "turns" in row else "prompt"
    turns = row.get(column)
    if not isinstance(turns, list):
        return ""
    if any(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in turns):
        return ""
    texts = [turn.get("content") if isinstance(turn, Mapping) else turn for turn in row.pop(column)]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"{column} is {reprlib.repr(texts)}, expected one or two strings")
    row["prompt"] = texts[0]
    return "".join(map(str, texts[1:]))


def _add_signature(question: str, row: Mapping[str, Any]) -> str:
    """Add the function signature or a test, so that the model knows the name that tests call."""
    if f"def {row.get('entry_point')}(" in question:
        request = "Complete this function, and give it whole in a Python code block."
        return f"{request}\n\n```python\n{question.strip()}\n```"
    if (tests := row.get("test_list")) and isinstance(tests, list):
        request = "Give the code in a Python code block. It must pass this test:"
        return f"{question}\n\n{request}\n\n```python\n{tests[0]}\n```"
    return question
