"""Benchmarks with a verifier: parsing, scores, the response cache and external formats."""

import itertools
import json
import re
import shutil
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats

from jaxdistill import evaluate as command
from jaxdistill.config.benchmarks import BUILT_IN_BENCHMARKS, Benchmark, PromptingConfig
from jaxdistill.evaluation.problems import read_problems
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.results import Scores
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_json, read_lines
from jaxdistill.utils.statistics import compute_pass_at_k, estimate_mean, estimate_percentage
from tests import builders
from tests.builders import make_echo_rows, rewind, write_jsonl

TINY_MODEL = "configs/examples/tiny-teacher"
QUESTIONS = "configs/examples/questions.jsonl"


def test_model_scores_100_on_learned_answers_and_0_on_mismatched_ones(tmp_path, capsys):
    rows = read_lines(Path(QUESTIONS))[:20]
    mismatched = [a | {"response": b["response"]} for a, b in itertools.pairwise(rows)]
    files = f"known={QUESTIONS}", str(write_jsonl(tmp_path / "mixed.jsonl", mismatched))
    flags = "--kind", "exact", "--limit", "20", "--greedy", "--output", str(tmp_path / "out")
    command.main([TINY_MODEL, *files, *flags, "--max-new-tokens", "24"])
    scores = read_json(tmp_path / "out/scores.json", Scores).benchmarks
    assert [scores[name].metrics["score"].value for name in ("known", "mixed")] == [100, 0]
    responses = sorted(read_lines(tmp_path / "out/known/replies.jsonl"), key=itemgetter("problem"))
    assert [response["text"] for response in responses] == [row["response"] for row in rows]
    assert re.search(r"known +score +100 +83.89 to 100", capsys.readouterr().out)


def test_avg_at_k_pass_at_k_and_truncation_rate(evaluate, script):
    script(lambda key, _: "\\boxed{2}" if key.sample < key.problem else "It is 3, as" + "…" * 9)
    rows = [{"problem": f"Number {n}", "answer": 2} for n in range(5)]
    metrics = evaluate(rows, samples=4).metrics
    values = {name: metrics[name].value for name in ("score", "pass@2", "pass@4", "cut")}
    assert values == pytest.approx({"score": 50, "pass@2": 200 / 3, "pass@4": 80, "cut": 50})


def test_replace_system_prompt_overrides_a_rows_system_message(evaluate, script):
    requests = script(lambda *_: "red")
    turns = [{"role": "system", "content": "own"}, {"role": "user", "content": "one"}]
    rows = [{"prompt": turns, "answer": "red"}, {"system": "own", "prompt": "two", "answer": "red"}]
    evaluate(rows, name="kept", kind="exact", system_prompt="up")
    evaluate(rows, name="replaced", kind="exact", system_prompt="up", replace_system_prompt=True)
    assert [" ".join(turn.content for turn in messages) for messages in requests] == [
        "own one",
        "own two",
        "up one",
        "up two",
    ]


def test_pass_at_k_is_the_fraction_of_subsets_with_a_correct_sample():
    for correct_count, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations(range(6), k)
        assert compute_pass_at_k(k, correct_count, 6) == pytest.approx(
            np.mean([min(subset) < correct_count for subset in subsets])
        )


def test_intervals_match_scipy_and_account_for_correlated_samples():
    for correct_count in 0, 7, 30:
        actual = estimate_percentage([1] * correct_count + [0] * (30 - correct_count))
        wilson = scipy.stats.binomtest(correct_count, 30).proportion_ci(method="wilson")
        assert (actual.low, actual.high) == pytest.approx(100 * np.array(wilson), abs=1e-9)
    t_interval = scipy.stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (estimate_mean([1, 2, 6]).low, estimate_mean([1, 2, 6]).high) == pytest.approx(
        t_interval
    )
    rng = np.random.default_rng(0)
    trials = (estimate_percentage(rng.binomial(8, rng.beta(0.3, 0.9, 40)) / 8) for _ in range(1000))
    assert 0.93 < np.mean([trial.low < 25 < trial.high for trial in trials]) < 0.97


def test_resumed_evaluation_matches_an_uninterrupted_one(evaluate, tmp_path):
    rows, settings = make_echo_rows(6), {"kind": "tests.custom_rewards:short", "samples": 3}
    expected = evaluate(rows, **settings)
    files = [tmp_path / f"out/mine/{name}.jsonl" for name in ("replies", "checks")]
    before = [sorted(file.read_text().split("\n")) for file in files]
    assert len({line["text"] for line in read_lines(files[0])}) > 9
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert evaluate(rows, **settings) == expected
    assert [sorted(file.read_text().split("\n")) for file in files] == before


