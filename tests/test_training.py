"""End-to-end training runs in the test process."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys

import chex
import filelock
import huggingface_hub
import jax
import numpy as np
import pytest
from tensorboardX.proto import event_pb2

from jaxdistill.config import load_config
from jaxdistill.inference import Completion
from jaxdistill.storage.metrics import MetricsLog
from jaxdistill.storage.resolved_inputs import ResolvedInputs, use_default_inputs
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.training import export, train
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import open_for_append, read_lines
from tests import builders, custom_objectives
from tests.builders import drop_timings, list_saved_steps, read_weights, rewind

SAVE_ALL = "checkpoint={every: 1, keep: 8}"


@pytest.fixture(scope="module")
def uninterrupted_run(fixture_directory, tmp_path_factory):
    """The directory of a finished run: two epochs of four steps, with every step saved."""
    run_dir = tmp_path_factory.mktemp("uninterrupted")
    train(builders.configure(fixture_directory, run_dir, SAVE_ALL))
    return run_dir


@pytest.fixture
def run_dir(uninterrupted_run, tmp_path):
    return shutil.copytree(uninterrupted_run, tmp_path / "run")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextlib.contextmanager
def limit_file_size(size):
    """Simulate a full disk, without root privileges."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def read_tensorboard_scalars(run_dir, tag):
    for file in (run_dir / "tensorboard").iterdir():
        records = file.read_bytes()
        while records:
            size = int.from_bytes(records[:8], "little")
            event = event_pb2.Event.FromString(records[12 : 12 + size])
            yield from (
                (event.step, value.simple_value)
                for value in event.summary.value
                if value.tag == tag
            )
            records = records[16 + size :]


def test_run_lowers_validation_kl_and_logs_metrics(uninterrupted_run, configure):
    lines = read_lines(uninterrupted_run / "metrics.jsonl")
    evaluations = [line for line in lines if "eval/kl" in line]
    steps = [line for line in lines if "loss" in line]
    assert [line["step"] for line in evaluations] == [0, 4, 8]
    assert evaluations[-1]["eval/kl"] < evaluations[0]["eval/kl"]
    assert [line["step"] for line in steps] == list(range(1, 9))
    assert all(0 <= line["compile_seconds"] < line["step_seconds"] for line in steps)
    assert [line["compile_seconds"] > 0 for line in steps] == [True] + [False] * 7

    word_count = sum(len(row["response"].split()) for row in builders.make_echo_rows(20))
    totals = {key: sum(line[key] for line in steps[:4]) for key in steps[0]}
    assert (totals["examples"], totals["target_tokens"]) == (20, word_count + 20)
    assert totals["tokens"] == 2 * word_count + 20 * 9
    assert load_config(uninterrupted_run / "config.yaml") == configure(
        SAVE_ALL, f"output_dir={uninterrupted_run}"
    )


