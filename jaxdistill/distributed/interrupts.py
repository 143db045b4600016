"""Defers SIGTERM and SIGINT to points where the training loop can stop safely."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxdistill.distributed import hosts
from jaxdistill.utils.errors import Interrupted


class StopRequest:
    def __init__(self) -> None:
        self._local_signal = 0
        self._global_signal: Any = 0  # the maximum over hosts, computed asynchronously

    def check_signal(self) -> None:
        """Raise `Interrupted` on all hosts, one call late so that the all-reduce does not block."""
        if signal_number := int(self._global_signal):
            raise Interrupted(signal_number)
        self._global_signal = hosts.all_reduce_max(self._local_signal)
        if jax.process_count() == 1:
            self.check_local_signal()

    def check_signal_blocking(self) -> None:
        """Like `check_signal`, without the delay, which would miss a signal after the last step."""
        self._global_signal = hosts.all_reduce_max(self._local_signal)
        self.check_signal()

    def check_local_signal(self) -> None:
        """Raise `Interrupted` on this host only; for use inside `hosts.synchronize_errors`."""
        if self._local_signal:
            raise Interrupted(self._local_signal)

    def make_interruptible[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.check_signal()
            yield item

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # others get no signals
        signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        old_handlers = {number: signal.signal(number, self._record_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        self._local_signal = signal_number
        # A second SIGINT terminates the process. A second SIGTERM does not, because a scheduler
        # and a wrapper script often send one each.
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
