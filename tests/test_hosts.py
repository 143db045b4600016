"""Multi-host runs, as two processes on the loopback interface."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import chex
import pytest
from jax._src.clusters import cloud_tpu_cluster

from jaxdistill.config.common import DistributedConfig
from jaxdistill.distributed import hosts
from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.storage.results import Scores
from jaxdistill.training import train
from jaxdistill.utils.files import read_json, read_lines
from tests import builders
from tests.builders import list_saved_steps, read_jsonl
from tests.processes import start_processes

# Adam's first updates are the gradient's sign, which would amplify rounding errors.
LARGE_EPSILON = "optimizer.options={eps: 1e-3}"


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start_hosts(tmp_path):
    """Return a function that starts a command on two hosts, each in one of `directories`."""
    processes = []

    def start(
        command, *arguments, devices=1, host_arguments=((), ()), directories=(tmp_path, tmp_path)
    ):
        address = get_free_address()
        for host, directory in enumerate(directories):
            cluster = (
                f"distributed={{coordinator: '{address}', num_processes: 2, process_id: {host}}}"
            )
            cluster = f"--{cluster}" if command in ("generate", "evaluate") else cluster
            environment = os.environ | {
                "XDG_CACHE_HOME": str(directory),
                "JAX_NUM_CPU_DEVICES": str(devices),
                "HF_HUB_OFFLINE": "1",
                "PYTHONPATH": str(Path(__file__).parent.parent),
            }
            argv = [sys.executable, "-m", "tests.host", command, *arguments]
            argv += [*host_arguments[host], cluster]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(
                subprocess.Popen(map(str, argv), env=environment, cwd=directory, **pipes)
            )
        return processes[-2:]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture
def start_training(start_hosts, fixture_directory):
    return lambda *settings, **options: start_hosts(
        "train", fixture_directory / "config.yaml", "output_dir=two", *settings, **options
    )


def wait_for_hosts(processes, status=0):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * 2, outputs
    assert "Traceback" not in "".join(outputs)
    return outputs


def assert_same_run(directory, single_host, atol=2e-5):
    actual = read_lines(directory / "metrics.jsonl"), builders.read_weights(directory / "model")
    actual = builders.drop_timings(actual[0]), actual[1]
    chex.assert_trees_all_close(actual, builders.read_outcome(single_host), atol=atol, rtol=1e-4)


def test_evaluation_matches_one_host_and_resumes_from_cached_responses(
    start_hosts, evaluate, fixture_directory, tmp_path
):
    settings = {
        "kind": "tests.custom_rewards:short",
        "kl_teacher": str(fixture_directory / "teacher"),
    }
    expected = evaluate(builders.make_echo_rows(6), **settings)
    shutil.copytree(tmp_path / "out", tmp_path / "two")
    file = tmp_path / "two/mine/replies.jsonl"
    builders.write_jsonl(file, read_lines(file)[:2])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--max-new-tokens=10", "--output=two"]
    wait_for_hosts(
        start_hosts("evaluate", fixture_directory / "rollout_model", "mine=problems.jsonl", *flags)
    )
    actual = read_json(tmp_path / "two/scores.json", Scores).benchmarks["mine"]
    chex.assert_trees_all_close(actual.model_dump(), expected.model_dump(), rtol=1e-4)
    assert len(read_lines(file)) == 6
    assert (tmp_path / "two/report.html").exists()


def test_hpd_matches_one_host_and_logs_once(start_training, configure, tmp_path):
    settings = LARGE_EPSILON, "checkpoint.every_minutes=1e-4", "export.checkpoint=best"
    first, second = wait_for_hosts(start_training(*settings))
    assert_same_run(tmp_path / "two", train(configure(*settings)))
    assert "2 x cpu in 2 processes" in first
    assert "microbatches of 2 x 32 tokens" in first  # a row for each host
    assert "fills about" in first
    assert first.count("step 8/8") == 1
    assert "step" not in second
    assert len(list((tmp_path / "two/tensorboard").iterdir())) == 1
    assert "process_id: 0" not in (tmp_path / "two/config.yaml").read_text()


@pytest.mark.slow
def test_mopd_matches_one_host(start_training, configure, fixture_directory, tmp_path):
    settings = (
        LARGE_EPSILON,
        f"student.model={fixture_directory}/rollout_model",
        "objective.name=mopd",
        "reward.name=tests.custom_rewards:short",
        "rollout={max_new_tokens: 10, samples_per_prompt: 3, updates_per_batch: 2}",
        "train={steps: 4, batch_size: 3}",
        "checkpoint={every: 1, keep: 4}",
    )
    single_host, two_host_path = train(configure(*settings)), tmp_path / "two"
    wait_for_hosts(start_training(*settings, "mesh.tensor=2", devices=2))
    assert_same_run(two_host_path, single_host)
    assert read_jsonl(two_host_path / "samples/4.jsonl") == read_jsonl(
        tmp_path / "run/samples/4.jsonl"
    )
    builders.rewind(two_host_path, 1)  # a checkpoint that holds rollouts
    wait_for_hosts(start_training(*settings, "mesh.tensor=2", devices=2))
    assert_same_run(two_host_path, single_host)


@pytest.mark.slow
def test_dpo_with_lora_matches_one_host(start_training, configure, tmp_path):
    pairs = builders.write_jsonl(tmp_path / "pairs.jsonl", builders.make_preference_rows(10))
    settings = LARGE_EPSILON, "objective.name=dpo", "lora.rank=2", "train.steps=2"
    settings += (f"data={{train: {pairs}, eval: null}}",)
    wait_for_hosts(start_training(*settings))
    assert_same_run(tmp_path / "two", train(configure(*settings)))


@pytest.mark.slow
def test_sigterm_or_sigkill_on_one_host_stops_both_and_one_host_resumes(
    start_training, configure, tmp_path
):
    settings = "train={steps: 100, eval_every: 100}", "optimizer={name: sgd, learning_rate: 1e-3}"
    settings, two_host_path = (
        (*settings, "objective.name=kd", "checkpoint.every=10"),
        tmp_path / "two",
    )

    def get_last_step():
        return max(
            (line["step"] for line in read_lines(two_host_path / "metrics.jsonl")), default=0
        )

    def signal_second_host(processes, signal_number, after_step):
        deadline = time.monotonic() + 300
        while get_last_step() <= after_step:
            assert time.monotonic() < deadline
            assert processes[0].poll() is None, processes[0].stdout.read()
            time.sleep(0.005)
        processes[1].send_signal(signal_number)

    signal_second_host(processes := start_training(*settings), signal.SIGTERM, after_step=2)
    assert f"Stopping at step {get_last_step()}" in wait_for_hosts(processes, 143)[0]
    assert list_saved_steps(two_host_path)[-1] == get_last_step() < 50

    signal_second_host(processes := start_training(*settings), signal.SIGKILL, get_last_step() + 12)
    assert "Resuming after step" in processes[0].communicate(timeout=200)[0]
    assert processes[0].returncode not in (0, 143)
    assert get_last_step() < 100

    train(configure(*settings, f"output_dir={two_host_path}"))
    assert_same_run(two_host_path, train(configure(*settings)))


def test_reward_error_on_one_host_is_raised_on_both(start_training, fixture_directory):
    settings = (
        f"student.model={fixture_directory}/rollout_model",
        "objective.name=mopd",
        "rollout.max_new_tokens=4",
    )
    reward = "reward.name=tests.custom_rewards:fails_on_the_second_host"
    for output in wait_for_hosts(start_training(*settings, reward), 1):
        assert f"error: host 1: {fixture_directory}/eval.jsonl, line 2: reward" in output


@pytest.mark.slow
def test_mismatched_hosts_are_rejected(start_training, fixture_directory, tmp_path):
    for output in wait_for_hosts(start_training(host_arguments=[[], ["seed=1"]]), 1):
        assert "error: hosts 0 and 1 differ in seed\n" in output

    directories = tmp_path / "a", tmp_path / "b"
    for seed, directory in enumerate(directories):
        directory.mkdir()
        builders.write_jsonl(directory / "local.jsonl", builders.make_echo_rows(5, seed))
    shared = f"output_dir={tmp_path}/shared"
    for settings, message in (
        ([], "output_dir: the hosts do not share two"),
        ([shared, "data.train=local.jsonl"], "hosts 0 and 1 differ in data.train"),
        ([shared, "teacher.cache=true"], "teacher.cache_dir: the hosts do not share"),
    ):
        assert all(
            message in output
            for output in wait_for_hosts(start_training(*settings, directories=directories), 1)
        )


@pytest.mark.slow
def test_unwritable_teacher_cache_is_skipped(start_training, fixture_directory):
    cache = f"teacher={{cache: true, cache_dir: {fixture_directory}/config.yaml/under}}"
    first, _ = wait_for_hosts(start_training(cache, "train.steps=1", "data.eval=null"))
    assert "none: the directory is not writable" in first


@pytest.mark.slow
def test_generation_matches_one_host(start_hosts, fixture_directory, tmp_path):
    settings = {
        "prompts": str(fixture_directory / "train.jsonl"),
        "max_new_tokens": 10,
        "samples": 2,
    }
    single_host_path, two_host_path = tmp_path / "one.jsonl", tmp_path / "two.jsonl"
    generate(
        GenerationConfig(
            model=str(fixture_directory / "rollout_model"), output=str(single_host_path), **settings
        )
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    wait_for_hosts(
        start_hosts(
            "generate", fixture_directory / "rollout_model", *flags, f"--output={two_host_path}"
        )
    )
    assert read_jsonl(two_host_path) == read_jsonl(single_host_path)


def test_cluster_settings_come_from_slurm_or_an_explicit_coordinator():
    def get_settings(environment, **options):
        return hosts.get_cluster_settings(DistributedConfig(**options), environment)

    slurm = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
    assert get_settings({}) is None
    assert get_settings({"SLURM_NTASKS": "16"}) is None  # in a batch script, but not under srun
    assert get_settings(slurm, num_processes=1) is None
    assert get_settings(slurm) == {"cluster_detection_method": "slurm", "local_device_ids": None}
    assert get_settings(slurm | {"SLURM_STEP_NUM_TASKS": "2"})["local_device_ids"] == []
    assert get_settings(slurm | {"CUDA_VISIBLE_DEVICES": "0"})["local_device_ids"] == []
    explicit = get_settings(slurm, coordinator="127.0.0.1:9", num_processes=2, process_id=0)
    assert explicit["cluster_detection_method"] == "deactivate"
    assert explicit["coordinator_bind_address"] == "127.0.0.1:9"


@pytest.mark.parametrize(
    ("coordinator", "local_address", "expected"),
    [
        ("10.0.0.5:9", "10.0.0.5", "10.0.0.5:9"),
        ("[fd00::5]:9", "fd00::5", "[fd00::5]:9"),
        ("node0:9", "10.0.0.5", "node0:9"),
        ("localhost:9", "127.0.0.1", "localhost:9"),
        ("node0:9", "127.0.1.1", None),
        ("behind-nat:9", OSError(), None),
    ],
)
def test_coordinator_listens_on_its_named_address(coordinator, local_address, expected):
    config = DistributedConfig(coordinator=coordinator, num_processes=2, process_id=0)
    with mock.patch.object(hosts.socket, "socket") as socket_class:
        probe = socket_class.return_value.__enter__.return_value
        probe.bind.side_effect = local_address if isinstance(local_address, OSError) else None
        probe.getsockname.return_value = local_address, 1
        assert hosts.get_cluster_settings(config, {})["coordinator_bind_address"] == expected


def test_tpu_host_joins_only_a_cluster_that_jax_detects(monkeypatch):
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    metadata = mock.Mock(return_value=("", 404))
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", metadata)
    assert hosts.get_cluster_settings(DistributedConfig(), {}) is None
    metadata.return_value = "0", 200
    assert hosts.get_cluster_settings(DistributedConfig(), {}) == {}
    assert hosts.get_cluster_settings(DistributedConfig(), {"JAX_PLATFORMS": "cpu"}) is None


def test_hosts_with_different_call_stacks_complete_a_collective(tmp_path):
    """The second run reads what the first one put in the compilation cache."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    with start_processes("-m", "tests.gather_host", **cache) as start:
        for stack_depths in (0, 1), (2, 2):
            address = get_free_address()
            outputs = wait_for_hosts(
                [start(address, *arguments) for arguments in enumerate(stack_depths)]
            )
            assert all("gathered [0, 1]" in output for output in outputs)
            assert list(tmp_path.iterdir())
