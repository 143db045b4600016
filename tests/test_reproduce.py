"""Recipes: expansion into trials, and running, stopping and skipping trials."""

import gc
import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import chex
import filelock
import jax
import pytest

from jaxdistill.recipes import running
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.recipes.running import reproduce
from jaxdistill.recipes.stage_runs import CompletionRecord
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.utils.errors import Interrupted, UserError
from jaxdistill.utils.files import read_lines, write_text
from tests.builders import drop_timings, list_saved_steps, read_jsonl, read_weights
from tests.processes import finish, start_processes

RECIPES = Path("configs/recipes")
TINY = "configs/examples/tiny-teacher"
RECIPE = """
output_dir: out
inputs: {model: small, data: [a.jsonl], note: plain}
common:
  command: train
  dtype: float32
  data: {train: !input data}
  train: {steps: 3}
stages:
  first:
    student: {model: !input model}
    objective: {name: sft}
    data: {system_prompt: !input note}
  replies: {command: generate, model: !from first, prompts: p.jsonl}
  second:
    student: {model: !input model}
    teacher: {model: !from first}
    data: {train: !from replies}
    train: {epochs: 2}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=RECIPE):
        (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8")
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def build_configs(recipe):
    return {trial.name: trial.build_config() for trial in recipe.trials}


def test_stages_receive_common_settings_and_earlier_artifacts(load):
    first, replies, second = build_configs(load()).values()
    assert (first.output_dir, first.data.train[0].path) == ("out/first", "a.jsonl")
    assert (replies.model, replies.output) == ("out/first/model", "out/replies/replies.jsonl")
    assert (second.teacher.model, second.data.train[0].path) == (replies.model, replies.output)
    assert (first.train.steps, second.train.steps, second.train.epochs) == (3, None, 2)
    assert {first.dtype, replies.dtype, second.dtype} == {"float32"}


def test_overrides_apply_in_order_to_the_recipe_all_stages_or_one_stage(load):
    overrides = "output_dir=007", "inputs.model=1e3", "inputs.data=[b.csv, c.csv]", "seed=4"
    overrides += "train.steps=5", "stages.first.train.steps=6", "top_k=7"
    first, replies, second = build_configs(load(*overrides)).values()
    assert (first.output_dir, first.student.model, len(first.data.train)) == ("007/first", "1e3", 2)
    assert (first.seed, replies.seed, replies.top_k) == (4, 4, 7)
    assert (first.train.steps, second.train.steps) == (6, 5)
    assert build_configs(load("common.train.steps=9"))["second"].train.epochs == 2
    assert list(build_configs(load("stages.second=null"))) == ["first", "replies"]


def test_an_override_merges_into_a_section_that_is_an_input(load):
    text = RECIPE.replace("{model: !input model}", "!input model").replace("small", "{model: m}")
    student = build_configs(load("stages.first.student.init=random", text=text))["first"].student
    assert (student.model, student.init) == ("m", "random")


def test_base_path_is_relative_to_the_file_that_names_it(load, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/run.yaml").write_text("{output_dir: its-own, seed: 3, train: {steps: 8}}")
    with_base = RECIPE.replace("  first:\n", "  first:\n    base: run.yaml\n")
    (tmp_path / "more/parent.yaml").write_text(with_base)
    first = build_configs(load(text="base: more/parent.yaml\ninputs: {model: other}"))["first"]
    assert (first.output_dir, first.student.model) == ("out/first", "other")
    assert (first.seed, first.train.steps) == (3, 8)


@pytest.mark.parametrize(
    "text", ["${inputs.model} $HOME {seed}", r"Note: \boxed{} # x", "!from first", "{from: first}"]
)
def test_text_is_not_interpolated_or_parsed(load, text):
    for key in "inputs.note", "data.system_prompt", "stages.first.data.system_prompt":
        assert build_configs(load(f"{key}={text}"))["first"].data.system_prompt == text
    assert build_configs(load(f"system_prompt={text}"))["replies"].system_prompt == text
    written = RECIPE.replace("plain", json.dumps(text))
    assert build_configs(load(text=written))["first"].data.system_prompt == text


def test_trial_uses_the_matching_trial_of_each_referenced_stage(load):
    grids = "stages.first.grid={objective.name: [sft, kd], seed: [1, 2]}"
    configs = build_configs(load(grids, "stages.second.grid.optimizer.learning_rate=[0.1, 0.2]"))
    assert len(configs) == 4 + 4 + 8
    last = configs["second/objective.name=kd/optimizer.learning_rate=0.2/seed=2"]
    assert last.teacher.model == "out/first/objective.name=kd/seed=2/model"
    assert last.data.train[0].path == "out/replies/objective.name=kd/seed=2/replies.jsonl"
    assert (last.objective.name, last.seed, last.optimizer.learning_rate) == ("hpd", 2, 0.2)


def test_reference_to_one_variant_inherits_the_other_axes():
    configs = build_configs(load_recipe(RECIPES / "mimo.yaml", ["grid.seed=[0, 1]"]))
    assert len(configs) == 2 + 4 + 2
    assert configs["grpo/domain=capitals/seed=1"].reward.name == "exact"
    teachers = configs["mopd/seed=1"].teachers
    assert {name: teacher.model for name, teacher in teachers.items()} == {
        name: f"runs/mimo/grpo/domain={name}/seed=1/model" for name in ("math", "capitals")
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.second.train.step=1"], "stage second: train.step: no such key; did you mean"),
        (["stages.replies.sample=1"], "stage replies: sample: no such key; did you mean samples?"),
        (["stages.first.top_k=1"], "stage first: top_k: no such key"),
        (["sed=1"], "stage first: sed: no such key"),
        (["grid.seed=[0, -1]"], "stage first: grid.seed: "),
        (["grid.train.steps=[1, 0]"], "stage first/train.steps=0: train.steps: should be greater"),
        (["grid.seed=[1, 1]"], "stage first: grid.seed: expected distinct values, got [1, 1]"),
        (["grid.seed=[]"], "stage first: grid.seed: expected [VALUE, ...] or "),
        (["grid.size={big: 1}"], "stage first: grid.size: expected [VALUE, ...] or "),
        (["grid=3"], "stage first: grid: expected values by axis"),
        (["grid.student.model=[a/b]"], "name the variants"),
        (["grid.seed=[0, 1]", "seed=1"], "stage first: seed: the sweep sets this key"),
        (["grid.seed=[0]", "stages.second.grid.seed=[1]"], "seed=1 matches none of replies/seed"),
        (["stages.first.command=fit"], "first: command: expected one of train, generate, evaluate"),
        (["stages.first.output_dir=x"], "stage first: output_dir: the recipe sets this"),
        (["stages.first=null"], "stage replies: model: !from first: no earlier stage"),
        (["stages.first.student={model: !from second}"], "no earlier stage is named"),
        (["stages.second.student={model: !from replies}"], "!from replies: expected a train"),
        (["stages.second.data.train=!from first"], "data.train: !from first: expected a generate"),
        (["stages.second.teacher={model: !from first/a=b}"], "a=b matches none of first"),
        (["lora.rank=2", "export.adapter=true"], "!from first: that stage exports an adapter"),
        (["stages.first.seed=!input sed"], "stage first: seed: !input sed is not one of"),
        (["stages.third.seed=1"], "stages.third: the recipe's stages are [first, replies, second]"),
        (["inputs.modle=x"], "inputs.modle: the recipe's inputs are [model, data, note]"),
        (["stages=3"], "stages: should be a valid dictionary"),
        (["output_dir=s3://b"], "output_dir: must be a local path or a gs:// address"),
    ],
)
def test_invalid_override_error_names_its_stage_and_key(load, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(*overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace("second:", "../second:"), "is not a valid directory name"),
        (RECIPE.replace("common:", "comon:"), "comon: no such key; did you mean common?"),
        (RECIPE + "    base: gone.yaml", "stage second: base: .*gone.yaml: No such file"),
        (RECIPE.replace("!from first,", "!from [first],"), "not valid YAML"),
        ("output_dir: out", "stages: this key is required"),
    ],
)
def test_invalid_recipe_file_is_rejected(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


@pytest.fixture
def executed_trials(monkeypatch):
    """Collect the names of the trials that run."""
    names, run_trial = [], running._run_trial

    def record_trial(trial, *arguments):
        names.append(trial.name)
        run_trial(trial, *arguments)

    monkeypatch.setattr(running, "_run_trial", record_trial)
    return names


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.name=hdp", "objective.name: 'hdp' is not one of"),
        ("reward.name=maths", "reward: "),
        ("objective.name=grpo", "reward.name: objective grpo needs a reward"),
        ("teacher=null", "teacher.model: objective hpd needs a teacher"),
    ],
)
def test_plugins_of_all_stages_are_validated_before_any_trial_runs(
    load, executed_trials, override, message
):
    with pytest.raises(UserError, match=f"stage second: {message}"):
        reproduce(load(f"stages.second.{override}"))
    assert not executed_trials


@pytest.fixture
def load_tiny(load, fixture_directory, tmp_path):
    inputs = (
        f"inputs.model={fixture_directory}/rollout_model",
        f"inputs.data=[{fixture_directory}/train.jsonl]",
    )
    settings = (
        f"prompts={fixture_directory}/train.jsonl",
        "max_new_tokens=8",
        "data.allow_truncation=true",
    )
    settings += "train={steps: 2, batch_size: 4}", "teacher=null", "objective.name=sft"
    settings += ("stages.second.student={model: !from first}",)
    return lambda *overrides: load(f"output_dir={tmp_path}/out", *inputs, *settings, *overrides)


def test_finished_trials_are_skipped_unless_out_of_date(
    load_tiny, executed_trials, tmp_path, capsys
):
    reproduce(load_tiny(), dry_run=True)
    assert "[3/3] second: train, from replies, first\n" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    reproduce(load_tiny("stages.second=null"))
    reproduce(load_tiny())

    moved = shutil.copytree(tmp_path / "out", tmp_path / "moved")
    reproduce(load_tiny(f"output_dir={moved}", "train.log_every=9", "cache_gib=1"))
    reproduce(load_tiny("data.allow_truncation=false"))
    with pytest.raises(UserError, match=r"(?s)stage second: .*train.steps is 5, expected 2"):
        reproduce(load_tiny("stages.second.train.steps=5"))
    with pytest.raises(UserError, match=r"(?s)stage replies: .*prompts is .b.txt., expected "):
        reproduce(load_tiny("prompts=b.txt"))
    with pytest.raises(UserError, match=r"(?s)stage first: .*export is .*bfloat16.*, expected "):
        reproduce(load_tiny("export.dtype=bfloat16"))
    shutil.rmtree(moved / "replies")
    stale = r"(?s)stage second: .*its dependency replies is new, was deleted or has run again"
    with pytest.raises(UserError, match=stale):
        reproduce(load_tiny(f"output_dir={moved}"))
    reproduce(load_tiny(f"output_dir={moved}", "stages.second=null"))
    with pytest.raises(UserError, match=stale):
        reproduce(load_tiny(f"output_dir={moved}"))
    assert executed_trials == ["first", "replies", "second", "replies"]


def test_artifacts_in_a_bucket_are_inputs_of_later_stages(
    load_tiny, executed_trials, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(running.files, "get_cache_directory", lambda: tmp_path / "cache")
    for output_dir in "gs://b/out", "gs://b/out", "out":
        reproduce(load_tiny(f"output_dir={output_dir}"))
    assert executed_trials == ["first", "replies", "second"] * 2
    chex.assert_trees_all_equal(*(read_weights(x / "out/second/model") for x in (bucket, tmp_path)))


def test_trial_frees_its_device_memory(load_tiny):
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    reproduce(
        load_tiny(
            "stages.second={objective: {name: opd}, teacher: {model: !from first}}",
            "rollout.max_new_tokens=4",
        )
    )
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 1000


def test_best_value_is_selected_per_objective_on_validation_data(load, fixture_directory, tmp_path):
    text = f"""
    output_dir: {tmp_path}/out
    common: {{command: train, base: {fixture_directory}/config.yaml, train: {{steps: 3}}}}
    stages:
      tune: {{grid: {{objective.name: [sft], optimizer.learning_rate: [1.0e-6, 0.01, 10.0]}}}}
      final:
        optimizer: {{learning_rate: !best tune}}
        grid: {{objective.name: [sft], seed: [1]}}
    """
    reproduce(recipe := load(text=text))
    *candidates, final = recipe.trials
    kls = [read_lines(trial.directory / "metrics.jsonl")[-1]["eval/kl"] for trial in candidates]
    assert kls[1] == min(kls)
    assert final.name == "final/objective.name=sft/seed=1"
    assert "learning_rate: 0.01\n" in (final.directory / "config.yaml").read_text()
    with pytest.raises(UserError, match=r"(?s)stage final.*dependency .*rate=0.02 is new"):
        reproduce(load("stages.tune.grid.optimizer.learning_rate=[0.01, 0.02]", text=text))
    with pytest.raises(UserError, match="train stage that has validation data and sweeps seed"):
        load("stages.final={seed: !best tune, grid: {seed: null}}", text=text)
    with pytest.raises(
        UserError, match=r"also sweeps objective\.name; add it to this stage's grid"
    ):
        load("stages.final.grid.objective.name=null", text=text)


def test_several_settings_are_selected_jointly_by_mean_over_seeds(load, tmp_path):
    text = f"""
    output_dir: {tmp_path}
    common: {{command: train, student: {{model: m}}, data: {{train: a, eval: b}}}}
    stages:
      tune: {{grid: {{train.steps: [1, 2], train.batch_size: [3, 4], seed: [0, 1]}}}}
      final: {{train: {{steps: !best tune, batch_size: !best tune}}}}
    """
    *candidates, final = load(text=text).trials
    for trial, score in zip(candidates, [9, 0, 1, 1, 5, 6, None, 8], strict=True):
        record = CompletionRecord(time="", config={}, sources={}, selection_score=score, devices=1)
        write_text(trial.record_file, record.model_dump_json())
    assert (final.build_config().train.steps, final.build_config().train.batch_size) == (2, 3)


def test_finished_evaluation_is_out_of_date_if_its_benchmarks_change(load, tmp_path):
    text = f"{{output_dir: {tmp_path}, stages: {{s: {{command: evaluate, model: m}}}}}}"
    [trial] = load("benchmarks=[gsm8k]", text=text).trials
    record = CompletionRecord(
        time="", config=trial.dump_portable_config(), sources={}, selection_score=None, devices=1
    )
    write_text(trial.record_file, record.model_dump_json())
    assert trial.is_finished()
    with pytest.raises(UserError, match=r"benchmarks\.amc"):
        load("benchmarks=[gsm8k, amc]", text=text).trials[0].is_finished()


def test_signal_during_the_last_checkpoint_of_a_trial_stops_the_recipe(
    load_tiny, executed_trials, monkeypatch
):
    monkeypatch.setattr(CheckpointManager, "wait", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        reproduce(load_tiny())
    assert executed_trials == ["first"]


def build_tiny_overrides(recipe, output_dir):
    inputs = re.findall(r"^  (\w+): HuggingFaceTB/", recipe.read_text(), re.MULTILINE)
    return [f"output_dir={output_dir}", *(f"inputs.{name}={TINY}" for name in inputs)]


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_shipped_recipes_run_on_their_own_data(recipe, executed_trials, tmp_path):
    reproduce(
        loaded := load_recipe(recipe, [*build_tiny_overrides(recipe, tmp_path), "train.steps=2"])
    )
    trials = loaded.trials
    assert all(trial.artifact.exists() and trial.is_finished() for trial in trials)
    assert trials[-1].sources
    assert read_lines(trials[-1].directory / "metrics.jsonl")[-1]["step"] == 2


@pytest.fixture
def start(tmp_path):
    with start_processes("-m", "jaxdistill.reproduce", XDG_CACHE_HOME=str(tmp_path)) as start:
        yield start


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, finish(process)
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_mimo_resumes_after_kills_and_signals_and_matches_an_uninterrupted_run(start, tmp_path):
    recipe, steps = RECIPES / "mimo.yaml", 40
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    settings = f"train={{steps: {steps}, batch_size: 2}}", "checkpoint.every=10"
    settings += "rollout.max_new_tokens=8", "stages.grpo.reward.name=tests.custom_rewards:short"

    def run(directory):
        return start(recipe, *build_tiny_overrides(recipe, directory), *settings)

    def read_last_step(trial):
        return max((x["step"] for x in read_lines(resumed / trial / "metrics.jsonl")), default=0)

    finish(run(uninterrupted))
    math, capitals = "grpo/domain=math", "grpo/domain=capitals"

    wait_until((resumed / "sft/finished.json").exists, process := run(resumed))
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not read_last_step(math)

    wait_until(
        lambda: read_last_step(math) > 10 and list_saved_steps(resumed / math),
        process := run(resumed),
    )
    process.kill()
    assert "sft: finished" in finish(process, -signal.SIGKILL)
    assert read_last_step(math) < steps
    filelock.FileLock(resumed / math / ".lock").acquire(blocking=False).lock.release()

    wait_until(lambda: read_last_step(capitals), process := run(resumed))
    process.send_signal(signal.SIGINT)
    assert "Resuming after step" in finish(process, 130)
    assert list_saved_steps(resumed / capitals)[-1] == read_last_step(capitals) < steps

    wait_until(lambda: read_last_step("mopd"), process := run(resumed))
    process.terminate()
    assert "Stopping at step" in finish(process, 143)
    assert list_saved_steps(resumed / "mopd")[-1] == read_last_step("mopd") < steps

    finish(run(resumed))
    assert "image/svg+xml" in (resumed / "mopd/report.html").read_text()
    for trial in "sft", math, capitals, "mopd":
        logs = [
            drop_timings(read_lines(x / trial / "metrics.jsonl")) for x in (resumed, uninterrupted)
        ]
        assert logs[0] == logs[1]
        assert any(line.get("grad_norm") for line in logs[0])
        chex.assert_trees_all_equal(
            *(read_weights(x / trial / "model") for x in (resumed, uninterrupted))
        )


@pytest.mark.slow
def test_two_hosts_run_all_stages(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from tests.host import keep_gloo_on_loopback\nkeep_gloo_on_loopback()"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cluster = f"coordinator: '127.0.0.1:{listener.getsockname()[1]}', num_processes: 2"
    recipe, out = RECIPES / "teacher-data.yaml", tmp_path / "out"
    command = recipe, *build_tiny_overrides(recipe, out), "train.steps=2", "max_new_tokens=8"
    path = f"{tmp_path}{os.pathsep}{Path.cwd()}"
    hosts = [
        start(*command, f"distributed={{{cluster}, process_id: {host}}}", PYTHONPATH=path)
        for host in range(2)
    ]
    first, _ = map(finish, hosts)
    assert "2 x cpu in 2 processes" in first
    prompts = read_jsonl(Path("configs/examples/prompts.jsonl"))
    assert len(read_jsonl(out / "replies/replies.jsonl")) == len(prompts)
    assert (out / "report.html").exists()
    assert all(trial.is_finished() for trial in load_recipe(recipe, command[1:]).trials)


def test_failing_trial_ends_the_recipe_with_its_message_and_exit_status(start, tmp_path):
    command = RECIPES / "teacher-data.yaml", f"output_dir={tmp_path}/out"
    output = finish(start(*command, f"inputs.teacher={tmp_path}"), status=1)
    assert re.search(r"error: stage replies: .* has no config.json", output)
    assert "sft" not in output


def test_help_and_config_errors_do_not_import_jax(start):
    mistake = RECIPES / "mimo.yaml", "--dry-run", "stages.mopd.sed=1"
    message = "error: stage mopd: sed: no such key; did you mean seed?\n"
    assert finish(start(*mistake), status=1) == message
    for arguments, status in (["--help"], 0), (mistake, 1):
        output = finish(start(*arguments, PYTHONPROFILEIMPORTTIME="1"), status)
        assert re.search(r"\| +pydantic$", output, re.MULTILINE)
        assert not re.search(r"\| +jax$", output, re.MULTILINE)
