"""Times a step, and the part of it that JAX spent tracing and compiling."""

import contextlib
import time
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def measure_time() -> Iterator[dict[str, float]]:
    """Yield a dict that contains `step_seconds` and `compile_seconds` after the block."""
    spans: list[tuple[float, float]] = []

    def record_span(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    times: dict[str, float] = {}
    start = time.perf_counter()
    jax.monitoring.register_event_time_span_listener(record_span)
    try:
        yield times
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_span)
    times.update(step_seconds=time.perf_counter() - start, compile_seconds=_measure_union(spans))


def _measure_union(spans: list[tuple[float, float]]) -> float:
    """Return the length of the union of `spans`. They overlap when traced functions are nested."""
    total = latest_end = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, latest_end))
        latest_end = max(latest_end, end)
    return total
