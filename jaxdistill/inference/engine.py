"""Continuous batching: a finished sequence releases its KV cache pages to a waiting request."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import get_mesh
from jax.typing import DTypeLike

from jaxdistill.distributed.sharding import count_batch_shards
from jaxdistill.inference.model_runner import DecodeWeights, ModelRunner, PrefillBatch
from jaxdistill.inference.request import Completion, Request
from jaxdistill.inference.sampling import SamplingParams
from jaxdistill.inference.scheduler import Scheduler
from jaxdistill.inference.scheduler_config import SchedulerConfig, round_up_to_bucket
from jaxdistill.kernels.kv_cache import DecodeBatch

_PREFILL_LENGTH_RATIO = 16  # of `max_prefill_tokens` to the shortest padded prefill


@dataclasses.dataclass(frozen=True)
class InferenceEngine:
    sampling_params: SamplingParams
    scheduler_config: SchedulerConfig
    dtype: DTypeLike

    def generate(
        self, weights: DecodeWeights, requests: Iterable[Request], key: jax.Array
    ) -> Iterator[list[Completion]]:
        """After each scheduler step, yield the completions that finished in it, in any order.

        `requests` is consumed lazily, as capacity becomes available.
        """
        config, params = self.scheduler_config, self.sampling_params
        decoder_config, shard_count = weights.non_layer.config, count_batch_shards(get_mesh())
        runner = ModelRunner(decoder_config, self.dtype, params, config.attention_group_size)
        schedulers = [Scheduler(config, params.stop_token_ids) for _ in range(shard_count)]
        cache = runner.allocate_cache(shard_count, config.page_count, config.page_size)
        waiting = (part for request in requests for part in self._split_request(request))
        request = next(waiting, None)
        while request or any(scheduler.sequences for scheduler in schedulers):
            needs_prefill = False
            while request and (available := [s for s in schedulers if s.can_admit(request)]):
                min(available, key=lambda scheduler: len(scheduler.sequences)).admit(request)
                request, needs_prefill = next(waiting, None), True
            completions: list[Completion] = []
            if needs_prefill:
                runner.prefill(weights, cache, self._schedule_prefill(schedulers))
            else:
                batch, step_count = self._schedule_decode(schedulers)
                outputs = _stack_trees(runner.decode(weights, cache, batch, key, step_count), 2)
                for scheduler, ids, log_mu in zip(schedulers, *outputs, strict=True):
                    completions += scheduler.append_tokens(ids, log_mu)
            yield completions

    def _split_request(self, request: Request) -> Iterator[Request]:
        """Split a request whose samples do not all fit in one scheduler."""
        config, samples = self.scheduler_config, request.sample_indices
        shared, private = config.count_pages(len(request.ids), request.max_new_tokens)
        if shared + private > config.max_pages_per_seq:
            raise ValueError(f"{shared + private} pages exceed {config.max_pages_per_seq=}")
        max_samples = min(config.max_num_seqs, (config.page_count - shared) // private)
        for start in range(0, len(samples), max_samples):
            yield request._replace(sample_indices=samples[start : start + max_samples])

    def _schedule_prefill(self, schedulers: list[Scheduler]) -> PrefillBatch:
        rows = [scheduler.pop_prefill_row() for scheduler in schedulers]
        min_length = self.scheduler_config.max_prefill_tokens // _PREFILL_LENGTH_RATIO
        length = round_up_to_bucket(max(min_length, *map(len, rows)))
        return _stack_trees([row.pad_to_length(length) for row in rows])

    def _schedule_decode(self, schedulers: list[Scheduler]) -> tuple[DecodeBatch, int]:
        """Return the next batch and the number of steps to decode it for."""
        running = [scheduler.running for scheduler in schedulers]
        batch_size = round_up_to_bucket(max(map(len, running)))
        batch = _stack_trees([scheduler.build_decode_row(batch_size) for scheduler in schedulers])
        remaining_tokens = max(sequence.remaining_tokens for row in running for sequence in row)
        return batch, min(self.scheduler_config.num_decode_steps, remaining_tokens)


def _stack_trees(trees: Sequence[Any], axis: int = 0) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *trees)
