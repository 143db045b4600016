"""The teacher cache affects only a run's speed."""

import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxdistill.models.spec import ModelSpec
from jaxdistill.teachers import teacher as teacher_module
from jaxdistill.teachers.cache_store import CacheStore
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import drop_timings, make_echo_rows, make_job, write_jsonl


@pytest.fixture
def cache_config(configure, tmp_path):
    """Two epochs of two steps."""
    settings = f"teacher.cache_dir={tmp_path}/c 50%", "train={steps: 4, batch_size: 10}"
    return lambda *overrides: configure(*settings, *overrides)


@pytest.fixture
def run_training(cache_config, tmp_path):
    run_indices = iter(range(99))
    return lambda *overrides: drop_timings(
        train(cache_config(f"output_dir={tmp_path}/{next(run_indices)}", *overrides)).metrics
    )


@pytest.fixture
def plan_cache(cache_config):
    def plan_only_cache(*overrides):
        [plan] = make_job(cache_config(*overrides)).plan_caches(print).values()
        return plan

    return plan_only_cache


@pytest.fixture
def forward_passes(monkeypatch):
    """A list with an entry for each forward pass of a teacher."""
    calls, original = [], teacher_module._run_forward
    monkeypatch.setattr(
        teacher_module, "_run_forward", lambda *args: calls.append(1) or original(*args)
    )
    return calls


def list_records(tmp_path):
    return sorted((tmp_path / "c 50%").glob("*/*/*"))


def assert_metrics_close(lines, expected):
    for line, expected_line in zip(lines, expected, strict=True):
        assert line == pytest.approx(expected_line, rel=2e-4, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        *([f"objective.name={name}"] for name in ("hpd", "seqkd", "rkld", "jsd")),
        ["objective={name: kd, temperature: 2}"],
        ["objective={name: gkd, on_policy_fraction: 0}", "rollout.temperature=2"],
    ],
)
def test_cached_run_matches_uncached_run(run_training, forward_passes, settings):
    uncached = run_training("teacher.cache=false", *settings)
    uncached_pass_count = len(forward_passes)
    cached = run_training(*settings)
    assert_metrics_close(cached, uncached)
    assert 0 < len(forward_passes) - uncached_pass_count < uncached_pass_count * 0.6


def test_warm_cache_loads_only_the_lm_head_on_any_mesh(run_training, monkeypatch, eight_devices):
    run_training()
    settings = "objective.name=kd", "train={steps: 1, batch_size: 7}", "seed=1"
    uncached, load = run_training("teacher.cache=false", *settings), ModelSpec.load

    def load_student_only(self, key):
        assert self.role == "student"
        return load(self, key)

    monkeypatch.setattr(ModelSpec, "load", load_student_only)
    assert_metrics_close(run_training(*settings), uncached)
    eight_devices()
    assert_metrics_close(run_training(*settings, "mesh.tensor=2"), uncached)


def test_cached_normalizer_is_unused_at_another_temperature(run_training):
    objective = "objective={name: 'jaxdistill.objectives.weighted:rkld', on_policy_fraction: 0.5}"
    settings = objective, "rollout={temperature: 2, max_new_tokens: 4}", "train.saved_samples=0"
    assert_metrics_close(
        run_training("teacher.cache=true", *settings),
        run_training("teacher.cache=false", *settings),
    )


def test_changed_weights_dtype_or_tokens_miss(
    plan_cache, run_training, fixture_directory, tmp_path
):
    directory = shutil.copytree(fixture_directory / "teacher", tmp_path / "teacher")
    copied, random_init = f"teacher.model={directory}", "teacher.init=random"
    assert plan_cache(copied).store.directory == plan_cache().store.directory
    builders.change_one_weight(directory)
    variants = [(), (copied,), ("dtype=bfloat16",), (random_init,), (random_init, "seed=1")]
    directories = {plan_cache(*overrides).store.directory for overrides in variants}
    assert len(directories) == len(variants)

    run_training()
    changed = "data.system_prompt=up", "train.steps=1"
    assert_metrics_close(run_training(*changed), run_training(*changed, "teacher.cache=false"))


