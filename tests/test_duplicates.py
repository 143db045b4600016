"""Benchmark rows that state the same problem are generated for, and counted, once."""

import pytest
import scipy.stats

from jaxdistill.training.summary import summarize_run
from jaxdistill.utils.files import read_lines
from tests.builders import make_echo_rows, make_job, write_jsonl


def add_row_ids(rows):
    return [row | {"id": index, "extra_info": {"index": index}} for index, row in enumerate(rows)]


def test_thirty_problems_repeated_32_times_get_the_interval_of_thirty(evaluate, script, capsys):
    requests = script(lambda *_: "red")
    rows = [{"prompt": f"Number {n}", "answer": "blue"} for n in range(30) for _ in range(32)]
    scores = evaluate(add_row_ids(rows), kind="exact", samples=2)
    assert (len(requests), scores.problems, scores.merged_rows, scores.samples) == (60, 30, 930, 2)
    expected = scipy.stats.binomtest(0, 30).proportion_ci(method="wilson")
    assert scores.metrics["score"].high == pytest.approx(100 * expected.high)
    assert "30 problems x 2 responses. Merged 930 duplicate row(s)." in capsys.readouterr().out


def test_a_repeated_problem_has_the_weight_of_one(evaluate, script):
    script(lambda *_: "red")
    rows = [{"prompt": "one", "answer": "red"}] * 9 + [{"prompt": "two", "answer": "blue"}]
    assert evaluate(rows, kind="exact").metrics["score"].value == 50


@pytest.mark.parametrize(
    ("kind", "change", "problem_count"),
    [
        ("exact", {"source": "other"}, 1),
        ("exact", {"answer": "blue"}, 2),
        ("exact", {"system": "up"}, 2),
        ("replies", {"answer": "blue"}, 1),
        ("tests.custom_rewards:short", {}, 1),
        ("tests.custom_rewards:short", {"source": "other"}, 2),
    ],
)
def test_rows_are_distinct_if_their_prompts_or_graded_columns_differ(
    evaluate, script, kind, change, problem_count
):
    script(lambda *_: "red")
    row = {"prompt": "one", "answer": "red"}
    assert evaluate(add_row_ids([row, row | change]), kind=kind).problems == problem_count


@pytest.mark.usefixtures("working_sandbox")
def test_code_problems_differ_by_their_tests_and_every_task_id_is_exported(
    evaluate, script, tmp_path
):
    requests = script(lambda *_: "```python\ndef f(): return 1\n```")
    rows = [
        {"task_id": index, "prompt": "one", "test_list": ["assert f()", f"assert f() == {value}"]}
        for index, value in enumerate([1, 1, 2])
    ]
    assert evaluate(rows, kind="code").metrics["score"].value == 50
    assert len(requests) == 2
    exported = read_lines(tmp_path / "out/mine/evalplus.jsonl")
    assert [line["task_id"] for line in exported] == ["Mbpp/0", "Mbpp/1", "Mbpp/2"]


def test_limit_counts_distinct_problems(evaluate, script):
    requests = script(lambda *_: "red")
    rows = [{"prompt": word, "answer": "red"} for word in ("one", "two", "up") for _ in range(4)]
    assert evaluate(rows, kind="exact", limit=2).problems == 2
    assert [messages[-1].content for messages in requests] == ["one", "two"]


def test_entropy_matches_the_file_without_duplicates(evaluate):
    first, *others = make_echo_rows(3)
    settings = {"kind": "entropy", "temperature": 0}
    expected = evaluate([first, *others], name="distinct", **settings).metrics["entropy"]
    assert evaluate([first] * 3 + others, **settings).metrics["entropy"] == expected


def test_validation_merges_duplicates_and_reports_them(configure, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", make_echo_rows(3) * 4)
    job = make_job(configure(f"validation.mine={{data: {data}, kind: exact}}"))
    summary = dict(summarize_run(job))["Benchmark"].plain
    assert "3 problems" in summary
    assert "Merged 9 duplicate row(s)." in summary
