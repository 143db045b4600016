"""Builds the learning-rate schedule and the optax optimizer."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jaxdistill.config.schema import OptimizerConfig
from jaxdistill.models.weights import is_matrix, is_stacked
from jaxdistill.utils.errors import UserError

_DEFAULT_WARMUP_RATIO = 0.03


def build_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Return linear warmup and cosine decay by update count. The first rate is above 0."""
    warmup = config.warmup_steps
    if warmup is None:
        warmup = math.floor(_DEFAULT_WARMUP_RATIO * steps)
    peak = config.learning_rate
    decay = optax.cosine_decay_schedule(peak, max(steps - 1 - warmup, 1), config.final_rate_ratio)
    return optax.join_schedules([lambda step: peak * (step + 1) / max(warmup, 1), decay], [warmup])


def build_optimizer(
    config: OptimizerConfig, schedule: optax.Schedule, weights: Mapping[str, Any]
) -> optax.GradientTransformation:
    """Build the optimizer, and validate its options on the shapes of `weights`."""
    factory = getattr(optax, config.name, None) or getattr(optax.contrib, config.name, None)
    if not callable(factory) or "learning_rate" not in inspect.signature(factory).parameters:
        raise UserError(f"optax has no optimizer named {config.name!r}", key="optimizer.name")
    parameters = inspect.signature(factory).parameters
    arguments: dict[str, Any] = {"learning_rate": schedule}
    if "weight_decay" in parameters:
        arguments["weight_decay"] = config.weight_decay
    elif config.weight_decay:
        message = f"optax.{config.name} has no weight decay; expected 0, got {config.weight_decay}"
        raise UserError(message, key="optimizer.weight_decay")
    for mask in {"mask", "weight_decay_mask"} & set(parameters):
        arguments[mask] = lambda weights: {name: is_matrix(name) for name in weights}
    try:
        optimizer = _vmap_over_layers(factory(**arguments, **config.options))
        jax.eval_shape(lambda w: optimizer.update(w, optimizer.init(w), w), weights)
    except (TypeError, ValueError) as error:
        message = f"optax.{config.name} fails with options {config.options}: {error}"
        raise UserError(message, key="optimizer") from error
    return optimizer


def _vmap_over_layers(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Apply `optimizer` to each layer's weights separately, not to the stacked array.

    This matters for those that use a weight's norm or factors, such as LAMB, Adafactor and Muon.
    """

    def split_stacked(weights: Any) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        stacked = {name: weight for name, weight in weights.items() if is_stacked(name)}
        return stacked, {name: weights[name] for name in weights if name not in stacked}

    def init(weights: Any) -> Any:
        stacked, rest = split_stacked(weights)
        return {"layers": jax.vmap(optimizer.init)(stacked), "rest": optimizer.init(rest)}

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        (d_stacked, d_rest), (stacked, rest) = split_stacked(gradients), split_stacked(weights)
        stacked, stacked_state = jax.vmap(optimizer.update)(d_stacked, state["layers"], stacked)
        rest, rest_state = optimizer.update(d_rest, state["rest"], rest)
        return stacked | rest, {"layers": stacked_state, "rest": rest_state}

    return optax.GradientTransformation(init, update)