def test_missing_and_corrupt_records_are_rewritten(run_training, tmp_path, forward_passes):
    first = run_training()
    record_paths = list_records(tmp_path)
    record_paths[0].unlink()
    record_paths[1].write_bytes(record_paths[1].read_bytes()[:-100])
    record_paths[2].write_bytes(bytes(record_paths[2].stat().st_size))
    assert_metrics_close(run_training(), first)
    forward_passes.clear()
    assert_metrics_close(run_training(), first)
    assert (list_records(tmp_path), forward_passes) == (record_paths, [])


def test_read_only_run_rewrites_only_corrupt_files(plan_cache, run_training, tmp_path):
    one_epoch = "train.steps=2"
    expected = run_training(one_epoch, "teacher.cache=true")
    assert "read-only in" in plan_cache(one_epoch).reason
    flipped, truncated, emptied, deleted, *_ = list_records(tmp_path)
    metadata = flipped.parents[1] / "teacher.json"
    originals = {path: path.read_bytes() for path in (flipped, truncated, emptied, metadata)}
    corrupted = bytearray(originals[flipped])
    corrupted[3] ^= 0x40  # the exponent of the first hidden value
    flipped.write_bytes(corrupted)
    truncated.write_bytes(originals[truncated][: -(48 * 4 + 4)])  # by one token's states
    emptied.write_bytes(b"")
    metadata.write_bytes(b"")
    deleted.unlink()
    assert_metrics_close(run_training(one_epoch), expected)
    assert {path: path.read_bytes() for path in originals} == originals
    assert not deleted.exists()


def test_store_is_private_and_cache_dir_keeps_its_mode(plan_cache, run_training, tmp_path, request):
    root = tmp_path / "c 50%"
    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    root.mkdir()
    run_training()
    [directory] = root.iterdir()
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in root.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    directory.chmod(0o755)  # as version 0.1 left it
    assert "read-only in" in plan_cache("train.steps=2").reason
    assert [path.stat().st_mode & 0o777 for path in (root, directory)] == [0o777, 0o700]


def test_users_who_share_cache_dir_get_separate_stores(cache_config, plan_cache, monkeypatch):
    directory = Path(plan_cache().store.directory)
    directory.mkdir(parents=True)
    job, other_user_id = make_job(cache_config()), os.geteuid() + 1
    assert plan_cache().store.directory == str(directory)
    monkeypatch.setattr(os, "geteuid", lambda: other_user_id)
    [other_plan] = job.plan_caches(print).values()
    assert other_plan.store.directory == f"{directory}-{other_user_id}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_warm_cache_is_bit_identical_with_duplicate_rows(run_training, tmp_path, dtype):
    rows = make_echo_rows(7)
    data = write_jsonl(tmp_path / "repeats.jsonl", rows * 2 + rows[:1] * 6)
    settings = f"data.train={data}", "train.microbatch_tokens=128", f"dtype={dtype}"
    first = run_training(*settings)
    assert first == run_training(*settings)
    assert first[0] == pytest.approx(run_training(*settings, "teacher.cache=false")[0], rel=1e-2)


@pytest.mark.parametrize("failure", ["full", "over quota", "a file", "too long a name"])
def test_disk_failure_warns_once_and_keeps_the_metrics(
    run_training, tmp_path, monkeypatch, capsys, failure
):
    settings = []
    if failure == "full":
        free_sizes = iter([1e12] * 3)
        monkeypatch.setattr(CacheStore, "count_free_bytes", lambda _: next(free_sizes, 0))
    elif failure == "over quota":  # the disk shows free space, but writes fail after a few
        write = CacheStore.write_records

        def write_with_quota(self, records):
            if len(list_records(tmp_path)) > 8:
                Path(self.directory, min(records)[:2], min(records)[2:]).mkdir(parents=True)
            write(self, records)

        monkeypatch.setattr(CacheStore, "write_records", write_with_quota)
    elif failure == "a file":
        (tmp_path / "c 50%").touch()
    else:
        settings = [f"teacher.cache_dir={tmp_path}/{'x' * 300}"]
    assert_metrics_close(run_training(*settings), run_training("teacher.cache=false"))
    output = capsys.readouterr().out
    assert output.count("the teacher cache in") == output.count("teacher.cache_dir") == 1
    assert sum(path.is_file() for path in list_records(tmp_path)) < 8


