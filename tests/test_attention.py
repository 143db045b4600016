import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.kernels.attention import attend, fused, splash
from jaxdistill.kernels.attention.mask import NONE, SOME, TreeAttentionMask

pytestmark = pytest.mark.usefixtures("mesh")

LENGTH = 384
WINDOW = 150  # so that blocks are fully, partially and not at all visible


def attend_dense(query, key, value, visible):
    flat_query = query.reshape(*query.shape[:2], -1, query.shape[-1])
    return jax.nn.dot_product_attention(flat_query, key, value, mask=visible[:, None]).reshape(
        query.shape
    )


def add_gradients(function):
    def call_attention(query, key, value, mask_inputs):
        output, backward = jax.vjp(
            lambda *inputs: function(*inputs, mask_inputs), query, key, value
        )
        return output, backward(jnp.cos(query))

    return jax.jit(call_attention)


def wrap_kernel(kernel, window=None):
    """Call `kernel` as the scan over layers does, with `is_local` known only at run time."""

    def call_attention(query, key, value, mask_inputs):
        positions, is_local = mask_inputs
        mask = TreeAttentionMask.from_positions(positions, window)
        return kernel(query, key, value, mask.apply_window_if(is_local) if window else mask)

    return add_gradients(call_attention)


DENSE = add_gradients(attend_dense)


@st.composite
def generate_row(draw, shares_prefixes):
    """Return positions and a dense mask of sequences that each branch from the previous one."""
    branch_points = draw(
        st.dictionaries(st.integers(1, LENGTH - 1), st.floats(0, shares_prefixes), max_size=8)
    )
    path, positions, visible = [], [], np.zeros((LENGTH, LENGTH), bool)
    for index in range(LENGTH):
        path = [*path[: int(branch_points.get(index, 1) * len(path))], index]
        positions.append(len(path) - 1)
        visible[index, path] = True
    return np.array(positions), visible


# Without a window, other tests cover blockwise attention and splash, end to end.
@pytest.mark.parametrize(
    ("attention_fn", "window", "shares_prefixes"),
    [
        pytest.param(wrap_kernel(attend, WINDOW), WINDOW, True, id="blockwise"),
        pytest.param(wrap_kernel(splash.attend, WINDOW), WINDOW, False, id="splash"),
        pytest.param(wrap_kernel(fused.attend, WINDOW), WINDOW, True, id="gpu_kernels"),
        pytest.param(wrap_kernel(fused.attend), LENGTH, True, id="gpu_kernels_without_a_window"),
    ],
)
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.data())
def test_attention_equals_dense_in_value_and_gradient(attention_fn, window, shares_prefixes, data):
    two_rows = [data.draw(generate_row(shares_prefixes)) for _ in range(2)]
    positions, visible = map(np.stack, zip(*two_rows, strict=True))
    is_in_window = positions[:, :, None] - positions[:, None] < window
    rng = np.random.default_rng(0)
    query = rng.normal(size=(2, LENGTH, 2, 3, 8)).astype(np.float32)
    inputs = query, *rng.normal(size=(2, 2, LENGTH, 2, 8)).astype(np.float32)
    for is_local, mask in (True, visible & is_in_window), (False, visible):
        expected = DENSE(*inputs, mask)
        chex.assert_trees_all_close(
            attention_fn(*inputs, (positions, is_local)), expected, atol=5e-5
        )


@pytest.mark.parametrize(
    ("hardware", "platform", "kernel"),
    [("v5e-8", "tpu", "splash_mha"), ("8xH100", "cuda", "triton")],
)
def test_kernels_lower_with_a_window(hardware, platform, kernel):
    query, key = (
        jax.ShapeDtypeStruct((8, 1024, *heads, 128), jnp.bfloat16) for heads in [(1, 2), (1,)]
    )
    mask_inputs = jax.ShapeDtypeStruct((8, 1024), jnp.int32), True
    mesh = Hardware.from_name(hardware).create_mesh(MeshShape(fsdp=8))
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        traced = wrap_kernel(attend, WINDOW).trace(query, key, key, mask_inputs)
        assert kernel in traced.lower(lowering_platforms=(platform,)).as_text()


def test_window_covers_the_shared_prefix_and_skips_masked_blocks():
    mask = TreeAttentionMask.from_positions(np.array([[0, 1, 2, 3, 4, 5, 2, 3]]), window=3)
    assert mask.starts.tolist() == [[0, 0, 0, 1, 2, 3, 0, 1]]
    assert mask.classify_blocks(2, 2)[0].tolist() == [
        [SOME, NONE, NONE, NONE],
        [SOME, SOME, NONE, NONE],
        [NONE, SOME, SOME, NONE],
        [SOME, NONE, NONE, SOME],
    ]


def test_no_length_by_length_array_exists():
    length = 16_384
    query, key = (
        jax.ShapeDtypeStruct((1, length, *heads, 8), jnp.float32) for heads in [(1, 2), (1,)]
    )
    compiled = (
        wrap_kernel(attend, WINDOW)
        .lower(query, key, key, (np.arange(length)[None], True))
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < length * length / 10
