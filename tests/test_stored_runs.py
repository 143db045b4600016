"""Run directories from earlier releases must stay readable.

If a test fails, fix the code, never the stored directory. An incompatible change must increment
`FORMAT_VERSION`, keep `RunDirectory` able to read the older format, and store a run in the new
format with `python -m tests.store_run`.
"""

import json
import re
import shutil
from pathlib import Path

import chex
import pytest
import safetensors.numpy

from jaxdistill import api
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.run_directory import FORMAT_VERSION
from jaxdistill.training.preparation import prepare_training
from tests.builders import drop_timings, make_job, read_jsonl, read_weights, write_jsonl
from tests.store_run import STORED_RUNS


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_run_reports_exports_and_resumes_to_its_recorded_result(
    version, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED_RUNS / f"format-{version}", tmp_path / "copy"))
    api.write_report(["run"], "report.html")
    assert "<svg" in Path("report.html").read_text(encoding="utf-8")
    step_2_weights = read_weights(api.export("run"))

    result = api.train(api.load_config("run/config.yaml"))
    output = capsys.readouterr().out
    assert "Resuming after step 2 of 4" in output
    assert "(n = 2)" in output
    assert [line.get("eval/examples") for line in result.metrics if "eval/nll" in line][-1] == 2
    api.write_report(["run"], "report.html")
    assert "Validation NLL (n = 2)" in Path("report.html").read_text(encoding="utf-8")
    lines = zip(drop_timings(result.metrics), read_jsonl(Path("final_metrics.jsonl")), strict=True)
    for line, recorded in lines:  # a later release may log more
        assert {key: line[key] for key in recorded} == pytest.approx(recorded, rel=1e-3, abs=1e-5)
    final_weights = safetensors.numpy.load_file("final_weights.safetensors")
    chex.assert_trees_all_close(read_weights(result.model_dir), final_weights, atol=2e-4)
    assert (
        1e-3
        < abs(step_2_weights["model.norm.weight"] - final_weights["model.norm.weight"]).max()
        < 0.02
    )


@pytest.fixture
def version_1_directory(tmp_path, monkeypatch):
    """Jobs stored under data version 1, on rows that version 2 parses differently or rejects."""
    directory = shutil.copytree(STORED_RUNS / "data-version-1", tmp_path / "copy")
    shutil.copytree(STORED_RUNS / "format-1/base", directory / "base")
    monkeypatch.chdir(directory)


def test_data_version_1_run_resumes_with_its_original_parsing(version_1_directory, capsys):
    assert read_weights(api.export("run"))
    result = api.train(api.load_config("run/config.yaml"))
    output = capsys.readouterr().out
    assert "Resuming after step 2 of 4" in output
    assert "data_version 1" in output
    lines = zip(result.metrics, read_jsonl(Path("final_metrics.jsonl")), strict=True)
    for line, recorded in lines:
        assert {key: line[key] for key in recorded} == pytest.approx(recorded, rel=1e-3, abs=1e-5)
    with pytest.raises(api.UserError, match="key 'prompt' more than once"):
        api.train(api.load_config("run/config.yaml", ["output_dir=new"]))


def test_finished_run_without_logged_counts_prints_them(version_1_directory, capsys):
    shutil.copytree(api.export("run"), "run/model")
    api.train(api.load_config("run/config.yaml"))
    output = capsys.readouterr().out
    assert "has already finished" in output
    assert re.search(r"NLL +5\.7189 +5\.7002 +\(n = 4\)", output)


def test_data_version_1_run_rejects_edited_data(version_1_directory):
    path = Path("rows.jsonl")
    path.write_text(path.read_text().replace('"dog"', '"cat"'))
    with pytest.raises(api.UserError, match=r"fingerprint of data\.train is "):
        api.train(api.load_config("run/config.yaml"))


def test_data_version_1_run_scores_0_on_a_row_that_a_new_run_rejects(configure, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "one", "answer": "unknown"}])
    config = configure(
        f"data={{train: {path}, eval: null}}",
        "objective.name=grpo",
        "reward.name=choice",
    )
    with pytest.raises(api.UserError, match=r"rows\.jsonl, line 1: expected an option"):
        make_job(config)
    job = prepare_training(
        config, Hardware.detect(), ResolvedInputs(data_version=1), lambda _: None
    )
    assert [job.environment.rewards[None]("B", answer, {}) for answer in ("unknown", "B")] == [0, 1]


def test_data_version_1_run_keeps_its_multiple_choice_problems(configure, tmp_path):
    rows = [
        {"question": "one", "choices": ["C", "O", "N"], "answer": "C"},
        {"question": "two", "A": "red", "B": "blue", "C": "", "D": "cat", "answer": 1},
        {"question": "up", "Correct Answer": "dog", "Incorrect Answer 1": "cat"},
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    config = configure(f"validation.rows={{data: {path}, kind: choice}}")
    job = prepare_training(
        config, Hardware.detect(), ResolvedInputs(data_version=1), lambda _: None
    )
    # As the release that wrote data version 1 recorded it.
    assert job.compute_fingerprints()["validation.rows"] == "9fef3bfde3fc3eb1"


def test_data_version_1_generation_resumes(version_1_directory):
    path = Path("generated.jsonl")
    expected = path.read_bytes()
    path.write_bytes(expected.splitlines(keepends=True)[0])
    settings = {"model": "base", "prompts": "prompts.csv", "max_new_tokens": 3}
    assert api.generate(api.GenerationConfig(**settings, output=path.name)).replies == 1
    assert path.read_bytes() == expected


def test_run_from_a_newer_release_is_rejected(tmp_path):
    record = json.loads((STORED_RUNS / "format-1/run/run.json").read_bytes())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(api.UserError, match="from a newer jaxdistill"):
        api.export(tmp_path)