def test_cached_responses_are_reused_only_if_the_fingerprint_matches(
    evaluate, script, fixture_directory, tmp_path
):
    requests, rows = script(lambda *_: "red"), make_echo_rows(3)
    evaluate(rows, kind="exact")
    evaluate(rows, kind="exact", samples=2)
    corrected = [row | {"response": "red"} for row in rows]
    assert evaluate(corrected, kind="exact").metrics["score"].value == 100
    assert len(requests) == 6
    for change, message in [
        ({"temperature": 2}, r"temperature is 2\.0, expected "),
        ({"seed": 1}, "seed is 1, expected 0"),
        ({"system_prompt": "up"}, "prompts is .*, expected "),
        ({"model": str(fixture_directory / "teacher")}, "fingerprint of weights is .*, expected "),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(rows, **{"kind": "exact"} | change)
    evaluate(rows, name="more", kind="replies")
    assert list(read_json(tmp_path / "out/scores.json", Scores).benchmarks) == ["mine", "more"]


@pytest.mark.parametrize("device_count", [1, 8])
def test_entropy_and_kl_by_position_match_a_reference_forward_pass(
    evaluate, fixture_directory, tmp_path, monkeypatch, device_count
):
    monkeypatch.setattr(jax, "device_count", lambda *_: device_count)
    settings = {
        "kl_teacher": str(fixture_directory / "teacher"),
        "tensor": min(device_count, 2),
        "samples": 2,
    }
    actual = evaluate(rows := make_echo_rows(5), kind="entropy", **settings)
    monkeypatch.setattr(jax, "device_count", lambda *_: 1)
    job = builders.make_job(
        builders.configure(
            fixture_directory, tmp_path, f"student.model={fixture_directory}/rollout_model"
        )
    )
    by_position, by_problem = {}, {}
    with jax.set_mesh(job.mesh):
        models = [spec.load(None) for spec in job.models.specs]
        for response in read_lines(tmp_path / "out/mine/replies.jsonl"):
            [(ids, is_response)] = builders.encode(
                job.models.chat, rows[response["problem"]]["prompt"], "x"
            )
            ids = [*ids[~is_response], *response["ids"]][:-1]
            log_q, log_p = (
                builders.compute_log_probs(model, ids, job.train_step.head.vocab_size)[
                    -len(response["ids"]) :
                ]
                for model in models
            )
            kl = scipy.stats.entropy(np.exp(log_p), np.exp(log_q), axis=1)
            by_problem.setdefault(response["problem"], []).extend(kl)
            for position, entropy in enumerate(scipy.stats.entropy(np.exp(log_q), axis=1)):
                by_position.setdefault(position, []).append(entropy)
    assert actual.by_position["replies"] == list(map(len, by_position.values()))
    assert len(set(actual.by_position["replies"])) > 1
    expected = list(map(np.mean, by_position.values()))
    assert actual.by_position["entropy"] == pytest.approx(expected, abs=1e-4)
    kl = np.mean(list(map(np.mean, by_problem.values())))
    assert actual.metrics["kl"].value == pytest.approx(kl, rel=1e-4)


def read_test_problems(tmp_path, name, rows):
    benchmark = Benchmark(data=str(write_jsonl(tmp_path / "rows.jsonl", rows))).resolve(name)
    return read_problems(benchmark, ResolvedInputs())[0]


@pytest.mark.parametrize(
    ("name", "row", "answer"),
    [
        ("gsm8k", {"question": "Q", "answer": "So.\n#### 4"}, "So.\n#### 4"),
        ("aime24", {"problem": "Q", "solution": "So.", "answer": "025"}, "025"),
        ("amc", {"question": "Q", "problem": "Q", "answer": 27.0}, "27.0"),
        ("olympiadbench", {"question": "Q", "context": None, "final_answer": ["$2$", "3"]}, "2, 3"),
        (
            "math500",
            {"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": 5}},
            "5",
        ),
    ],
)
def test_each_math_benchmark_format_is_parsed(tmp_path, name, row, answer):
    [problem] = read_test_problems(tmp_path, name, [row])
    assert (problem.question, problem.answer) == ("Q", answer)
    assert "\\boxed{}" in problem.prompt[0].content


