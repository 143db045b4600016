"""`gs://` paths, against a fake bucket in a local directory. No test may open a real bucket."""

import gzip
import shutil

import chex
import pytest
from etils import epath

from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.training import export, train
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError
from tests import builders


def test_a_run_reads_from_a_bucket_and_resumes_and_exports_there(
    bucket, configure, fixture_directory
):
    lines = (fixture_directory / "train.jsonl").read_bytes().splitlines(keepends=True)
    (bucket / "data/more").mkdir(parents=True)
    (bucket / "data/a.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[:9])))
    (bucket / "data/more/b.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[9:])))
    settings = "checkpoint={every: 3, keep: 9}", "teacher.cache=false"
    config = configure(*settings, "output_dir=gs://b/run", "data.train=gs://b/data/**/*.gz")
    expected = builders.read_outcome(train(configure(*settings)))

    def read_bucket_outputs():
        metrics = builders.read_jsonl(bucket / "run/metrics.jsonl")
        return builders.drop_timings(metrics), builders.read_weights(bucket / "run/model")

    assert str(train(config).model_dir) == "gs://b/run/model"
    chex.assert_trees_all_equal(read_bucket_outputs(), expected)
    builders.rewind(bucket / "run", 3)
    (bucket / "run/model").mkdir()
    (bucket / "run/model/model.safetensors").touch()  # an interrupted upload
    train(config)
    chex.assert_trees_all_equal(read_bucket_outputs(), expected)
    assert len(list((bucket / "run/tensorboard").iterdir())) == 1

    export("gs://b/run", output="gs://b/again")
    chex.assert_trees_all_equal(builders.read_weights(bucket / "again"), expected[1])
    with pytest.raises(UserError, match="output_dir: cannot resume"):
        train(config.model_copy(update={"seed": 1}))
    with pytest.raises(UserError, match=r"no file matches gs://b/none"):
        train(configure("data.train=gs://b/none", "output_dir=gs://b/other"))


def test_metrics_are_uploaded_before_each_checkpoint(bucket, configure, monkeypatch):
    save, steps = CheckpointManager.save, []

    def record_and_save(self, step, *arguments):
        steps.append((step, builders.read_jsonl(bucket / "run/metrics.jsonl")[-1]["step"]))
        save(self, step, *arguments)

    monkeypatch.setattr(CheckpointManager, "save", record_and_save)
    train(configure("output_dir=gs://b/run", "data.eval=null", "checkpoint.every=3"))
    assert steps == [(3, 3), (6, 6), (8, 8)]


def test_model_marker_is_uploaded_only_after_the_weights(bucket, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / files.MODEL_MARKER_FILE).touch()
    (source / "model.safetensors").symlink_to("missing")
    with pytest.raises(FileNotFoundError):
        files.copy_path(source, files.resolve_path("gs://b/model"))
    assert not (bucket / "model" / files.MODEL_MARKER_FILE).exists()


def test_generation_writes_to_a_bucket_and_resumes(bucket, fixture_directory, monkeypatch):
    settings = {"prompts": str(fixture_directory / "eval.jsonl"), "output": "gs://b/out.jsonl"}
    config = GenerationConfig(
        model=str(fixture_directory / "rollout_model"), max_new_tokens=5, **settings
    )
    assert generate(config).replies == 6
    expected = (bucket / "out.jsonl").read_bytes()
    (bucket / "out.jsonl").write_bytes(b"".join(expected.splitlines(keepends=True)[:2]))
    assert generate(config).replies == 4
    assert (bucket / "out.jsonl").read_bytes() == expected

    def fail_midway(source, destination):
        destination.write(source.read(100))
        raise ConnectionResetError

    monkeypatch.setattr(shutil, "copyfileobj", fail_midway)
    with pytest.raises(ConnectionResetError):
        generate(config)
    assert (bucket / "out.jsonl").read_bytes() == expected


def test_evaluation_resumes_in_a_bucket(bucket, evaluate, script):
    requests = script(lambda key, _: "2")
    rows = [{"problem": f"Number {n}", "answer": n} for n in range(4)]
    for samples in 1, 2:
        scores = evaluate(rows, output=str(bucket / "scores"), samples=samples)
    assert (scores.metrics["score"].value, len(requests)) == (25, 8)
    assert len(files.read_lines(bucket / "scores/mine/replies.jsonl")) == 8


def test_uploaded_file_is_readable_after_its_directory_was_listed(bucket):
    directory = files.resolve_path("gs://b/trial")
    files.write_text(directory / "scores.json", "{}")
    assert [path.name for path in directory.iterdir()] == ["scores.json"]
    files.write_text(directory / "finished.json", "[1]")
    assert files.read_json(directory / "finished.json", list[int]) == [1]


@pytest.mark.parametrize("etils_is_used_first", [False, True])
def test_checkpoint_from_another_host_is_visible_after_a_listing(bucket, etils_is_used_first):
    """Orbax finds steps through etils, which JAX's compilation cache may have used already."""
    files.write_text(bucket / "checkpoints/1/commit_success.txt", "")
    if etils_is_used_first:
        assert epath.Path("gs://b/checkpoints").exists()
    checkpoints, pattern = (
        files.resolve_path("gs://b/checkpoints"),
        files.resolve_path("gs://b/checkpoints/*"),
    )
    assert len(list(checkpoints.iterdir())) == len(files.expand_glob(pattern)) == 1
    files.write_text(bucket / "checkpoints/2/commit_success.txt", "")
    assert (checkpoints / "2").exists()
    assert len(list(checkpoints.iterdir())) == len(files.expand_glob(pattern)) == 2
