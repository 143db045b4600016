"""Setup for all commands. They import JAX late, so that `--help` and config errors are fast."""

import argparse
import contextlib
import inspect
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import caches

_CACHE_DIR_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_CACHE_THRESHOLD_VARIABLE = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    config_help = "YAML config file, or the name of a shipped config, such as quickstart."
    parser.add_argument("config", metavar="CONFIG", help=config_help)
    override_help = "Overrides of config keys, such as train.steps=100."
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=override_help)


@contextlib.contextmanager
def run_command() -> Iterator[None]:
    """Configure the libraries, and exit on a `UserError` with its message and no traceback."""
    _configure_compilation_cache()
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX rejects setting both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # JAX's default is 0.75
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # about missing PyTorch
    # `python -m` can import plugins from the working directory, and so must the console script.
    sys.path.append(os.getcwd())
    # Orbax re-raises a failure, but its threads and abandoned reads also each log a traceback.
    sys.unraisablehook = _report_unraisable
    for name in "absl", "asyncio", "concurrent.futures":
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    try:
        yield
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # a normal exit would flush the pipe and fail again
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))


def _configure_compilation_cache() -> None:
    """Set JAX's cache variables. An unwritable directory is reported, and then only read."""
    default_directory = str(caches.get_compilation_cache_directory())
    directory = os.environ.setdefault(_CACHE_DIR_VARIABLE, default_directory)
    # Most inference programs compile in less than JAX's default threshold of one second.
    os.environ.setdefault(_CACHE_THRESHOLD_VARIABLE, "0.1")
    try:
        if directory == default_directory:
            caches.create_private_directory(Path(directory), "XDG_CACHE_HOME")
        elif directory and "://" not in directory:
            caches.create_writable_directory(Path(directory), _CACHE_DIR_VARIABLE)
    except UserError as error:
        print(f"warning: {error} Compiled programs will not be cached.", file=sys.stderr)
        os.environ[_CACHE_THRESHOLD_VARIABLE] = "inf"
        if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):
            os.environ[_CACHE_DIR_VARIABLE] = ""


def _report_unraisable(failure: Any) -> None:
    """Report `failure`, unless it is from a read that Orbax abandoned after another failed."""
    if not inspect.iscoroutine(failure.object) and str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)
