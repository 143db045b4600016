"""Collects a few of a step's sequences, with the objective's weight for each token."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.packing import Batch
from jaxdistill.distributed.sharding import to_hosts


def collect_token_weights(
    batch: Batch, weights: Sequence[jax.Array], chat: ChatFormat, count: int
) -> Iterator[dict[str, Any]]:
    """Yield the first `count` sequences of each domain. `weights` has an array per microbatch."""
    locations = {
        (microbatch.domain or "", int(index)): (microbatch, weight_BT)
        for microbatch, weight_BT in zip(batch.microbatches, to_hosts(list(weights)), strict=True)
        for index in np.unique(microbatch.sequence_BT[microbatch.weight_BT > 0])
    }
    for _, keys in itertools.groupby(sorted(locations), key=lambda key: key[0]):
        for domain, index in itertools.islice(keys, count):
            (microbatch, weight_BT), ids = locations[domain, index], batch.sequences[index].ids
            is_target_BT = (microbatch.sequence_BT == index) & (microbatch.weight_BT > 0)
            weight_T = np.full(len(ids), np.nan)
            weight_T[microbatch.positions_BT[is_target_BT] + 1] = weight_BT[is_target_BT]
            rounded = [float(f"{value:.4g}") if np.isfinite(value) else None for value in weight_T]
            tokens = chat.decode_tokens(ids)
            yield {"domain": microbatch.domain, "tokens": tokens, "weights": rounded}
