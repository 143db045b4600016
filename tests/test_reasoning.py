"""Reasoning is never graded, whether the completion or the chat template opens it."""

import numpy as np
import pytest

from jaxdistill.data.messages import Message
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.inference import Completion
from jaxdistill.rewards.reasoning import find_open_tag, strip_reasoning
from jaxdistill.utils.files import read_lines
from tests import builders
from tests.builders import CHATML, write_jsonl

ROW = {"prompt": "What is 6 times 7?", "answer": "42"}
TENTATIVE = r"Perhaps \boxed{42}. But wait"
FINISHED = "Perhaps \\boxed{41}. No.\n</think>\n\n\\boxed{42}"


def create_template(prefill):
    return CHATML.replace("assistant\n{% endif", f"assistant\n{prefill}{{% endif")


def write_template(directory, prefill):
    (path := directory / "template.jinja").write_text(create_template(prefill))
    return str(path)


@pytest.mark.parametrize(
    ("prefill", "question", "expected"),
    [
        ("", "Why?", ""),
        ("", "Start with <think>", ""),
        ("<think>\n", "Why?", "<think>"),
        ("<think>", "What is </think>?", "<think>"),
        ("<think>\nOkay, so", "Why?", "<think>"),
        ("<think>\n\n</think>\n\n", "Why?", ""),
        ("<thought>\n", "Why?", "<thought>"),
    ],
)
def test_only_the_template_opens_reasoning(prefill, question, expected):
    chat = builders.make_chat_format(builders.make_tokenizer(create_template(prefill)))
    prompt = chat.render_prompt([Message("user", question)])
    assert find_open_tag(prompt, chat.probe_prompt) == expected


@pytest.mark.parametrize(
    ("completion", "open_tag", "expected"),
    [
        ("a", "", "a"),
        ("a", "<think>", ""),
        ("a</think>\nb", "<think>", "b"),
        ("<think>a</think>b", "<think>", "b"),
        ("a</think>b<think>c", "<think>", ""),
        ("[THINK]a[/THINK]b", "", "b"),
        ("[THINK]a", "", ""),
        ("a</thought>b", "<thought>", "b"),
        ("Use a <thought> element.", "", "Use a <thought> element."),
    ],
)
def test_strip_reasoning(completion, open_tag, expected):
    assert strip_reasoning(completion, open_tag) == expected


@pytest.mark.parametrize(("prefill", "expected"), [("<think>\n", [0, 1]), ("", [1, 1])])
def test_evaluate_ignores_prefilled_reasoning(evaluate, script, tmp_path, prefill, expected):
    script(lambda key, _: (TENTATIVE, FINISHED)[key.sample])
    evaluate([ROW], samples=2, chat_template=write_template(tmp_path, prefill))
    assert [line["score"] for line in read_lines(tmp_path / "out/mine/checks.jsonl")] == expected


@pytest.mark.parametrize(("prefill", "expected"), [("<think>\n", [0, 1]), ("", [1, 1])])
def test_grpo_ignores_prefilled_reasoning(configure, tmp_path, mesh, prefill, expected):
    config = configure(
        "teacher=null",
        "objective.name=grpo",
        "reward.name=math",
        "rollout.max_new_tokens=8",
        f"data={{train: {write_jsonl(tmp_path / 'rows.jsonl', [ROW] * 8)}, eval: null}}",
        f"data.chat_template={write_template(tmp_path, prefill)}",
    )
    job = builders.make_job(config)
    token_ids = [np.array(job.models.chat.tokenizer.encode(text)) for text in (TENTATIVE, FINISHED)]
    rollouts = [
        Completion(0, index, ids, 0.0 * ids, ids >= 0, "length")
        for index, ids in enumerate(token_ids)
    ]
    [group] = job.environment.score_rollouts({0: job.datasets.rows[0][0]}, rollouts, StopRequest())
    assert group.scores == expected
