"""The train step, its gradient and the optimizer."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdistill.config.schema import ObjectiveConfig, OptimizerConfig
from jaxdistill.data.packing import Packer
from jaxdistill.kernels import matmul
from jaxdistill.models.weights import get_named_weights
from jaxdistill.objectives.chunked_loss import TeacherStates
from jaxdistill.objectives.registry import build_objective_spec
from jaxdistill.teachers import Teacher
from jaxdistill.training.optimizer import build_optimizer, build_schedule
from jaxdistill.utils.errors import UserError
from tests.builders import make_job, make_tokenizer, write_jsonl, write_model

KEY = jax.random.key(0)


def load_models(job):
    teacher = Teacher(lambda: job.models.teachers[None].load(KEY))
    return job.models.student.load(KEY), {None: teacher}


def compute_gradient(job, microbatches, train_step=None):
    with jax.set_mesh(job.mesh):
        gradient, metrics = (train_step or job.train_step).compute_gradient(
            *load_models(job), microbatches, KEY
        )
    return jax.device_get(gradient), metrics


def test_gradient_is_invariant_to_microbatch_count_and_remat(configure):
    job = make_job(configure())
    examples = [job.datasets.splits.train[0][row].example for row in range(4)]
    packings = [Packer(1, (length,)).pack(examples).microbatches for length in (96, 64, 32)]
    assert list(map(len, packings)) == [1, 2, 4]
    expected, *others = (compute_gradient(job, microbatches) for microbatches in packings)
    others.append(
        compute_gradient(job, packings[2], dataclasses.replace(job.train_step, remat=True))
    )
    for other in others:
        chex.assert_trees_all_close(other, expected, atol=1e-6, rtol=1e-4)


def test_packed_hidden_states_equal_unpacked_ones(configure, mesh):
    job = make_job(configure())
    student, _ = load_models(job)
    forward = jax.jit(lambda tokens, positions: student(tokens, positions, jnp.float32))
    examples = [job.datasets.splits.train[0][row].example for row in range(5)]
    [packed] = Packer(1, (160,)).pack(examples).microbatches
    packed_hidden = np.array(forward(packed.tokens_BT, packed.positions_BT))
    for index, [(ids, is_response)] in enumerate(examples):
        unpacked_hidden = forward(np.resize(ids, (1, 160)), np.arange(160)[None])[0]
        is_target = (packed.sequence_BT == index) & (packed.weight_BT > 0)
        chex.assert_trees_all_close(
            packed_hidden[is_target], unpacked_hidden[np.flatnonzero(is_response) - 1], atol=1e-5
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_divergence_is_zero_when_student_equals_teacher(configure, fixture_directory, mesh, dtype):
    job = make_job(
        configure(
            f"teacher.model={fixture_directory}/teacher",
            f"student.model={fixture_directory}/teacher",
            f"dtype={dtype}",
        )
    )
    microbatches = job.batches[0].microbatches
    tolerance = 1e-5
    assert job.train_step.evaluate(*load_models(job), microbatches)["kl"] < tolerance
    for name in "kd", "rkld":  # kd reads all logits; rkld reads one, and the normalizer
        train_step = dataclasses.replace(
            job.train_step, objective_spec=build_objective_spec(ObjectiveConfig(name=name))
        )
        _, metrics = compute_gradient(job, microbatches, train_step)
        assert abs(metrics["loss"]) < tolerance


def test_bfloat16_loss_matches_float32_and_small_updates_reach_master_weights(configure, mesh):
    settings = "objective.name=kd", "optimizer.learning_rate=1e-6"
    float32_job, job = (
        make_job(configure(*settings, f"dtype={dtype}")) for dtype in ("float32", "bfloat16")
    )
    microbatches = job.batches[0].microbatches
    student, teacher = load_models(job)
    before = jax.tree.map(np.array, get_named_weights(student))
    state, metrics = job.train_step.run_step(
        job.train_step.create_state(student), teacher, microbatches, KEY
    )
    chex.assert_trees_all_close(
        metrics["loss"], compute_gradient(float32_job, microbatches)[1]["loss"], rtol=0.02
    )
    assert job.models.teachers[None].load(KEY).head_VD.dtype == jnp.bfloat16
    for name, weight in get_named_weights(state.student).items():
        assert weight.dtype == jnp.float32
        assert np.median(np.abs(weight - before[name])) == pytest.approx(1e-6, rel=0.1)


def test_gradient_is_clipped_after_its_norm_is_logged(configure, mesh):
    settings = "optimizer={name: sgd, learning_rate: 1, clip_norm: 0.01}", "objective.name=sft"
    job = make_job(configure(*settings))
    student, _ = load_models(job)
    before, microbatches = jax.tree.map(np.array, student), job.batches[0].microbatches
    unclipped = float(optax.tree.norm(compute_gradient(job, microbatches)[0]))
    state, metrics = job.train_step.run_step(
        job.train_step.create_state(student), {}, microbatches, KEY
    )
    assert metrics["grad_norm"] == pytest.approx(unclipped, rel=1e-5)
    assert unclipped > 1
    assert optax.tree.norm(optax.tree.sub(state.student, before)) == pytest.approx(0.01, rel=1e-3)


def build_lowerable_step(job):
    """Return the jitted part of a step, and its abstract arguments."""
    [batch] = (microbatch.arrays for microbatch in job.batches[0].microbatches)

    def step(gradient, student, teacher):
        hidden = teacher(batch.tokens_BT, batch.positions_BT, job.train_step.dtype)
        normalizers = job.train_step.head.compute_log_normalizers(
            hidden, teacher.head_VD, batch.weight_BT
        )
        states = TeacherStates(hidden, normalizers, teacher.head_VD)
        return job.train_step.accumulate_gradient(gradient, student, batch, states, KEY)

    return jax.jit(step), (
        get_named_weights(job.models.student.abstract),
        job.models.student.abstract,
        job.models.teachers[None].abstract,
    )


def test_step_allocates_no_full_logits_or_attention_matrix(configure, tmp_path, mesh):
    length, tokenizer = 32_768, make_tokenizer()
    tokenizer.add_tokens([f"<{i}>" for i in range(length - len(tokenizer))])
    model = write_model(tmp_path / "wide", tokenizer, vocab_size=length)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "up", "response": " red" * (length - 20)}])
    settings = f"student.model={model}", f"teacher.model={model}", "train.batch_size=1"
    job = make_job(configure(*settings, f"data={{train: {data}, max_length: {length}}}"))
    step, shapes = build_lowerable_step(job)
    assert step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 4 * length**2 / 10


def test_weight_gradient_implementations_agree():
    for inputs, outputs in (3, 5), (5, 3):
        x, d_y = (np.arange(4.0 * size).reshape(4, size) for size in (inputs, outputs))
        for function in matmul._compute_weight_gradient, matmul._compute_weight_gradient_on_cpu:
            np.testing.assert_allclose(function(x, d_y), d_y.T @ x)


def test_learning_rate_warms_up_and_decays_to_final_ratio():
    config = OptimizerConfig(learning_rate=1, warmup_steps=2, final_rate_ratio=0.2)
    rates = [float(build_schedule(config, steps=7)(update)) for update in range(7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.882843, 0.6, 0.317157, 0.2], abs=1e-6)


@pytest.mark.parametrize("name", ["adamw", "lamb", "lion"])
def test_optimizer_runs_per_layer_and_decays_only_matrices(name):
    rng = np.random.default_rng(0)
    shapes = {"layers.mlp.weight": (2, 4, 3), "layers.norm.weight": (2, 4), "head.weight": (5, 4)}
    weights, gradients = (
        {key: np.float32(rng.normal(size=shape)) for key, shape in shapes.items()} for _ in range(2)
    )
    weights["layers.mlp.weight"][1] *= 10
    optimizer = build_optimizer(
        OptimizerConfig(name=name, weight_decay=0.5), lambda _: 0.1, weights
    )
    updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
    for key in shapes:
        reference = getattr(optax, name)(0.1, weight_decay=0 if "norm" in key else 0.5)
        for index in [0, 1] if key.startswith("layers") else [...]:
            weight = weights[key][index]
            expected, _ = reference.update(gradients[key][index], reference.init(weight), weight)
            chex.assert_trees_all_close(updates[key][index], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "adamax2"}, "no optimizer named 'adamax2'"),
        ({"name": "sgd", "weight_decay": 0.1}, "optimizer.weight_decay"),
        ({"options": {"beta2": 0.9}}, "unexpected keyword argument 'beta2'"),
        ({"name": "lbfgs"}, "optax.lbfgs fails"),
    ],
)
def test_invalid_optimizer_config_is_reported(settings, message):
    with pytest.raises(UserError, match=message):
        build_optimizer(OptimizerConfig(**settings), lambda _: 0.1, {"head.weight": jnp.ones(2)})
