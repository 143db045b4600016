"""A timeout for custom functions. It uses SIGALRM, so it requires the main thread."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from jaxdistill.utils.errors import UserError

_REPEAT_SECONDS = 0.1  # the alarm repeats, in case a bare `except` catches it


class ExecutionTimeout(BaseException):
    """Not an `Exception`, so that a custom function's `except Exception` does not catch it."""


def check_main_thread(seconds: float | None, key: str) -> None:
    if seconds and threading.current_thread() is not threading.main_thread():
        raise UserError(f"{key}={seconds} requires the main thread; set {key} to null")


@contextlib.contextmanager
def enforce_timeout(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return
    timed_out = False

    def handle_alarm(*_: object) -> None:
        nonlocal timed_out
        timed_out = True
        raise ExecutionTimeout

    previous_handler = signal.signal(signal.SIGALRM, handle_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    if timed_out:
        raise ExecutionTimeout
