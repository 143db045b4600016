import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxdistill.data.packing import Microbatch
from jaxdistill.objectives import Distribution, Loss, Targets
from jaxdistill.objectives.chunked_loss import ChunkedLossHead, LossInputs, TeacherStates
from jaxdistill.objectives.registry import BUILT_IN

pytestmark = pytest.mark.usefixtures("mesh")

VOCAB_SIZE, LENGTH = 60, 50
KEY = jax.random.key(3)


def make_batch(length, is_target):
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=(1, length))
    index = np.arange(length)[None]
    weights = (is_target / max(is_target.sum(), 1)).astype(np.float32)[None]
    return Microbatch(tokens, index % 17, tokens, weights, index // 17)


def make_model(seed, hidden_size, row_count):
    """Return hidden states, and a head whose padding rows would dominate the softmax."""
    rng = np.random.default_rng(seed)
    head = rng.normal(0, 0.5, (row_count, hidden_size))
    head[VOCAB_SIZE:] *= 100
    return rng.normal(size=(1, LENGTH, hidden_size)).astype(np.float32), head.astype(np.float32)


def compute_chunked_loss(head, objective, batch, student, teacher):
    states = TeacherStates(
        teacher[0], head.compute_log_normalizers(*teacher, batch.weight_BT), teacher[1]
    )
    return head.compute_loss(objective, LossInputs(*student, batch, states, KEY))


def compute_dense_loss(objective, batch, student, teacher):
    logits = [hidden[0] @ head[:VOCAB_SIZE].T for hidden, head in (student, teacher)]
    fold = jax.vmap(lambda a, b: jax.random.fold_in(jax.random.fold_in(KEY, a), b))
    keys = fold(batch.sequence_BT[0], batch.positions_BT[0])
    targets = Targets(batch.next_token_BT[0], keys, *map(Distribution, logits))
    return objective(targets).loss_N @ batch.weight_BT[0]


@pytest.mark.parametrize("name", ["hpd", "sft", "seqkd", "rkld", "jsd", "kd"])
def test_chunked_loss_with_padded_heads_equals_the_dense_loss(name):
    batch = make_batch(LENGTH, np.arange(LENGTH) % 5 > 1)
    student, teacher = make_model(0, 8, 64), make_model(1, 12, 72)
    loss_fn = functools.partial(
        compute_chunked_loss, ChunkedLossHead(VOCAB_SIZE, chunk_size=7), BUILT_IN[name]
    )
    sums, *gradients, _ = jax.jit(loss_fn)(batch, student, teacher)
    expected = jax.jit(
        jax.value_and_grad(functools.partial(compute_dense_loss, BUILT_IN[name]), argnums=1)
    )
    chex.assert_trees_all_close(
        (sums["loss"], tuple(gradients)), expected(batch, student, teacher), atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("target_count", [0, 3])
def test_non_finite_values_outside_targets_do_not_reach_the_gradient(target_count):
    is_target = np.arange(LENGTH) >= LENGTH - target_count
    student, teacher = make_model(0, 8, 64), make_model(1, 12, 72)
    student[0][0, ~is_target], teacher[0][0, ~is_target] = np.nan, -np.inf
    loss_fn = jax.jit(
        functools.partial(compute_chunked_loss, ChunkedLossHead(VOCAB_SIZE, 8), BUILT_IN["kd"])
    )
    outputs = loss_fn(make_batch(LENGTH, is_target), student, teacher)
    chex.assert_tree_all_finite(outputs)
    assert bool(outputs.d_head_VD.any()) == bool(target_count)


def test_each_position_of_each_sequence_samples_independently_from_q():
    length, q = 20_000, np.array([0.5, 0.3, 0.15, 0.05])

    def count_samples(targets):
        sampled = targets.student.sample(targets.key_N)
        return Loss(jnp.zeros(len(sampled)), {str(token): sampled == token for token in range(4)})

    model = np.ones((1, length, 1), np.float32), np.log(q, dtype=np.float32)[:, None]
    batch = make_batch(length, np.ones(length))
    sums = jax.jit(functools.partial(compute_chunked_loss, ChunkedLossHead(4, 512), count_samples))(
        batch, model, model
    )[0]
    counts = [round(float(sums[str(token)])) for token in range(4)]
    assert scipy.stats.chisquare(counts, q * length).pvalue > 0.01


@pytest.mark.parametrize("name", ["hpd", "kd"])
def test_compiled_memory_stays_far_below_tokens_times_vocabulary(name):
    length, vocab_size = 16_384, 32_768
    model = tuple(
        jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(1, length, 16), (vocab_size, 16)]
    )
    loss_fn = jax.jit(
        functools.partial(compute_chunked_loss, ChunkedLossHead(vocab_size, 128), BUILT_IN[name])
    )
    compiled = loss_fn.lower(make_batch(length, np.ones(length)), model, model).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * vocab_size / 10
