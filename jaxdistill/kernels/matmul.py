"""A linear layer's matrix product, with operand layouts tuned for CPU."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier  # stops XLA from undoing a transpose
from jax.typing import DTypeLike

from jaxdistill.distributed.hardware import get_current_chip


def apply_weight(
    x_BTI: jax.Array, weight_OI: jax.Array, dtype: DTypeLike | None = None
) -> jax.Array:
    if x_BTI.shape[1] > get_current_chip().platform_config.max_transposed_matmul_tokens:
        return jnp.einsum("bti,oi->bto", x_BTI, weight_OI, preferred_element_type=dtype)
    # XLA's CPU backend repacks the right operand for each product. In decoding that would cost as
    # much as the arithmetic, so the weight goes on the left.
    x_IM = barrier(jax.lax.collapse(x_BTI, 0, 2).T)
    y_OM = barrier(jnp.matmul(weight_OI, x_IM, preferred_element_type=dtype))
    return y_OM.T.reshape(*x_BTI.shape[:2], -1)


def _compute_weight_gradient(x_MI: jax.Array, d_y_MO: jax.Array) -> jax.Array:
    return jnp.einsum("mo,mi->oi", d_y_MO, x_MI)


def _compute_weight_gradient_on_cpu(x_MI: jax.Array, d_y_MO: jax.Array) -> jax.Array:
    # XLA's CPU backend always transposes d_y, slowly. Transposing the narrower operand instead
    # reduces a layer's time by 20%.
    if x_MI.shape[1] < d_y_MO.shape[1]:
        return barrier(barrier(x_MI.T) @ d_y_MO).T
    return barrier(d_y_MO.T) @ x_MI


def _run_backward(residuals: tuple[jax.Array, ...], d_y_BTO: jax.Array) -> tuple[jax.Array, ...]:
    x_BTI, weight_OI = residuals
    d_weight_OI = jax.lax.platform_dependent(
        jax.lax.collapse(x_BTI, 0, 2),
        jax.lax.collapse(d_y_BTO, 0, 2),
        cpu=_compute_weight_gradient_on_cpu,
        default=_compute_weight_gradient,
    )
    return jnp.einsum("bto,oi->bti", d_y_BTO, weight_OI), d_weight_OI


project = jax.custom_vjp(lambda x, weight: apply_weight(x, weight))
project.defvjp(lambda x, weight: (apply_weight(x, weight), (x, weight)), _run_backward)
