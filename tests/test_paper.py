"""The recipes at the paper's scale: validated unmodified, and run with tiny models and data."""

import csv
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxdistill.config.benchmarks import BUILT_IN_BENCHMARKS
from jaxdistill.evaluation.task import BenchmarkTask
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.recipes.running import reproduce
from jaxdistill.recipes.tables import write_tables
from jaxdistill.reporting.curves import build_charts
from jaxdistill.reporting.reading import read_stages
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from tests.builders import CHATML, WORDS, make_job, make_tokenizer, write_jsonl, write_model

PAPER = Path("configs/paper")
NAMES = [*(f"table{number}" for number in range(2, 8)), "figure1", "figure2", "ablation"]
SYSTEM = " ".join(["up"] * 13)  # so that every example is padded to 64 tokens, never to 32
ALLOW_TRUNCATION = "data.allow_truncation=true"  # a random teacher rarely stops within 4 tokens
EXTERNAL_SCORES = {"alpaca_eval/lc": 11.0, "alpaca_eval/wr": 12.0, "arena_hard/wr": 13.0}


@pytest.fixture(scope="module")
def paper_recipes():
    return {path.stem: load_recipe(path) for path in PAPER.glob("*.yaml")}


def test_every_row_has_its_trials(paper_recipes):
    assert set(paper_recipes) == set(NAMES)
    for recipe in paper_recipes.values():
        rows = [
            (label, trials) for table in recipe.tables for label, trials in table.trials.items()
        ]
        for label, trials in rows:
            seeds = [None] if label in ("Teacher", "Untrained") else ["0", "1", "2"]
            assert [trial.point.get("seed") for trial in trials] == seeds, label
        scored = {trial.name for trial in recipe.trials if trial.command == "evaluate"}
        assert {trial.name for _, trials in rows for trial in trials} == scored


def test_the_published_averages_recompute(paper_recipes):
    errors = {
        (table.title, label): abs(np.mean(row.published[:-1]) - row.published[-1])
        for recipe in paper_recipes.values()
        for table in recipe.tables
        for label, row in table.layout.rows.items()
        if "Avg" in table.layout.columns and row.published
    }
    assert len(errors) == 28 + 14 + 12 + 1
    misprinted = [key for key, error in errors.items() if error > 0.011]
    assert misprinted == [("Table 2: Llama 8B to 1B", "RKLD")]


def test_the_published_gains_over_sft_recompute(paper_recipes):
    # The authors print 9.74 for the 9.79 of RKLD+DPO.
    gains = {"table6": [1.81, 3.21, 9.79, 5.27, 11.92], "table7": [1.81, 3.12, 6.38, 6.98, 7.94]}
    for name, printed in gains.items():
        [table] = paper_recipes[name].tables
        means = [np.mean(row.published) for row in list(table.layout.rows.values())[-6:]]
        assert np.subtract(means[1:], means[0]) == pytest.approx(printed, abs=0.011)


def list_with_dependencies(trial):
    yield trial
    for source in trial.all_sources:
        yield from list_with_dependencies(source)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "table7"])
def test_a_tables_methods_share_a_teacher_and_its_cache(paper_recipes, name):
    """In Table 7, each round has its own teacher."""
    for table in paper_recipes[name].tables:
        trials = [
            x
            for row in table.trials.values()
            for trial in row
            for x in list_with_dependencies(trial)
        ]
        offline = [trial.build_config() for trial in trials if trial.stage == "offline"]
        first, *others = offline
        assert others
        assert all((x.teacher, x.data) == (first.teacher, first.data) for x in others)
        assert first.teacher.cache and first.teacher.cache_max_gib == 3000
        teachers = [trial.build_config().teacher for trial in trials if trial.stage == "opd"]
        teachers += [trial.build_config() for trial in table.trials.get("Teacher", [])]
        assert all(teacher.model == first.teacher.model for teacher in teachers)


def test_trials_with_the_same_name_have_the_same_config_in_all_math_recipes(paper_recipes):
    seen = {}
    for name in "table2", "table5", "figure1", "figure2", "ablation":
        for trial in paper_recipes[name].trials:
            if trial.stage != "generating":
                config = trial.dump_portable_config() | {"output": None, "output_dir": None}
                assert seen.setdefault(trial.name, config) == config, trial.name


