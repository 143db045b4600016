"""Random keys that depend only on a seed and a purpose."""

import zlib

import jax


def derive_purpose_key(seed: int, purpose: str) -> jax.Array:
    """`purpose` is hashed, so changing its spelling changes a run's results."""
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))
