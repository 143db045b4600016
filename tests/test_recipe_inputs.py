"""All trials of a recipe read the same inputs, even when added to a stored recipe's output."""

import datetime
import shutil
from pathlib import Path

import pytest

from jaxdistill import api
from jaxdistill.recipes.input_files import InputFiles
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.recipes.shared_inputs import SharedInputs
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import DATA_VERSION, get_default_inputs
from jaxdistill.storage.results import Scores
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_json, read_lines
from tests.builders import DATE

STORED_RECIPE = Path(__file__).parent / "data/stored_recipe"
TWO_SEEDS = "grid.seed=[0, 1]"


@pytest.fixture(autouse=True)
def _copy_stored_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_RECIPE, tmp_path / "copy"))
    monkeypatch.setattr("jaxdistill.recipes.running.write_report", lambda *_: None)


def run_recipe(*overrides, dry_run=False):
    api.reproduce(load_recipe("recipe.yaml", overrides), dry_run)


def edit_file(name):
    Path(name).write_text(Path(name).read_text().replace("red", "blue"))


def read_record(seed):
    return RunDirectory(Path(f"out/student/seed={seed}")).read_record()


def test_stored_recipe_adds_a_seed_on_the_same_tokens_without_retraining():
    records = {file: file.read_bytes() for file in Path("out").rglob("finished.json")}
    run_recipe(TWO_SEEDS)
    assert len(records) == 3
    assert all(file.read_bytes() == content for file, content in records.items())
    assert read_record(1).resolved_inputs.date == DATE
    assert read_record(1).fingerprints == read_record(0).fingerprints
    settings = [Path(f"out/scores/seed={seed}/mine/replies.settings.json") for seed in (0, 1)]
    assert len({read_lines(file)[0]["prompts"] for file in settings}) == 1
    assert "| Student | 2 |" in Path("out/table.md").read_text()


def test_stored_recipe_scores_new_models_on_the_prompts_of_its_stored_models():
    shutil.rmtree("out/student")
    run_recipe("stages.student.data.system_prompt=up", "stages.scores=null")
    assert "'up'" not in Path("out/student/seed=0/model/chat_template.jinja").read_text()
    export = api.export("out/student/seed=0")
    assert "'up'" in (export / "chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("file", "stage"),
    [("prompts.jsonl", "replies"), ("train.jsonl", "student"), ("test.jsonl", "student")],
)
def test_edited_data_of_a_stored_recipe_is_rejected_when_a_seed_is_added(file, stage):
    edit_file(file)
    with pytest.raises(UserError, match=f"{file} was modified after out/{stage}/seed=0 ran"):
        run_recipe(f"stages.{stage}.{TWO_SEEDS}")
    assert not Path(f"out/{stage}/seed=1").exists()


def test_edited_benchmark_of_a_stored_recipe_is_rejected_when_a_seed_is_added():
    run_recipe(f"stages.student.{TWO_SEEDS}", "stages.scores=null")
    record = Path("out/student/seed=1/finished.json")
    record.write_text(record.read_text().replace("input_digests", "unknown_key"))
    edit_file("test.jsonl")
    with pytest.raises(UserError, match=r"test\.jsonl was modified after out/scores/seed=0 ran"):
        run_recipe(f"stages.student.{TWO_SEEDS}")


def test_edited_data_is_rejected_before_any_trial_starts():
    shutil.rmtree("out")
    run_recipe()
    original = Path("train.jsonl").read_bytes()
    edit_file("train.jsonl")
    for overrides in [TWO_SEEDS], []:
        with pytest.raises(UserError, match=r"train\.jsonl was modified after out/student/seed=0"):
            run_recipe(*overrides)
    assert not Path("out/replies/seed=1").exists()
    Path("train.jsonl").write_bytes(original)
    run_recipe(TWO_SEEDS, dry_run=True)
    Path("train.jsonl").unlink()  # the tables need no data
    run_recipe()


@pytest.mark.parametrize(
    ("override", "file", "message"),
    [
        ("seed=0", "test.jsonl", "test.jsonl was modified"),
        ("seed=0", "base/model.safetensors", "base/model.safetensors was modified"),
        ("seed=0", "base/chat_template.jinja", "base/chat_template.jinja was modified"),
        ("data.train=train*.jsonl", "train2.jsonl", "train2.jsonl was added"),
        ("data.chat_template=base/chat_template.jinja", "base/chat_template.jinja", "modified"),
        ("data.train=!from replies", "out/replies/seed=0/replies.jsonl", "replies.jsonl .* modif"),
    ],
)
def test_every_kind_of_input_file_is_compared(override, file, message):
    trial = load_recipe("recipe.yaml", [f"stages.student.{override}"]).trials[1]
    input_files = InputFiles()
    input_files.add_finished(trial, input_files.check_unchanged(trial))
    Path("base/scores.json").write_text("{}")
    input_files.check_unchanged(trial)
    with Path(file).open("a") as stream:
        stream.write("\n")
    with pytest.raises(UserError, match=message):
        input_files.check_unchanged(trial)


def test_new_trials_use_the_date_and_hub_commits_of_existing_trials(monkeypatch):
    record = read_record(0)
    record.resolved_inputs.commits["dataset:org/set@main"] = "old"
    Path("out/student/seed=0/run.json").write_text(record.model_dump_json())
    shutil.rmtree("out/scores")
    monkeypatch.setattr(hub, "resolve_revision", lambda *_: "new")
    trials = load_recipe("recipe.yaml", ["grid.seed=[7]"]).trials
    shared_inputs = SharedInputs(trials)
    for trial, data_version in zip(trials, [1, 1, DATA_VERSION], strict=True):
        with shared_inputs.apply_to(trial):
            inputs = get_default_inputs()
        assert (inputs.date, inputs.data_version, inputs.model_version) == (DATE, data_version, 1)
        assert inputs.resolve_commit("dataset", "org/set", None) == "old"
    assert get_default_inputs().date == datetime.date.today()


def test_a_stored_evaluation_keeps_the_completions_of_its_duplicate_rows(script):
    requests, output = script(lambda *_: "red"), Path("out/scores/seed=0")
    assert read_json(output / "scores.json", Scores).benchmarks["mine"].problems == 6
    config = load_recipe("recipe.yaml").trials[-1].build_config()
    scores = api.evaluate(config).benchmarks["mine"]
    assert (scores.problems, scores.merged_rows, scores.samples, requests) == (2, 4, 3, [])
    assert len(read_lines(output / "mine/checks.jsonl")) == 6

    responses_file = output / "mine/replies.jsonl"
    lines = responses_file.read_text().splitlines(keepends=True)
    responses_file.write_text("".join(line for line in lines if '"problem": 3' not in line))
    assert api.evaluate(config).benchmarks["mine"].metrics["score"].value == 0
    assert [messages[-1].content for messages in requests] == ["one"]
