"""The result depends on the config, not on the hardware."""

import chex
import jax
import pytest

from jaxdistill.training import train
from tests import builders
from tests.builders import read_outcome

# Adam's first updates are the gradient's sign, which would amplify rounding errors.
SETTINGS = "train.steps=3", "train.batch_size=12", "optimizer.options={eps: 1e-3}"


@pytest.fixture(scope="module")
def one_device_outcome(fixture_directory, tmp_path_factory):
    return read_outcome(
        train(builders.configure(fixture_directory, tmp_path_factory.mktemp("one"), *SETTINGS))
    )


@pytest.mark.parametrize(
    "mesh", ["{data: 8, fsdp: 1}", "{fsdp: -1}", "{data: 2, fsdp: 2, tensor: 2}", "{tensor: 4}"]
)
def test_eight_devices_match_one_device(configure, one_device_outcome, eight_devices, mesh):
    eight_devices()
    actual = read_outcome(train(configure(*SETTINGS, f"mesh={mesh}")))
    chex.assert_trees_all_close(actual, one_device_outcome, atol=2e-5, rtol=1e-4)


def test_run_resumes_on_another_mesh_and_microbatch_size(
    configure, one_device_outcome, eight_devices, tmp_path
):
    train(configure(*SETTINGS, "checkpoint={every: 1, keep: 3}"))
    builders.rewind(tmp_path / "run", 1)
    eight_devices()
    changes = "mesh={data: 2, fsdp: 2, tensor: 2}", "train.microbatch_tokens=64", "train.remat=true"
    resumed = read_outcome(train(configure(*SETTINGS, *changes)))
    chex.assert_trees_all_close(resumed, one_device_outcome, atol=2e-5, rtol=1e-4)


def test_random_weights_are_equal_on_every_mesh(configure, eight_devices):
    expected = builders.make_job(configure("student.init=random")).models.student.load(
        jax.random.key(0)
    )
    eight_devices()
    job = builders.make_job(configure("student.init=random", "mesh.tensor=2"))
    chex.assert_trees_all_equal(
        *jax.device_get((job.models.student.load(jax.random.key(0)), expected))
    )


def test_weights_and_moments_are_sharded_and_donated(configure, eight_devices):
    eight_devices()
    job = builders.make_job(configure("mesh.tensor=2", "objective.name=sft"))
    key = jax.random.key(0)
    with jax.set_mesh(job.mesh):
        old = job.train_step.create_state(job.models.student.load(key))
        new, _ = job.train_step.run_step(old, {}, job.batches[0].microbatches, key)
    matrices = [leaf for leaf in jax.tree.leaves(new) if leaf.size > 100]
    assert len(matrices) == 3 * 8
    assert all(leaf.addressable_shards[0].data.size == leaf.size // 8 for leaf in matrices)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old))
