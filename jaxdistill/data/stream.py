"""The order of examples. A step's rows depend only on the config and the step's index.

Rows are chosen from one random-access Grain dataset and packed afterwards, so a checkpoint needs
no data position, and the mesh does not affect what a step trains on.
"""

from collections.abc import Sequence

import grain
import numpy as np

from jaxdistill.config.schema import TrainConfig
from jaxdistill.data.packing import Batch, Packer
from jaxdistill.data.splits import DatasetSplit, Row


def build_training_rows(
    splits: Sequence[DatasetSplit], train: TrainConfig, shuffle: bool, seed: int
) -> grain.MapDataset[list[Row]]:
    """Item i is the rows of step i + 1. With `epochs`, the last one may be short."""

    def repeat_rows(group: Sequence[DatasetSplit], source_index: int) -> grain.MapDataset[Row]:
        rows = concatenate_splits(group)
        # Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
        [shuffle_seed] = np.random.SeedSequence([seed, source_index]).generate_state(1).tolist()
        return (rows.shuffle(seed=shuffle_seed) if shuffle else rows).repeat()

    if splits[0].source.weight is None:
        stream = repeat_rows(splits, 0)
    else:
        sources = [repeat_rows([split], index) for index, split in enumerate(splits)]
        stream = grain.MapDataset.mix(sources, [split.source.weight or 0 for split in splits])
    return stream[: count_examples(splits, train)].batch(train.batch_size, batch_fn=list)


def count_examples(splits: Sequence[DatasetSplit], train: TrainConfig) -> int:
    if train.steps:
        return train.steps * train.batch_size
    return max(1, round((train.epochs or 1) * sum(map(len, splits))))


def count_epochs(splits: Sequence[DatasetSplit], train: TrainConfig) -> list[float]:
    """Return the number of passes over each of `splits`."""
    weights = [split.source.weight or len(split) for split in splits]
    example_count, total_weight = count_examples(splits, train), sum(weights)
    pairs = zip(splits, weights, strict=True)
    return [example_count * weight / (total_weight * len(split)) for split, weight in pairs]


def pack_responses(packer: Packer, rows: Sequence[Row]) -> Batch:
    return packer.pack([row.example for row in rows], [row.domain for row in rows])


def prefetch_batches(batches: grain.MapDataset[Batch]) -> grain.IterDataset[Batch]:
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))


def concatenate_splits(splits: Sequence[DatasetSplit]) -> grain.MapDataset[Row]:
    return grain.MapDataset.concatenate([grain.MapDataset.source(split) for split in splits])