def make_message(role, content):
    return {"role": role, "content": content}


def make_dataset_rows(word):
    """Return one row of each data set, with the columns that it has on the Hub."""
    prompt = [make_message("user", word)]
    chosen, rejected = (
        [*prompt, make_message("assistant", response)] for response in ("up", "two")
    )
    verl = {"data_source": "x", "reward_model": {"ground_truth": "7", "style": "rule"}}
    problem = {"problem": word, "answer": "7"}
    return {
        "openr1": verl
        | {
            "prompt": [make_message("system", "bird"), *prompt],
            "target": [make_message("assistant", r"\boxed{7}")],
        },
        "dapo": verl
        | {"prompt": word, "solution": "7", "source_prompt": prompt, "ability": "MATH"},
        "ultrafeedback": {"instruction": word, "completions": [{"response": "up"}]},
        "evol": {"instruction": word, "output": "up"},
        "ultrachat": {"prompt": word, "prompt_id": word, "messages": chosen},
        "pairs": {"prompt": word, "chosen": chosen, "rejected": rejected, "messages": chosen},
        "aime24": problem | {"solution": "up"},
        "aime25": problem,
        "amc": {"question": word, "answer": 7},
        "math500": problem | {"solution": "up"},
        "olympiadbench": {"question": word, "final_answer": ["$7$"]},
        "gpqa": {"Question": word, "Correct Answer": "7"}
        | {f"Incorrect Answer {number}": str(number) for number in (1, 2, 3)},
        "humaneval": {
            "task_id": "HumanEval/0",
            "prompt": "def f():\n",
            "entry_point": "f",
            "test": "def check(candidate):\n    assert candidate() == 7",
        },
        "mbpp": {"task_id": 2, "prompt": word, "test_list": ["assert f() == 7"]},
        "mt_bench": {"prompt_id": 1, "prompt": [word, "up"], "reference": []},
        "alpaca_eval": {"instruction": word, "output": "up", "dataset": "x", "generator": "x"},
        "arena_hard": {"question_id": word, "turns": [{"content": word}]},
    }


@pytest.fixture(scope="module")
def tiny_directory(tmp_path_factory):
    directory, templates = tmp_path_factory.mktemp("paper"), {"dated": "{{ date_string }}" + CHATML}
    for seed, name in enumerate(["student", "teacher", "dated"]):
        tokenizer = make_tokenizer(templates.get(name, CHATML), eos_token="<|im_end|>")
        write_model(directory / name, tokenizer, seed, num_hidden_layers=1)
    for name in make_dataset_rows(""):
        write_jsonl(
            directory / f"{name}.jsonl", [make_dataset_rows(word)[name] for word in WORDS[:3]]
        )
    write_jsonl(directory / "validation.jsonl", [make_dataset_rows("cat")["openr1"]])
    return directory


@pytest.fixture
def run_recipe(tiny_directory, tmp_path, monkeypatch):
    """Run a recipe and check its tables. `inputs` are paths relative to `tiny_directory`."""
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr("jaxdistill.recipes.running.gc.collect", lambda: 0)

    def run_recipe(name, *overrides, **inputs):
        path = PAPER / f"{name}.yaml"
        overrides = [
            f"output_dir={tmp_path / name}",
            f"inputs.cache_dir={tmp_path / 'cache'}",
            "inputs.seeds=[0]",
            # The same shapes and constants in every trial, so that few programs are compiled.
            "train={epochs: 2, batch_size: 3, microbatch_tokens: 64}",
            "optimizer={learning_rate: 1e-3, final_rate_ratio: 1, weight_decay: 0}",
            "optimizer={name: sgd, warmup_steps: 1}",
            f"data.system_prompt={SYSTEM}",
            f"system_prompt={SYSTEM}",
            "rollout={max_new_tokens: 4, samples_per_prompt: 2}",
            "max_new_tokens=4",
            "samples=1",
            "limit=1",
            *(f"inputs.{key}={tiny_directory / value}" for key, value in inputs.items()),
            *overrides,
        ]
        for stage, config in build_evaluation_configs(load_recipe(path, overrides)).items():
            built_in = (name for name, benchmark in config.benchmarks.items() if not benchmark.data)
            files = {name: {"data": str(tiny_directory / f"{name}.jsonl")} for name in built_in}
            overrides.append(f"stages.{stage}.benchmarks={json.dumps(files)}")
        recipe = load_recipe(path, overrides)
        reproduce(recipe)
        assert all(trial.is_finished() for trial in recipe.trials)
        assert (recipe.directory / "report.html").exists()
        check_tables(recipe)
        return recipe

    return run_recipe


