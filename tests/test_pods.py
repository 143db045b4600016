"""Lowers and compiles the paper's shapes for simulated TPU and GPU pods."""

import json
import os
import subprocess
import sys
import types

import chex
import jax
import numpy as np
import pytest

from benchmarks import simulated_pod
from jaxdistill.config import load_config
from jaxdistill.distributed.hardware import CHIPS, Hardware
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.kernels import attention
from jaxdistill.training import train
from tests.builders import make_job, read_outcome


@pytest.fixture(scope="module")
def load_paper_config(tmp_path_factory):
    config = simulated_pod.write_paper_config(tmp_path_factory.mktemp("paper"))
    return lambda *overrides: load_config(config, overrides)


@pytest.mark.parametrize(
    ("hardware", "platform", "kernel", "has_decode_kernel"),
    [("v5e-64", "tpu", "splash_mha", False), ("64xH100", "cuda", "triton", True)],
)
def test_paper_steps_lower_for_64_accelerators_with_their_kernels(
    load_paper_config, hardware, platform, kernel, has_decode_kernel
):
    offline, on_policy = (
        make_job(load_paper_config(f"objective.name={n}"), hardware) for n in ("hpd", "mopd")
    )
    assert offline.mesh.size == 64
    assert offline.packer.packed_lengths[-1] == 10_240
    programs, key = {}, jax.eval_shape(jax.random.key, 0)
    for job, trace in (
        (offline, simulated_pod.trace_training),
        (on_policy, simulated_pod.trace_sampling),
    ):
        with jax.sharding.use_abstract_mesh(job.mesh):
            for name, traced in trace(job, key).items():
                programs[name] = traced.lower(lowering_platforms=(platform,)).as_text()
    programs_with_kernel = {name for name, text in programs.items() if kernel in text}
    assert programs_with_kernel - {"decode"} == {"teacher", "student", "prefill"}
    assert ("decode" in programs_with_kernel) == has_decode_kernel
    assert "10240x10240" not in "".join(programs.values())


@pytest.mark.parametrize("objective", ["hpd", "mopd"])
def test_splash_attention_with_tpu_packing_matches_the_default_backend(
    configure, fixture_directory, monkeypatch, tmp_path, objective
):
    settings = (
        f"objective.name={objective}",
        f"student.model={fixture_directory}/rollout_model",
        "train.steps=2",
    )
    settings += "optimizer.name=sgd", "rollout.max_new_tokens=8", "data.system_prompt=up up"
    settings += "train.remat=true", "teacher.cache=false"
    expected = read_outcome(train(configure(*settings)))
    simulated_tpu = Hardware(CHIPS["v5e"]._replace(flops=0), 1, devices=jax.devices()[:1])
    monkeypatch.setattr(Hardware, "detect", lambda: simulated_tpu)
    monkeypatch.setattr(attention, "select_backend", lambda *_: attention.SPLASH)
    jax.clear_caches()
    config = configure(*settings, "dtype=float32", f"output_dir={tmp_path}/splash")
    chex.assert_trees_all_close(read_outcome(train(config)), expected, atol=2e-5, rtol=1e-4)
    jax.clear_caches()


def test_only_the_data_axis_crosses_slices(monkeypatch):
    monkeypatch.setattr("jaxdistill.distributed.hardware.Mesh", lambda grid, *_: grid)
    devices = [
        types.SimpleNamespace(slice_index=i % 2, platform="cpu", device_kind="") for i in range(16)
    ]
    for chip in "v5e", "h100":
        grid = Hardware(CHIPS[chip], 16, slice_count=2, devices=devices).create_mesh(
            MeshShape(4, 2, 2)
        )
        slices = np.vectorize(lambda device: device.slice_index)(grid)
        assert [set(replica.flat) for replica in slices] == [{0}, {0}, {1}, {1}]


@pytest.fixture(scope="module")
def measurements(tmp_path_factory):
    command = [sys.executable, "-m", "benchmarks.simulated_pod", "1,8,1", "2,32,1", "1,32,2"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # a hit would hide compiler warnings
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Involuntary full rematerialization" not in process.stderr  # a replicated array
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.slow
def test_train_state_is_sharded_and_memory_decreases_with_mesh_size(measurements):
    for result in measurements:
        expected_bytes = 4 * 4 * 1_543_714_304 / np.prod(result["mesh"][1:])
        assert result["state_bytes"] == pytest.approx(expected_bytes, rel=0.01)
    on_8_devices, on_64_devices, with_tensor = (result["peak_bytes"] for result in measurements)
    assert on_8_devices > on_64_devices > with_tensor


@pytest.mark.slow
def test_loss_chunks_run_no_collective(measurements):
    for result in measurements:
        assert result["chunk_loops"] == 1
        assert result["collectives_a_chunk"] == 0
        assert result["largest_collective_a_microbatch"] == 152_064 * 3584  # the teacher's head


@pytest.mark.slow
def test_decoding_gathers_no_weights(measurements):
    on_8_devices, on_64_devices, with_tensor = (
        result["largest_collective_a_token"] for result in measurements
    )
    assert on_8_devices == on_64_devices == 0
    assert with_tensor == 8 * 151_936  # the logits of a row's eight sequences


@pytest.mark.slow
def test_memory_estimate_matches_the_compiler(measurements):
    for result in measurements:
        assert result["estimated_bytes"] == pytest.approx(result["peak_bytes"], rel=0.1)