def test_correct_option_is_shuffled_across_all_letters(tmp_path):
    wrong = {f"Incorrect Answer {n}": "no" for n in (1, 2, 3)}
    rows = [{"Question": f"Q{n}", "Correct Answer": f"yes {n}\n", **wrong} for n in range(40)]
    problems = read_test_problems(tmp_path, "gpqa", rows)
    assert all(f"\n{problem.answer}. yes" in problem.question for problem in problems)
    assert {problem.answer for problem in problems} == set("ABCD")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["1", "0"], "answer": 1},
        {"options": ["1", "0"], "answer": "b"},
        {"A": "1", "B": "0", "C": "", "Correct Answer": "B"},
        {"a": 1, "b": 0, "answer": "B"},
    ],
)
def test_each_option_format_gives_the_same_problem(tmp_path, row):
    [problem] = read_test_problems(tmp_path, "gpqa", [{"question": "Q"} | row])
    assert (problem.question[:15], problem.answer) == ("Q\n\nA. 1\nB. 0\n\nA", "B")


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("gsm8k", {"question": "Q"}, "line 1: there is no answer"),
        ("gsm8k", {"question": " ", "answer": 1}, "line 1: there is no prompt"),
        ("gsm8k", {"turns": ["a", "b"], "answer": 1}, "second turn, which needs kind=rating"),
        ("gpqa", {"question": "Q", "choices": ["x"], "answer": "B"}, "not an option's letter"),
        ("gpqa", {"question": "Q", "choices": ["1", "2"], "answer": "1"}, "could mean A or B"),
        (
            "gsm8k",
            {"question": "Q", "A": 1, "B": 2, "answer": "B"},
            "has options, .* use kind=choice",
        ),
        ("mt_bench", {"turns": ["a", "b", "c"]}, "turns is .*, expected one or two strings"),
    ],
)
def test_invalid_row_raises_a_specific_error(tmp_path, name, row, message):
    with pytest.raises(UserError, match=message):
        read_test_problems(tmp_path, name, [row])


