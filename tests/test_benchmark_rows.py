"""Each layout of options and answers reaches the model and the verifier unchanged."""

import pytest

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.config.schema import RewardConfig
from jaxdistill.evaluation.problems import read_problems
from jaxdistill.rewards import Reward
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_lines
from tests.builders import make_job, write_jsonl

CARBON = {"choices": ["C", "O", "N", "H"], "answer": "C"}


def read_rows(directory, rows, kind="choice"):
    """`rows` is a list of objects, or the text of a CSV file."""
    if isinstance(rows, str):
        (path := directory / "rows.csv").write_text(rows)
    else:
        path = write_jsonl(directory / "rows.jsonl", [{"question": "Q"} | row for row in rows])
    return read_problems(Benchmark(data=str(path), kind=kind).resolve("mine"), ResolvedInputs())[0]


@pytest.mark.parametrize(
    "rows",
    [
        [{"options": {"A": "x", "B": "y", "C": "z"}, "answer": "B"}],
        [{"options": {"c": "z", "a": "x", "b": "y", "d": None}, "answer": "(b)"}],
        [{"options": {"1": "x", "2": "y", "3": "z"}, "answer": 2}],
        [{"choices": {"text": ["x", "y", "z"], "label": ["A", "B", "C"]}, "answer": "B"}],
        [{"choices": {"text": ["x", "y", "z"], "label": ["1", "2", "3"]}, "answer": "2"}],
        [
            {
                "choices": [{"label": label, "text": text} for label, text in ("Ax", "By", "Cz")],
                "answer": "B",
            }
        ],
        [{"choices": None, "A": "x", "B": "y", "C": "z", "n": 3, "answer": 1}],
        [{"option_a": "x", "option_b": "y", "option_c": "z", "answer": "B"}],
        "question,choice1,choice2,choice3,answer\nQ,x,y,z,B\n",
        'question,options,answer\nQ,"{""A"": ""x"", ""B"": ""y"", ""C"": ""z""}",B\n',
    ],
)
def test_all_options_are_shown(tmp_path, rows):
    [problem] = read_rows(tmp_path, rows)
    assert (problem.question.split("\n\n")[1], problem.answer) == ("A. x\nB. y\nC. z", "B")


@pytest.mark.parametrize(
    "rows",
    [
        "question,A,B,C,D,answer\nQ,x,,z,0,D\n",
        "question,A,C,D,answer\nQ,x,z,0,D\n",
        [{"choices": ["x", None, "z", 0], "answer": 3}],
    ],
)
def test_options_after_a_gap_keep_their_letters(tmp_path, rows):
    [problem] = read_rows(tmp_path, rows)
    assert (problem.question.split("\n\n")[1], problem.answer) == ("A. x\nC. z\nD. 0", "D")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([CARBON, {"choices": ["tin", "iron"], "answer": "iron"}], ["A", "B"]),
        ([CARBON, {"choices": ["tin", "iron"], "answer": "B"}], ["C", "B"]),
        ([CARBON | {"answer": "(A)"}], ["A"]),
        ([CARBON | {"answer": "N"}], ["C"]),
        ([{"choices": [1, 2], "answer": 1}, {"choices": [8, 9], "answer": 9}], ["A", "B"]),
    ],
)
def test_other_rows_resolve_an_ambiguous_answer(tmp_path, rows, expected):
    assert [problem.answer for problem in read_rows(tmp_path, rows)] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CARBON, "the answer 'C' could mean A or C"),
        ({"choices": ["x", "", "z"], "answer": "B"}, "the answer 'B' is not an option's letter"),
        ({"choices": {"yes": 1, "no": 0}, "answer": "A"}, "the option labels .* distinct letter"),
        ({"choices": ["x"], "options": ["y"], "answer": "A"}, "the columns choices and options"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 1: {message}"):
        read_rows(tmp_path, [row])


def test_training_rejects_options_that_the_prompt_lacks(configure, tmp_path):
    rows = [{"prompt": prompt} | CARBON for prompt in ("A. C\nB. O", "Symbol of carbon?")]
    data = f"data={{train: {write_jsonl(tmp_path / 'rows.jsonl', rows)}, eval: null}}"
    with pytest.raises(UserError, match="line 2: the prompt has no option B"):
        make_job(
            configure(data, "objective.name=grpo", "reward.name=choice", "rollout.max_new_tokens=4")
        )


@pytest.mark.parametrize(
    ("rows", "correct"),
    [
        ('prompt,reward_model\nQ,"{""style"": ""rule"", ""ground_truth"": ""21""}"\n', "21"),
        ('prompt,final_answer\nQ,"[""1"", ""2""]"\n', "2, 1"),
        ([{"final_answer": [r"$\frac{n}{2}$."]}], "n/2"),
        ([{"final_answer": ["$1$.", "$2$"]}], "1, 2"),
        ([{"final_answer": r"$(1,8)$, $(2,7)$."}], "(2,7), (1,8)"),
    ],
)
def test_structured_answers_are_graded(tmp_path, rows, correct):
    [problem], reward = read_rows(tmp_path, rows, "math"), Reward(RewardConfig(name="math"))
    assert [reward(rf"\boxed{{{answer}}}", problem.answer, {}) for answer in (correct, "2")] == [
        1,
        0,
    ]


def test_extracted_answer_is_recorded_beside_each_score(evaluate, script, tmp_path):
    script(lambda key, _: (r"So \boxed{42}.", "The answer is 41.", "No idea.")[key.sample])
    evaluate([{"prompt": "Q", "answer": "42"}], samples=3)
    lines = read_lines(tmp_path / "out/mine/checks.jsonl")
    recorded = [(line["extracted_answer"], line["score"]) for line in lines]
    assert recorded == [("42", 1), ("41", 0), (None, 0)]