def build_evaluation_configs(recipe):
    return {
        trial.stage: trial.build_config() for trial in recipe.trials if trial.command == "evaluate"
    }


def read_entries(recipe):
    lines = csv.DictReader((recipe.directory / "table.csv").read_text().splitlines())
    return {(line["table"], line["row"], line["column"]): line for line in lines}


def check_tables(recipe):
    entries, markdown = read_entries(recipe), (recipe.directory / "table.md").read_text()
    complete_tables = [table for table in recipe.tables if all(table.trials.values())]
    assert complete_tables
    for title, layout, _ in complete_tables:
        for label, row in layout.rows.items():
            for index, (column, names) in enumerate(layout.columns.items()):
                entry = entries[title, label, column]
                assert bool(entry["mean"]) == (names[0] not in EXTERNAL_SCORES), entry
                if row.published:
                    assert float(entry["authors_figure"]) == row.published[index]
                    assert f"(authors: {row.published[index]:.2f})" in markdown


def list_filled_caches(tmp_path):
    return [path for path in (tmp_path / "cache").iterdir() if len(list(path.iterdir())) > 1]


def omit_models(stage, *models):
    return f"stages.{stage}.grid.model={json.dumps(dict.fromkeys(models))}"


def count_curves(recipe, stage):
    """Return the number of curves in each of the stage's charts."""
    charts = build_charts(read_stages([recipe.directory])[stage])
    return {name: len(chart.curves) for name, chart in charts.items()}


def copy_trials(recipe, directory, *names):
    """Copy finished trials as docs/paper.md does, and return their completion records."""
    for name in names:
        shutil.copytree(recipe.directory / name, directory / name, copy_function=os.link)
    return {file: file.read_text() for file in directory.rglob("finished.json")}


def are_unchanged(records):
    return records and all(file.read_text() == text for file, text in records.items())


SHORT_VALIDATION = f"validation.held_out={{max_new_tokens: 4, system_prompt: {SYSTEM}}}"
MATH_DATA = {"data": "openr1.jsonl", "validation": "validation.jsonl", "rl_data": "dapo.jsonl"}


def test_the_math_recipes_train_and_validate_under_the_benchmarks_system_prompt(tiny_directory):
    inputs = MATH_DATA | {"qwen_teacher": "teacher", "qwen_small": "student"}
    overrides = [f"inputs.{key}={tiny_directory / name}" for key, name in inputs.items()]
    trials = load_recipe(PAPER / "figure1.yaml", overrides).trials
    job = make_job(trials[0].build_config())
    [benchmark] = trials[-1].build_config().resolve_benchmarks().values()
    splits, decode = job.datasets.splits, job.models.chat.tokenizer.decode
    prompts = [split[0].example[0].ids for split in splits.train + splits.eval]
    prompts += (
        job.datasets.validation_tasks["held_out"].prompts
        + BenchmarkTask(benchmark, job.models.chat, 1000, ResolvedInputs()).prompts
    )
    system_prompt = BUILT_IN_BENCHMARKS["aime24"]["system_prompt"]
    expected = f"<|im_start|>system\n{system_prompt}<|im_end|>\n<|im_start|>user"
    assert [decode(ids)[: len(expected)] for ids in prompts] == [expected] * 4


@pytest.mark.slow
def test_tables_2_and_5(run_recipe, tmp_path):
    """Covers Llama, whose teacher these recipes train. The figures' test covers Qwen."""
    inputs = MATH_DATA | {"llama_base": "teacher", "llama_small": "dated"}
    overrides = [
        SHORT_VALIDATION,
        "stages.teacher-rl.objective.overlong_buffer=2",
        omit_models("references", "qwen-teacher", "qwen-1.5b", "qwen-3b", "llama-3b"),
        omit_models("offline", "qwen-1.5b", "qwen-3b", "llama-3b"),
    ]
    table2 = run_recipe("table2", *overrides, **inputs)
    trials = [
        trial.name for trial in table2.trials if trial.point.get("objective") in ("sft", "hpd")
    ]
    records = copy_trials(
        table2, tmp_path / "table5", "teacher-sft", "teacher-rl", "references", *trials
    )
    run_recipe("table5", *overrides, omit_models("opd", "qwen-1.5b"), **inputs)
    assert are_unchanged(records)
    assert len(list_filled_caches(tmp_path)) == 1


