"""Counts the floating-point operations of a forward pass."""

import math

import jax
import numpy as np

from jaxdistill.models.decoder import Decoder


def count_forward_flops(model: Decoder, positions_BT: np.ndarray, weight_BT: np.ndarray) -> float:
    """Exclude padding, masked attention pairs, and logits where `weight_BT` is 0."""
    config = model.config
    matrix_size = sum(math.prod(w.shape) for w in jax.tree.leaves(model.layers) if w.ndim == 3)
    # Padding also has position 0, so first tokens are counted by the tokens at position 1.
    token_count = int(np.count_nonzero(positions_BT) + np.count_nonzero(positions_BT == 1))
    pair_count = config.num_layers * (int(positions_BT.sum(dtype=np.int64)) + token_count)
    if config.window:
        outside_window_BT = np.maximum(positions_BT + 1 - config.window, 0)
        pair_count -= len(config.local_layers) * int(outside_window_BT.sum(dtype=np.int64))
    attention_macs = pair_count * 2 * config.num_heads * config.head_dim
    head_macs = int(np.count_nonzero(weight_BT)) * config.vocab_size * config.hidden_size
    return 2.0 * (token_count * matrix_size + attention_macs + head_macs)
