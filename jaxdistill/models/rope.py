"""Rotary position embeddings, with the scalings that the supported families use."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


def _scale_llama3(frequencies: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """Divide low frequencies by `factor`, keep high ones, and interpolate between them."""
    rotations = settings["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    bounds = settings["low_freq_factor"], settings["high_freq_factor"]
    return frequencies * np.interp(rotations, bounds, (1 / settings["factor"], 1))


def _scale_yarn(frequencies: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """YaRN (Peng et al., arXiv 2309.00071), with `transformers`' ramp over channel pairs."""
    pair_count = len(frequencies)

    def find_pair_index(rotation_count: float) -> float:
        period = settings["original_max_position_embeddings"] / rotation_count
        return pair_count * math.log(period / (2 * math.pi), settings["rope_theta"])

    low = find_pair_index(settings.get("beta_fast") or 32)
    high = find_pair_index(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pair_count - 1)
    ramp = np.clip((np.arange(pair_count) - low) / ((high - low) or 0.001), 0, 1)
    return frequencies * (1 - ramp + ramp / settings["factor"])


def _compute_attention_factor(settings: Mapping[str, Any]) -> float:
    if settings["rope_type"] != "yarn":
        return 1.0
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    slope = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + slope * settings["mscale"]) / (1 + slope * settings["mscale_all_dim"])
    return 1 + slope


SCALINGS: dict[str, Callable[[np.ndarray, Mapping[str, Any]], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings["factor"],
    "llama3": _scale_llama3,
    "yarn": _scale_yarn,
}


class RopeFrequencies(NamedTuple):
    radians: tuple[float, ...] = ()  # per position, for each pair of channels
    attention_factor: float = 1.0  # multiplies the rotated queries and keys


def compute_rope_frequencies(head_dim: int, settings: Mapping[str, Any]) -> RopeFrequencies:
    """Compute the scaled frequencies from a config's `rope_parameters`."""
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    scaled = SCALINGS[settings["rope_type"]](frequencies, settings)
    return RopeFrequencies(tuple(scaled.tolist()), _compute_attention_factor(settings))


class RotaryEmbedding(NamedTuple):
    """The cosines and sines at each position, computed once for all layers."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def from_positions(cls, positions_BT: jax.Array, frequencies: RopeFrequencies) -> Self:
        angles = positions_BT[:, :, None, None, None] * jnp.array(frequencies.radians, jnp.float32)
        cos, sin = (frequencies.attention_factor * trig(angles) for trig in (jnp.cos, jnp.sin))
        # Without the barrier, XLA would compute them again for every head.
        return cls(*jax.lax.optimization_barrier((cos, sin)))

    def __call__(self, x_BTKGH: jax.Array) -> jax.Array:
        first, second = jnp.split(x_BTKGH, 2, axis=-1)
        halves = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(halves, axis=-1).astype(x_BTKGH.dtype)
