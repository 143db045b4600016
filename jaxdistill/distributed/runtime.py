"""Process-wide settings that a run needs."""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxdistill.config.common import ComputeDtype, DistributedConfig, InferenceConfig
from jaxdistill.config.keys import flatten_config
from jaxdistill.config.schema import Config
from jaxdistill.distributed import hosts
from jaxdistill.distributed.hardware import Chip, Hardware
from jaxdistill.utils.errors import UserError

# glibc's mallopt parameters, and their defaults.
_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024
_M_MMAP_MAX, _DEFAULT_MMAP_MAX = -4, 65536
_retain_lock = threading.Lock()  # makes a nested `retain_freed_memory` a no-op


def resolve_compute_dtype(name: ComputeDtype, chip: Chip) -> jnp.dtype:
    return jnp.dtype(chip.platform_config.compute_dtype if name == "auto" else name)


def initialize_runtime[C: Config | InferenceConfig](config: C) -> tuple[Hardware, C]:
    """Return the devices of all hosts, and `config` without its host-specific `distributed`."""
    # Must be set before JAX initializes its backends. See `retain_freed_memory` for the reason.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    hosts.initialize_cluster(config.distributed)
    shared_config: Any = config.model_copy(update={"distributed": DistributedConfig()})
    hosts.check_equal_across_hosts(flatten_config(shared_config))
    return Hardware.detect(), shared_config


@contextlib.contextmanager
def use_mesh(mesh: Mesh, dtype: ComputeDtype) -> Iterator[None]:
    # By default, accelerators multiply float32 matrices at a lower precision.
    precision = "highest" if dtype == "float32" else None
    with jax.set_mesh(mesh), jax.default_matmul_precision(precision):
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Match the message, because XLA has no exception type for it and libraries wrap its errors."""
    text = f"{error} {error.__cause__}"
    is_excluded = isinstance(error, UserError | OSError)  # a full disk gives the same status
    return not is_excluded and ("RESOURCE_EXHAUSTED" in text or "Out of memory" in text)


@contextlib.contextmanager
def explain_out_of_memory(get_advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"a device ran out of memory. {get_advice()}\nXLA: {cause}") from error


@contextlib.contextmanager
def retain_freed_memory() -> Iterator[None]:
    """On CPU, make glibc keep freed memory instead of returning it to the system.

    XLA reallocates its scratch space for each call, and the page faults take 10% of a step. glibc
    retains large blocks only for the main thread, so dispatch must be synchronous.
    """
    is_supported = jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc"
    if not is_supported or _retain_lock.locked():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        with _retain_lock:
            yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)
