"""Moves microbatches to the devices, and attaches the states of each domain's teacher."""

import concurrent.futures
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax

from jaxdistill.data.packing import Microbatch
from jaxdistill.distributed.hardware import get_current_chip
from jaxdistill.distributed.sharding import to_devices
from jaxdistill.objectives.chunked_loss import ChunkedLossHead, TeacherStates
from jaxdistill.teachers.teacher import Teacher

Teachers = Mapping[str | None, Teacher]  # by domain, which is None in a run that has no domains


class TeacherBatch(NamedTuple):
    domain: str | None
    batch: Microbatch
    states: TeacherStates | None


def attach_teacher_states(
    microbatches: Iterable[Microbatch], teachers: Teachers, head: ChunkedLossHead, normalize: bool
) -> Iterator[TeacherBatch]:
    """Cache I/O runs between items, so it overlaps with the devices' work on the previous one."""

    def offload_teachers(active: Teacher | None) -> None:
        for teacher in set(teachers.values()) - {active}:
            teacher.offload_weights()

    def iterate_batches() -> Iterator[TeacherBatch]:
        for host_batch in microbatches:
            batch = to_devices(host_batch.arrays, "BT")
            if not teachers:
                yield TeacherBatch(host_batch.domain, batch, None)
                continue
            offload_teachers(active=(teacher := teachers[host_batch.domain]))
            with teacher.provide_states(host_batch, batch, head, normalize) as states:
                yield TeacherBatch(host_batch.domain, batch, states)
        offload_teachers(active=None)

    # With several devices, two threads could start collectives in different orders and deadlock.
    prefetches = get_current_chip().platform_config.prefetches_teacher_states
    if teachers and prefetches and jax.sharding.get_mesh().size == 1:
        return _prefetch_batches(iterate_batches())
    return iterate_batches()


def _prefetch_batches(batches: Iterator[TeacherBatch]) -> Iterator[TeacherBatch]:
    mesh = jax.sharding.get_mesh()

    def fetch_batch() -> TeacherBatch | None:
        with jax.set_mesh(mesh):  # the current mesh is thread-local
            return next(batches, None)

    with concurrent.futures.ThreadPoolExecutor(max_workers=1) as executor:
        future = executor.submit(fetch_batch)
        while batch := future.result():
            future = executor.submit(fetch_batch)
            yield batch