@pytest.mark.slow
def test_the_figures_and_the_ablation(run_recipe, tmp_path):
    inputs = MATH_DATA | {"qwen_teacher": "teacher", "qwen_small": "student"}
    figure1 = run_recipe("figure1", SHORT_VALIDATION, **inputs)
    training = dict.fromkeys(["eval/entropy", "eval/kl", "eval/score"], 2)
    assert count_curves(figure1, "offline").items() >= training.items()

    records = copy_trials(figure1, tmp_path / "figure2", "offline")
    figure2 = run_recipe("figure2", SHORT_VALIDATION, **inputs)
    assert count_curves(figure2, "opd").items() >= (training | {"advantage": 2}).items()
    for figure in figure1, figure2:
        assert count_curves(figure, "generating")["by_position/entropy/held_out"] == 3
        kl = {key[1]: float(x["mean"]) for key, x in read_entries(figure).items() if key[2] == "KL"}
        assert kl.pop("Teacher") == pytest.approx(0, abs=1e-4)
        assert min(kl.values()) > 0.1

    records |= copy_trials(figure1, tmp_path / "ablation", "offline/model=qwen-1.5b/objective=hpd")
    ablation = run_recipe("ablation", SHORT_VALIDATION, **inputs)
    assert count_curves(ablation, "offline").items() >= {"eval/kl": 3, "eval/score": 3}.items()
    assert are_unchanged(records)
    assert len(list_filled_caches(tmp_path)) == 1


@pytest.fixture
def judge_url():
    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            verdict = "[[5]]" if b"earlier_reply" in body else "[[7]]"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_table_3_with_external_scores(run_recipe, judge_url, tmp_path):
    inputs = {"teacher": "teacher", "student": "student", "prompts": "ultrafeedback.jsonl"}
    recipe = run_recipe("table3", f"inputs.judge_url={judge_url}", ALLOW_TRUNCATION, **inputs)
    assert len(list_filled_caches(tmp_path)) == 1
    [(title, layout, trials)] = recipe.tables
    [trial] = trials["HPD"]
    assert (trial.directory / "alpaca_eval/alpaca_eval.json").exists()
    assert (trial.directory / "arena_hard/arena_hard.jsonl").exists()
    (trial.directory / "outside.json").write_text(json.dumps(EXTERNAL_SCORES))
    write_tables(recipe)
    means = [float(read_entries(recipe)[title, "HPD", column]["mean"]) for column in layout.columns]
    assert means == [11, 12, 13, 7, 5]


@pytest.mark.usefixtures("working_sandbox")
@pytest.mark.slow
def test_table_4(run_recipe, tmp_path):
    overrides = [
        ALLOW_TRUNCATION,
        *(omit_models(stage, "deepseek") for stage in ("replies", "offline")),
    ]
    overrides.append(omit_models("references", "deepseek", "deepseek-teacher"))
    run_recipe(
        "table4", *overrides, qwen_teacher="teacher", qwen_student="student", prompts="evol.jsonl"
    )
    assert len(list_filled_caches(tmp_path)) == 1


ALIGNMENT = {"student": "student", "data": "ultrachat.jsonl", "preferences": "pairs.jsonl"}


def build_dpo_overrides(*stages):
    """With one epoch, as in the recipes, DPO's reference model is not cached."""
    settings = "{train: {epochs: 1}, data: {system_prompt: up}}"
    return [f"stages.{stage}={settings}" for stage in stages]


@pytest.mark.slow
def test_table_6(run_recipe, tmp_path):
    run_recipe(
        "table6", *build_dpo_overrides("teacher-dpo", "dpo"), teacher_base="teacher", **ALIGNMENT
    )
    assert len(list_filled_caches(tmp_path)) == 1


@pytest.mark.slow
def test_table_7(run_recipe, tmp_path):
    run_recipe("table7", *build_dpo_overrides("dpo-0", "dpo-1", "dpo-2"), **ALIGNMENT)
    assert len(list_filled_caches(tmp_path)) == 2