@pytest.mark.parametrize("step", [3, 4], ids=["mid-epoch", "between-epochs"])
def test_resumed_run_matches_uninterrupted_run_bit_for_bit(
    configure, uninterrupted_run, run_dir, step
):
    rewind(run_dir, step)
    with (run_dir / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    result = train(configure())
    expected = read_lines(uninterrupted_run / "metrics.jsonl")
    assert drop_timings(result.metrics) == drop_timings(expected)
    chex.assert_trees_all_equal(
        read_weights(result.model_dir), read_weights(uninterrupted_run / "model")
    )
    losses = [(line["step"], np.float32(line["loss"])) for line in expected if "loss" in line]
    assert list(read_tensorboard_scalars(run_dir, "loss")) == losses


def test_finished_run_is_unchanged_even_without_checkpoints(configure, run_dir, capsys):
    shutil.rmtree(run_dir / "checkpoints")
    (run_dir / "model/README.md").write_text("A model card.")
    before = read_files(run_dir / "model"), read_lines(run_dir / "metrics.jsonl")
    result = train(configure())
    assert (read_files(result.model_dir), result.metrics) == before
    assert "has already finished" in capsys.readouterr().out


def test_changed_config_is_rejected_with_its_keys_and_writes_nothing(configure, run_dir):
    before = read_files(run_dir)
    with pytest.raises(UserError, match="output_dir: cannot resume") as error:
        train(configure("seed=1", "objective.name=sft", "train.log_every=2"))
    assert str(error.value).splitlines()[1:-1] == [
        "  seed is 1, expected 0",
        '  objective.name is "sft", expected "hpd"',
    ]
    assert read_files(run_dir) == before


def test_non_empty_or_locked_output_directory_is_rejected(configure, run_dir, tmp_path):
    with pytest.raises(UserError, match="neither empty nor a run"):
        train(configure(f"output_dir={tmp_path}"))
    with filelock.FileLock(run_dir / ".lock"), pytest.raises(UserError, match="another process"):
        train(configure())


def test_full_disk_during_save_prints_one_line_and_keeps_older_checkpoints(
    configure, uninterrupted_run, run_dir, tmp_path
):
    rewind(run_dir, 7)
    before = read_files(run_dir / "checkpoints")
    command = [sys.executable, "-m", "jaxdistill.train", run_dir / "config.yaml"]
    command += [f"output_dir={run_dir}", "checkpoint.keep=1"]
    environment = builders.make_offline_environment(tmp_path) | {
        "JAX_ENABLE_COMPILATION_CACHE": "false"
    }
    with limit_file_size(40_000):  # smaller than the embedding
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    message = f"error: cannot write {run_dir}/checkpoints: File too large. Previously saved"
    assert process.stderr.splitlines()[-1].startswith(message)
    assert before.items() <= read_files(run_dir / "checkpoints").items()
    result = train(configure())
    chex.assert_trees_all_equal(
        read_weights(result.model_dir), read_weights(uninterrupted_run / "model")
    )
    assert not list(run_dir.glob("checkpoints/*tmp*"))


def test_full_disk_during_append_names_the_file_and_drops_the_partial_line(tmp_path):
    file = tmp_path / "replies.jsonl"
    with (
        limit_file_size(10),
        pytest.raises(OSError, match=r"write \S+/replies.jsonl: File too large"),
        open_for_append(file) as append,
    ):
        append(b"whole\n")
        append(b"cut short\n")
    with open_for_append(file) as append:
        append(b"next\n")
    assert file.read_bytes() == b"whole\nnext\n"


def test_full_disk_during_export_or_logging_names_the_file_and_corrupts_nothing(run_dir):
    before = read_files(run_dir)
    for size in 2_000, 40_000:  # smaller than the tokenizer, then than the weights
        with (
            limit_file_size(size),
            pytest.raises(OSError, match=r"write \S+/run/model-8: File too"),
        ):
            export(run_dir)
    assert read_files(run_dir) == before

    lines = read_lines(run_dir / "metrics.jsonl")
    with (
        limit_file_size(40_000),
        pytest.raises(OSError, match=r"write \S+/run/metrics.jsonl: File too large"),
        contextlib.closing(MetricsLog(RunDirectory(run_dir), 8)) as log,
    ):
        for step in range(9, 9999):
            log.write(step, {"loss": 1.0})
    assert read_lines(run_dir / "metrics.jsonl")[: len(lines)] == lines


# Orbax abandons its other reads when one fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_corrupt_checkpoint_is_reported_and_kept_and_the_previous_one_resumes(
    configure, uninterrupted_run, run_dir, tmp_path
):
    rewind(run_dir, 7)
    newest, log = run_dir / "checkpoints/7", run_dir / "metrics.jsonl"
    largest = max(newest.glob("student/*/d/*"), key=lambda file: file.stat().st_size)
    index = newest / "optimizer/manifest.ocdbt"
    for corrupt in (
        lambda: os.truncate(largest, 100),
        largest.unlink,
        lambda: largest.write_bytes((old := largest.read_bytes())[:2000] + b"flip" + old[2004:]),
        lambda: index.write_bytes(index.read_bytes()[:40] + b"flip" + index.read_bytes()[44:]),
        lambda: shutil.rmtree(newest / "optimizer"),
    ):
        shutil.copytree(uninterrupted_run / "checkpoints/7", newest, dirs_exist_ok=True)
        corrupt()
        before = read_files(run_dir / "checkpoints"), read_lines(log)
        with pytest.raises(UserError, match=r"cannot read \S+/checkpoints/7\. .* from step 6\."):
            train(configure("checkpoint.keep=1"))
        assert (read_files(run_dir / "checkpoints"), read_lines(log)) == before
    newest.rename(tmp_path / "corrupt")
    result = train(configure())
    chex.assert_trees_all_equal(
        read_weights(result.model_dir), read_weights(uninterrupted_run / "model")
    )


