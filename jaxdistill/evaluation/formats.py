"""Writes responses in the formats of EvalPlus, AlpacaEval and Arena-Hard, for official scores."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdistill.evaluation.problems import Problem
from jaxdistill.evaluation.task import BenchmarkTask, Responses
from jaxdistill.rewards.code.programs import extract_program
from jaxdistill.rewards.code.suites import read_suite
from jaxdistill.storage.response_cache import Line, ResponseKey, compute_digest
from jaxdistill.utils.files import write_lines, write_text

_MAX_PATH_LENGTH = 100  # AlpacaEval and Arena-Hard use the model name as a file name


def build_model_name(model: str, fingerprint: Mapping[str, Any]) -> str:
    """Return a name without slashes that is unique to `model` and its sampling `fingerprint`.

    Arena-Hard groups results by the last path component, which is `model` for every export.
    """
    path = re.sub(r"[^\w.=+-]+", "_", model, flags=re.ASCII)[-_MAX_PATH_LENGTH:].strip("._-")
    return f"{path or 'model'}-{compute_digest([model, fingerprint])[:8]}"


def write_external_formats(
    directory: Path, model_name: str, task: BenchmarkTask, responses: Responses
) -> None:
    items = [
        (key, task.problems[key.problem], task.extract_response(key, line))
        for key, line in task.index.expand_to_rows(task.problems, responses).items()
    ]
    if task.benchmark.kind == "code":
        write_lines(directory / "evalplus.jsonl", (_to_evalplus(*item) for item in items))
    if task.benchmark.kind in ("replies", "pairwise"):
        first_samples = [item for item in items if item[0].sample == 0]
        outputs = [_to_alpaca_eval(problem, text, model_name) for _, problem, text in first_samples]
        outputs_text = json.dumps(outputs, ensure_ascii=False, indent=1)
        write_text(directory / "alpaca_eval.json", outputs_text)
        lines = (_to_arena_hard(*item, model_name) for item in first_samples)
        write_lines(directory / "arena_hard.jsonl", lines)


def _to_evalplus(key: ResponseKey, problem: Problem, response: str) -> Line:
    task_id = str(problem.row.get("task_id", key.problem))
    is_mbpp = task_id.isdecimal() and "test_list" in problem.row
    suite = read_suite(problem.row)
    solution = f"{suite.preamble}\n{extract_program(response, suite)}"
    return {"task_id": f"Mbpp/{task_id}" if is_mbpp else task_id, "solution": solution}


def _to_alpaca_eval(problem: Problem, response: str, model_name: str) -> Line:
    line = {"instruction": problem.question, "output": response, "generator": model_name}
    return line | {"dataset": problem.row.get("dataset", "")}


def _to_arena_hard(key: ResponseKey, problem: Problem, response: str, model: str) -> Line:
    """Arena-Hard has two answer formats. Use the one that matches the question's format."""
    if "question_id" in problem.row:
        choices = [{"index": 0, "turns": [{"content": response}]}]
        return {"question_id": problem.row["question_id"], "model_id": model, "choices": choices}
    messages = [
        {"role": "user", "content": problem.question},
        {"role": "assistant", "content": {"answer": response}},
    ]
    return {"uid": problem.row.get("uid", key.problem), "model": model, "messages": messages}