def test_auto_reports_its_decision_and_size(plan_cache, run_training, tmp_path, monkeypatch):
    assert "the data is seen once" in plan_cache("train.steps=2").reason
    assert "exceeds teacher.cache_max_gib=1e-06" in plan_cache("teacher.cache_max_gib=1e-6").reason
    assert plan_cache("train.steps=2", "teacher.cache=true").reason.startswith("fills")
    assert plan_cache("objective.name=mopd", "data.eval=null").store is None
    rows = write_jsonl(tmp_path / "many.jsonl", make_echo_rows(20) * 1000)
    large = f"data={{train: {rows}, eval: null}}", "train.steps=9999"
    loss_token_count = sum(len(row["response"].split()) + 1 for row in make_echo_rows(20)) * 1000
    assert f"about {loss_token_count * (48 * 4 + 4) / 2**20:.1f} MiB" in plan_cache(*large).reason
    monkeypatch.setattr(CacheStore, "count_free_bytes", lambda _: 10)
    assert "does not fit" in plan_cache().reason


def test_saved_checkpoints_reduce_the_reserved_space(cache_config, plan_cache, tmp_path):
    store = plan_cache().store
    before = store.count_reserved_bytes(tmp_path)
    (tmp_path / "run/checkpoints/2").mkdir(parents=True)
    weights = builders.read_weights(Path(cache_config().student.model))
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    released_bytes = before - store.count_reserved_bytes(tmp_path)
    assert released_bytes == pytest.approx(3 * weight_bytes, rel=0.01)


def test_disk_is_reserved_for_the_best_checkpoint_of_a_validation_benchmark(plan_cache, tmp_path):
    problems = write_jsonl(tmp_path / "problems.jsonl", [{"prompt": "up", "answer": "up"}])
    validation = f"validation.own={{data: {problems}, kind: exact, max_new_tokens: 4}}"
    unevaluated, validated, with_split = (
        plan_cache(*overrides).store.count_reserved_bytes(tmp_path)
        for overrides in (["data.eval=null"], ["data.eval=null", validation], [])
    )
    assert unevaluated < validated == with_split


def test_weights_changed_before_a_miss_are_rejected(
    cache_config, run_training, fixture_directory, tmp_path, mesh
):
    copied = f"teacher.model={shutil.copytree(fixture_directory / 'teacher', tmp_path / 'teacher')}"
    run_training(copied, "train.steps=1", "teacher.cache=true")
    job = make_job(cache_config(copied))
    student = job.load_student()
    teachers = job.load_teachers(job.plan_caches(print), student)
    builders.change_one_weight(tmp_path / "teacher")
    with pytest.raises(UserError, match="has changed since the run began"):
        job.train_step.evaluate(student, teachers, job.batches[1].microbatches)


@pytest.mark.slow
def test_two_hosts_share_a_cache_and_both_recompute_after_a_miss(fixture_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "tests.teacher_cache_host",
        address,
        str(fixture_directory),
        str(tmp_path),
    ]
    hosts = [subprocess.Popen([*command, host], env=environment) for host in "01"]
    try:
        assert [host.wait(timeout=200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (json.loads((tmp_path / f"{host}.json").read_text()) for host in "01")
    assert first == second
    assert first["computed"] == [True, False, True, False]
    assert first["kl"] == [pytest.approx(first["uncached_kl"], rel=1e-5)] * 4