def test_checkpoint_with_missing_rollouts_raises_instead_of_resampling(configure, run_dir, mesh):
    completion = Completion(
        0, 0, np.ones(2, np.int32), np.zeros(2, np.float32), np.ones(2, bool), "stop"
    )
    directory = run_dir / "checkpoints"
    with contextlib.closing(CheckpointManager.for_writing(directory, 9)) as checkpoints:
        state = checkpoints.restore(8, builders.make_job(configure()).train_step.abstract_state)
        checkpoints.save(9, state, [completion], None)
    shutil.rmtree(directory / "9/rollouts")
    with contextlib.closing(CheckpointManager.for_reading(directory)) as checkpoints:
        assert checkpoints.restore_rollouts(8, (1,)) == []
        with pytest.raises(UserError, match=r"cannot read \S+/checkpoints/9"):
            checkpoints.restore_rollouts(9, (1,))


def test_resume_keeps_date_and_revision_and_rejects_changed_files(
    configure, fixture_directory, tmp_path, monkeypatch, capsys
):
    dated_tokenizer = builders.make_tokenizer("{{ strftime_now('%Y') }}" + builders.CHATML)
    commits = [
        builders.write_model(tmp_path / str(seed), dated_tokenizer, seed) for seed in range(2)
    ]
    head = iter(map(str, commits))
    monkeypatch.setattr(
        huggingface_hub,
        "resolve_revision",
        lambda *_, **__: huggingface_hub.ResolvedRevision(resolved=next(head)),
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, revision, **__: revision)
    data = shutil.copy(fixture_directory / "train.jsonl", tmp_path)
    student = shutil.copytree(fixture_directory / "student", tmp_path / "student")
    models = "teacher.model=someone/model", f"student.model={student}"
    config = configure(*models, f"data.train={data}", "train.steps=2", SAVE_ALL)
    with use_default_inputs(ResolvedInputs(date=builders.DATE)):
        first = train(config)
    rewind(tmp_path / "run", 1)
    assert drop_timings(train(config).metrics) == drop_timings(first.metrics)
    assert capsys.readouterr().out.count("2020<|im_start|>") == 2

    builders.write_jsonl(tmp_path / "train.jsonl", builders.make_echo_rows(20, seed=1))
    builders.change_one_weight(student)
    message = r"fingerprint of data\.train is .*\n.*fingerprint of student\.model is "
    with pytest.raises(UserError, match=message):
        train(config)


def test_latest_and_best_checkpoints_are_kept_and_exportable(
    configure, fixture_directory, tmp_path
):
    # Validation responses that differ from the training data score best at an early step.
    eval_file = builders.write_jsonl(
        tmp_path / "odd.jsonl", [{"prompt": "up", "response": "#$%&" * 4}]
    )
    settings = "objective.name=sft", "teacher=null", f"data.eval={eval_file}", "train.eval_every=1"
    checkpoint_settings = "checkpoint={every: 3, keep: 2}", "export.checkpoint=best"
    result = train(
        configure(*settings, *checkpoint_settings, f"student.tokenizer={fixture_directory}/teacher")
    )
    scores = {line["step"]: line["eval/nll"] for line in result.metrics[1:] if "eval/nll" in line}
    best, run_dir = min(scores, key=scores.get), tmp_path / "run"
    assert best < 6
    assert list_saved_steps(run_dir) == [best, 6, 8]
    assert export(run_dir, "best") == run_dir / f"model-{best}"
    chex.assert_trees_all_equal(
        *(read_weights(run_dir / name) for name in ("model", f"model-{best}"))
    )

    bfloat16_weights = read_weights(export(run_dir, output=tmp_path / "last", dtype="bfloat16"))
    float32_weights = read_weights(export(run_dir, 8))
    assert not np.array_equal(
        *(
            weights["model.norm.weight"]
            for weights in (float32_weights, read_weights(run_dir / "model"))
        )
    )
    chex.assert_trees_all_equal(
        bfloat16_weights,
        {name: value.astype("bfloat16") for name, value in float32_weights.items()},
    )
    with pytest.raises(UserError, match="already exists"):
        export(run_dir, 8)
    with pytest.raises(UserError, match=rf"one of \[{best}, 6, 8\]"):
        export(run_dir, 7)


