"""Training adapters on a frozen student."""

import shutil

import chex
import jax
import pytest

from jaxdistill.models.weights import get_named_weights
from jaxdistill.training import export, train
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import read_outcome, read_weights

LORA = "lora={rank: 4, targets: [q_proj, down_proj]}"


def test_only_targets_change_and_result_is_invariant_to_resume_and_mesh(
    configure, fixture_directory, tmp_path, eight_devices
):
    settings = LORA, "checkpoint={every: 4, keep: 2}", "optimizer.options={eps: 1e-3}"
    metrics, merged = uninterrupted = read_outcome(train(configure(*settings)))
    assert metrics[-1]["eval/kl"] < metrics[0]["eval/kl"]
    base = read_weights(fixture_directory / "student")
    changed = {name.split(".")[-2] for name in base if (base[name] != merged[name]).any()}
    assert changed == {"q_proj", "down_proj"}
    chex.assert_trees_all_equal(read_weights(export(tmp_path / "run")), merged)

    builders.rewind(tmp_path / "run", 4)
    chex.assert_trees_all_equal(read_outcome(train(configure(*settings))), uninterrupted)
    builders.rewind(tmp_path / "run", 4)
    eight_devices()
    eight_device = read_outcome(train(configure(*settings, "mesh.tensor=2")))
    chex.assert_trees_all_close(eight_device, uninterrupted, atol=2e-5, rtol=1e-4)


def test_rollouts_use_the_adapter_and_the_reference_is_the_base(configure, fixture_directory, mesh):
    config = configure(
        LORA,
        f"student.model={fixture_directory}/rollout_model",
        "teacher=null",
        "objective={name: grpo, kl_weight: 0.1}",
        "reward.name=tests.custom_rewards:short",
        "rollout.max_new_tokens=8",
        "train.steps=3",
        "optimizer.learning_rate=0.1",
    )
    _, first, _, last, _ = train(config).metrics
    assert first["reference_kl"] < 1e-6 < 1e-2 < last["reference_kl"]
    assert last["ratio_spread"] < 1e-4

    job = builders.make_job(config)
    student = job.models.student.load(jax.random.key(0))
    [teacher] = job.load_teachers(job.plan_caches(print), student).values()
    student_weights = get_named_weights(student)
    assert all(
        student_weights[name] is weight
        for name, weight in get_named_weights(teacher._model.load()).items()
    )
    assert job.memory.teachers == 0


def test_merged_export_needs_the_unchanged_base_but_adapter_export_does_not(
    configure, fixture_directory, tmp_path
):
    base = shutil.copytree(fixture_directory / "student", tmp_path / "base")
    train(configure(LORA, f"student.model={base}", "train.steps=1"))
    builders.change_one_weight(base)
    with pytest.raises(UserError, match="has changed since the adapters were trained"):
        export(tmp_path / "run")
    shutil.rmtree(base)
    assert (export(tmp_path / "run", adapter=True) / "adapter_model.safetensors").exists()


def test_bfloat16_run_merges_into_the_full_precision_base_from_any_directory(
    configure, fixture_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(fixture_directory)
    settings = "dtype=bfloat16", "student.model=student", "train.steps=2", "data.eval=null"
    merged, base = (
        read_weights(train(configure(LORA, *settings)).model_dir),
        read_weights(fixture_directory / "student"),
    )
    assert sum((base[name] != merged[name]).any() for name in base) == 4
    monkeypatch.chdir(tmp_path)
    chex.assert_trees_all_equal(read_weights(export("run")), merged)
    assert (
        str(fixture_directory / "student")
        in (export("run", adapter=True) / "adapter_config.json").read_text()
    )
