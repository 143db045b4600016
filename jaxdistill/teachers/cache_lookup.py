"""Converts between one microbatch's teacher states and the cache's record for each sequence.

Each host reads and writes only the packed sequences on its local devices.
"""

import functools

import jax
import numpy as np
import xxhash
from jax.sharding import NamedSharding

from jaxdistill.data.packing import Microbatch, TokenSequence
from jaxdistill.distributed import hosts
from jaxdistill.distributed.sharding import get_activation_spec, to_devices
from jaxdistill.objectives.chunked_loss import TeacherStates
from jaxdistill.teachers.cache_store import CacheRecord, CacheStore


class CacheLookup:
    def __init__(self, store: CacheStore, batch: Microbatch):
        self._store, self._shape = store, batch.tokens_BT.shape
        sharding = NamedSharding(jax.sharding.get_mesh(), get_activation_spec("B"))
        local_indices = sharding.addressable_devices_indices_map(self._shape).values()
        self._locations = [
            (_hash_sequence(sequence), packed_index, slots_N)
            for packed_index in sorted({index[0].start or 0 for index in local_indices if index})
            for sequence, slots_N in batch.iterate_loss_slots(packed_index)
        ]
        self._keys = {key for key, _, _ in self._locations}
        self._hits = store.read_records(self._keys)
        self._computed: TeacherStates | None = None

    def is_hit_on_all_hosts(self) -> bool:
        """The teacher's forward pass must run on all hosts or on none."""
        return hosts.all_reduce_and(len(self._hits) == len(self._keys))

    def fill_misses(self, computed: TeacherStates) -> TeacherStates:
        """Return the cached states, with `computed` for the sequences that have none.

        Packing affects rounding, so a resumed step is bit-identical only if cached states win.
        """
        self._computed = computed
        if not self._hits and len(self._keys) == len(self._locations):
            return computed
        return self.assemble_states(computed.head_VD)

    def assemble_states(self, head_VD: jax.Array) -> TeacherStates:
        records = self._hits | self._new_records
        hidden_BTD = np.zeros((*self._shape, self._store.hidden_size), self._store.dtype)
        log_normalizer_BT = np.zeros(self._shape, np.float32)
        for key, index, slots_N in self._locations:
            hidden_BTD[index, slots_N], log_normalizer_BT[index, slots_N] = records[key]
        arrays: tuple[jax.Array, jax.Array] = to_devices((hidden_BTD, log_normalizer_BT), "B")
        return TeacherStates(*arrays, head_VD)

    def write_misses(self) -> None:
        if keys := sorted(filter(self._store.should_write, self._keys - self._hits.keys())):
            self._store.write_records({key: self._new_records[key] for key in keys})

    @functools.cached_property
    def _new_records(self) -> dict[str, CacheRecord]:
        if self._computed is None:
            return {}
        hidden_TD, log_normalizer_T = map(_fetch_local_shards, self._computed[:2])
        return {
            key: CacheRecord(hidden_TD[index][slots_N], log_normalizer_T[index][slots_N])
            for key, index, slots_N in self._locations
            if key not in self._hits
        }


def _hash_sequence(sequence: TokenSequence) -> str:
    ids, is_response = sequence.ids.astype("<i4"), sequence.is_response.astype(bool)
    return xxhash.xxh3_128_hexdigest(ids.tobytes() + is_response.tobytes())


def _fetch_local_shards(array: jax.Array | None) -> dict[int, np.ndarray]:
    assert array is not None
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return {index: data[0] for index, data in jax.device_get(shards).items()}