def test_run_saves_on_a_timer(configure, run_dir):
    rewind(run_dir, 5)
    train(configure("checkpoint={every_minutes: 1e-9, keep: 8}"))
    assert list_saved_steps(run_dir) == list(range(1, 9))


def test_base_student_exports_with_teacher_template_and_end_token(uninterrupted_run):
    model = uninterrupted_run / "model"
    assert (model / "chat_template.jinja").read_text() == builders.CHATML
    assert json.loads((model / "generation_config.json").read_text())["eos_token_id"] == [2, 0]
    assert json.loads((model / "tokenizer_config.json").read_text())["eos_token"] == "<|im_end|>"
    assert len({file.stat().st_mode for file in model.iterdir()}) == 1


def test_non_finite_step_is_skipped_and_three_consecutive_ones_stop_the_run(configure, tmp_path):
    assert builders.make_tokenizer().encode("!") == [custom_objectives.POISON]
    responses = ["up", "!", "cat", "!", "!", "!", "dog"]
    data = builders.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "up", "output": text} for text in responses]
    )
    config = configure(
        "objective.name=tests.custom_objectives:poisoned_sft",
        f"data={{train: {data}, shuffle: false}}",
        "train={batch_size: 1, eval_every: 1}",
        "checkpoint={every: 2, keep: 8}",
    )
    with pytest.raises(UserError, match=r"not finite in 3 consecutive step\(s\), up to step 6"):
        train(config)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines if line.get("loss", 0) is None] == [2, 4, 5, 6]
    nll = [line["eval/nll"] for line in lines if "eval/nll" in line]
    assert nll[0] != nll[1] == nll[2] != nll[3] == nll[4] == nll[5]
    assert list_saved_steps(tmp_path / "run") == [1, 3]


def test_non_finite_weights_are_neither_saved_nor_exported(configure, tmp_path):
    with pytest.raises(UserError, match="weights are not finite after step 1"):
        train(configure("optimizer.learning_rate=1e39", "train.steps=1"))
    assert not list_saved_steps(tmp_path / "run")
    assert not (tmp_path / "run/model").exists()


def test_objective_keys_depend_on_step_and_seed(configure, tmp_path):
    settings = (
        "objective.name=tests.custom_objectives:logs_its_keys",
        "train={steps: 2, batch_size: 20}",
    )
    lines = [
        line
        for seed in range(2)
        for line in train(
            configure(
                *settings, "data.shuffle=false", f"seed={seed}", f"output_dir={tmp_path}/{seed}"
            )
        ).metrics
    ]
    assert len({line["uniform"] for line in lines if "loss" in line}) == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher=null"], "objective hpd needs a teacher"),
        (["teacher=null", "objective.name=sft"], "data.chat_template: no model has"),
        (["student.model=no/such/directory"], "student.model: no/such/directory does not exist"),
        (["teacher.model=configs/examples/tiny-student"], "has no tokenizer.json"),
    ],
)
def test_invalid_config_is_rejected_before_output_directory_is_created(
    configure, tmp_path, overrides, message
):
    with pytest.raises(UserError, match=message):
        train(configure(*overrides))
    assert not (tmp_path / "run").exists()


def test_profile_step_writes_one_trace(configure, tmp_path):
    train(configure("train={steps: 3, profile_step: 2}", "data.eval=null"))
    [trace] = (tmp_path / "run/tensorboard").rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert any("accumulate" in name for name in names)