def test_built_in_benchmark_is_loaded_from_the_hub(monkeypatch, tmp_path):
    requests, file = [], tmp_path / "alpaca.json"
    file.write_text('[{"instruction": "Q", "output": "A"}]')
    monkeypatch.setattr(ResolvedInputs, "resolve_commit", lambda *_: "c0ffee")

    def create_stub(value):
        return lambda *arguments, **options: (
            requests.append([*arguments, *options.values()]) or value
        )

    monkeypatch.setattr("datasets.load_dataset", create_stub([{"question": "Q", "answer": "1"}]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", create_stub(str(file)))
    for name in "gsm8k", "alpaca_eval":
        assert read_problems(Benchmark().resolve(name), ResolvedInputs())[0][0].question == "Q"
    assert requests == [
        ["openai/gsm8k", "main", "test", "c0ffee"],
        ["tatsu-lab/alpaca_eval", "alpaca_eval_gpt4_baseline.json", "dataset", "c0ffee"],
    ]


def test_benchmark_settings_override_shared_settings_which_override_defaults():
    shared = PromptingConfig(samples=4, top_p=0.5, kind="exact")
    actual = Benchmark(samples=2).resolve("aime24", shared)
    assert (actual.samples, actual.top_p, actual.max_new_tokens, actual.kind) == (
        2,
        0.5,
        8192,
        "math",
    )
    assert {
        Benchmark().resolve(name, PromptingConfig(temperature=0)).samples
        for name in BUILT_IN_BENCHMARKS
    } == {1}


@pytest.mark.usefixtures("working_sandbox")
def test_code_runs_in_the_sandbox_and_is_written_for_evalplus(evaluate, script, tmp_path):
    signature = 'import math\ndef root(x):\n    """Its root."""\n'
    test = "def check(candidate):\n    assert candidate(9) == 3"
    rows = [
        {"task_id": "HumanEval/0", "prompt": signature, "entry_point": "root", "test": test},
        {"task_id": 2, "prompt": "Double it.", "test_list": ["assert twice(2) == 4"]},
        {"task_id": 3, "prompt": "Halve it.", "test_list": ["assert half(2) == 1"]},
    ]
    bodies = "    return math.sqrt(x)", "def twice(x): return x + x", "def half(x): return x"
    requests = script(lambda key, _: f"Here:\n```python\n{bodies[key.problem]}\n```")
    assert evaluate(rows, kind="code").metrics["score"].value == pytest.approx(200 / 3)
    assert signature in requests[0][-1].content
    assert "assert twice(2) == 4" in requests[1][-1].content
    samples, namespace = read_lines(tmp_path / "out/mine/evalplus.jsonl"), {}
    assert [sample["task_id"] for sample in samples] == ["HumanEval/0", "Mbpp/2", "Mbpp/3"]
    exec(samples[0]["solution"], namespace)
    assert namespace["root"](16) == 4


def test_responses_are_written_for_alpaca_eval_and_both_arena_hard_formats(
    evaluate, script, tmp_path
):
    script(lambda _, messages: messages[-1].content.lower())
    rows = [{"uid": "u", "prompt": "NEW"}, {"question_id": "q", "turns": [{"content": "OLD"}]}]
    assert "score" not in evaluate(rows, kind="replies").metrics
    new, old = read_lines(tmp_path / "out/mine/arena_hard.jsonl")
    assert (new["uid"], new["messages"][-1]["content"]["answer"]) == ("u", "new")
    assert (old["question_id"], old["choices"][0]["turns"][0]["content"]) == ("q", "old")
    first, _ = json.loads((tmp_path / "out/mine/alpaca_eval.json").read_text())
    assert (first["instruction"], first["output"]) == ("NEW", "new")


def test_exports_get_distinct_model_names_in_external_formats(
    evaluate, script, fixture_directory, tmp_path
):
    script(lambda *_: "red")
    names = []
    for index, (run, seed) in enumerate([("a/b", 0), ("a_b", 0), ("a_b", 1), ("a/b", 0)]):
        model, output = tmp_path / run / "model", tmp_path / f"scores-{index}"
        shutil.copytree(fixture_directory / "rollout_model", model, dirs_exist_ok=True)
        evaluate(make_echo_rows(1), kind="replies", model=str(model), output=str(output), seed=seed)
        [arena] = read_lines(output / "mine/arena_hard.jsonl")
        [alpaca] = json.loads((output / "mine/alpaca_eval.json").read_text())
        assert arena["model"] == alpaca["generator"]
        assert re.fullmatch(r"[\w.=+-]*a_b_model-\w{8}", arena["model"])
        names.append(arena["model"])
    assert [names.index(name) for name in names] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gsm9k"], "gsm9k needs data, as it is not one of gsm8k, math500"),
        (["gsm8k", "--kind", "exact"], "--kind: a built-in benchmark keeps its kind"),
        ([QUESTIONS, "--columns", "{answer: x}"], "line 1: --columns '{answer: ...}': no column"),
        (["mt_bench"], "--judge: mt_bench needs a judge model"),
        (["humaneval", "--samples", "4"], "more than one sample needs a temperature"),
        (["a/x.jsonl", "b/x.csv"], "two benchmarks are called x"),
        (["gsm8k=gone.jsonl"], "gsm8k: no file matches gone.jsonl"),
        ([QUESTIONS, "--kind", "maths"], "questions: kind: 'maths' is not one of"),
        ([f"{{x: {{data: {QUESTIONS}, sample: 2}}}}"], "benchmarks.x.sample: no such key"),
        ([f"{{x: {{data: {{path: {QUESTIONS}, weight: 2}}}}}}"], "data takes no weight"),
    ],
)
def test_invalid_arguments_fail_before_any_output_is_written(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        command.main([TINY_MODEL, *arguments, "--output", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_training_exports_the_best_scoring_checkpoint_and_resumes_exactly(
    configure, fixture_directory, tmp_path
):
    reward = "kind: tests.custom_rewards:share_of_cats, max_new_tokens: 8, samples: 4"
    cat_rows = [row | {"response": "cat cat cat cat"} for row in make_echo_rows(5)]
    data = write_jsonl(tmp_path / "rows.jsonl", cat_rows * 2 + make_echo_rows(30, seed=1))
    config = configure(
        f"validation={{cats: {{data: {fixture_directory}/eval.jsonl, {reward}}}}}",
        f"data={{train: {data}, eval: null, shuffle: false}}",
        "objective.name=sft",
        "train.eval_every=2",
        "optimizer.learning_rate=0.05",
        "export.checkpoint=best",
        "checkpoint={every: 2, keep: 4}",
    )
    result = train(config)
    scores = {
        line["step"]: line["eval/score/cats"] for line in result.metrics if "eval/score" in line
    }
    best = max(scores, key=scores.get)
    assert 0 < best < 8
    assert result.selection_score == scores[best] > scores[8]
    checks = read_lines(tmp_path / f"run/validation/{best}/cats/checks.jsonl")
    assert 100 * np.mean([line["score"] for line in checks]) == pytest.approx(scores[best])
    expected = builders.read_outcome(result)
    rewind(tmp_path / "run", 4)
    stale = read_lines(file := tmp_path / "run/validation/6/cats/replies.jsonl")
    write_jsonl(file, [line | {"text": "cat " * 99} for line in stale])
    np.testing.assert_equal(builders.read_outcome(train(config)), expected)
