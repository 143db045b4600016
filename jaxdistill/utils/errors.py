"""Exceptions that end a command without a traceback, and the naming of config keys in them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_key_formatter: ContextVar[Callable[[str], str] | None] = ContextVar("key_formatter", default=None)


class UserError(Exception):
    """Invalid input. If config key `key` is at fault, the message starts with its name."""

    def __init__(self, message: str = "", *, key: str | None = None):
        super().__init__(f"{format_key(key)}: {message}" if key else message)
        self.key = key


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. `train` saves a checkpoint before it raises this."""

    def __init__(self, signal_number: int):
        self.signal_number = signal_number


@contextlib.contextmanager
def prefix_errors(prefix: str = "", *, key: str | None = None) -> Iterator[None]:
    """Prefix each `UserError` with a location such as a file and line, or with a config `key`."""
    try:
        yield
    except UserError as error:
        prefixed = UserError(f"{format_key(key) if key else prefix}: {error}")
        prefixed.key = key or error.key
        raise prefixed from error


def format_key(key: str) -> str:
    """Return the running command's name for a config key, such as --model for student.model."""
    formatter = _key_formatter.get()
    return formatter(key) if formatter else key


def has_training_keys() -> bool:
    """Return whether a message may suggest keys that `generate` and `evaluate` do not have."""
    return _key_formatter.get() is None


@contextlib.contextmanager
def use_key_formatter(formatter: Callable[[str], str]) -> Iterator[None]:
    """Make `format_key` call `formatter`. If calls are nested, the outermost one applies."""
    token = _key_formatter.set(_key_formatter.get() or formatter)
    try:
        yield
    finally:
        _key_formatter.reset(token)
