"""Cluster initialization and collectives across hosts.

Every host runs the same program, so all must call these functions in the same order.
"""

import contextlib
import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.clusters import GceTpuCluster, GkeTpuCluster
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxdistill.config.common import DistributedConfig
from jaxdistill.utils import files
from jaxdistill.utils.errors import Interrupted, UserError
from jaxdistill.utils.files.caches import get_compilation_cache_directory

_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
_LOOKUP_ATTEMPTS = 3


def initialize_cluster(config: DistributedConfig) -> None:
    """Connect to the other hosts, if any. Call it before JAX initializes its backends."""
    settings = get_cluster_settings(config, os.environ)
    if settings is None or jax.distributed.is_initialized():
        return
    # JAX's preemption service would intercept SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**settings, shutdown_timeout_seconds=60)
    if jax.process_count() == 1:
        return
    # A collective is matched across hosts by its executable's fingerprint, which covers the Python
    # stack that compiled it. Hosts whose stacks differ would deadlock, as would one that loads
    # another stack's executable from the persistent cache.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    # Only the primary host writes the cache, and GPUs hang if it alone then skips a compilation.
    default_directory = str(get_compilation_cache_directory())
    if jax.config.values["jax_compilation_cache_dir"] == default_directory:
        jax.config.update("jax_enable_compilation_cache", False)
    sys.excepthook = _exit_immediately


def get_cluster_settings(
    config: DistributedConfig, environment: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the arguments of `jax.distributed.initialize`, or None outside a cluster.

    Only a machine with a TPU queries the cloud's metadata server.
    """
    if config.num_processes == 1:
        return None
    if address := config.coordinator:
        return {
            "coordinator_address": address,
            "num_processes": config.num_processes,
            "process_id": config.process_id,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": environment.get("JAX_COORDINATOR_BIND_ADDRESS")
            or _get_bind_address(address),
        }
    if (task_count := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        # By default JAX restricts a task to the GPU of its local rank. An empty list allows all.
        has_single_gpu = "," not in environment.get("CUDA_VISIBLE_DEVICES", ",")
        is_only_task_on_node = task_count == int(environment.get("SLURM_STEP_NUM_NODES", 1))
        return {
            "cluster_detection_method": "slurm",
            "local_device_ids": [] if is_only_task_on_node or has_single_gpu else None,
        }
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return None
    return {} if GkeTpuCluster.is_env_present() or GceTpuCluster.is_env_present() else None


def _get_bind_address(coordinator: str) -> str | None:
    """Return `coordinator`, or None (all interfaces) if other hosts could not reach it there."""
    hostname = coordinator.rpartition(":")[0].strip("[]")
    family = socket.AF_INET6 if ":" in hostname else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.bind((hostname, 0))
            is_loopback = ipaddress.ip_address(probe.getsockname()[0]).is_loopback
    except OSError:  # a NAT or service address, which no local interface has
        return None
    # Debian resolves a machine's own name to 127.0.1.1.
    return None if is_loopback and not coordinator.startswith(_LOOPBACK_PREFIXES) else coordinator


def _exit_immediately(*exception: Any) -> None:
    """A normal exit would deadlock: it waits for the other hosts, which wait for this one."""
    sys.__excepthook__(*exception)
    sys.stderr.flush()
    os._exit(1)


def is_primary_host() -> bool:
    return jax.process_index() == 0


def all_gather(value: Any) -> list[Any]:
    """Return every host's `value`, serialized through JSON."""
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = 1 << int(all_reduce_max(len(payload))).bit_length()  # limits recompilation
    padded = np.pad(payload, (0, size - len(payload)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def all_reduce_and(value: bool) -> bool:
    return not all_reduce_max(not value)


def all_reduce_max(number: int) -> Any:
    """Return the maximum over the hosts. The call is asynchronous until the result is read."""
    if jax.process_count() == 1:
        return number
    with jax.set_mesh(Mesh(np.array(jax.devices()), "devices")):
        sharding = jax.NamedSharding(jax.sharding.get_mesh(), PartitionSpec("devices"))
        shard = np.array([number], np.int32)
        return jax.make_array_from_callback((jax.device_count(),), sharding, lambda _: shard).max()


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Raise one host's user error or interrupt on all hosts. The block must use no collective."""
    try:
        yield
    except Interrupted as interrupt:
        _raise_first_error(interrupt.signal_number, interrupt)
    except (UserError, OSError) as error:
        _raise_first_error(str(error), error)
    else:
        _raise_first_error(None, None)


def _raise_first_error(reason: str | int | None, local_error: BaseException | None) -> None:
    reasons = all_gather(reason)
    if local_error and len(set(reasons)) == 1:
        raise local_error
    for host, cause in enumerate(reasons):
        if isinstance(cause, int):
            raise Interrupted(cause)
        if cause is not None:
            raise UserError(f"host {host}: {cause}")


def run_on_primary_host[T](function: Callable[[], T]) -> T:
    """Call `function` on the primary host only, and broadcast its result through JSON."""
    with synchronize_errors():
        result = function() if is_primary_host() else None
    return all_gather(result)[0]


@contextlib.contextmanager
def enter_on_primary_host[T](
    create_context: Callable[[], contextlib.AbstractContextManager[T]],
) -> Iterator[T | None]:
    """Enter the context on the primary host only. The other hosts get None."""
    with contextlib.ExitStack() as stack:
        with synchronize_errors():
            value = stack.enter_context(create_context()) if is_primary_host() else None
        yield value
        with synchronize_errors():
            stack.close()


def check_equal_across_hosts(values: Mapping[str, Any]) -> None:
    """Raise if `values` differ, since the hosts would then diverge or deadlock."""
    first, *others = all_gather(values)
    for host, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(f"hosts 0 and {host} differ in {', '.join(keys)}")


def is_shared_directory(directory: Path) -> bool:
    """Return whether all hosts can read what the primary host writes to `directory`."""
    if jax.process_count() == 1 or files.is_remote(directory):
        return True

    def create_probe() -> Any:
        directory.mkdir(parents=True, exist_ok=True)
        return files.create_temporary_directory(directory)

    with enter_on_primary_host(create_probe) as probe:
        name = all_gather(probe and probe.name)[0]
        return all_reduce_and(_wait_for_path(directory / name))


def _wait_for_path(path: Path) -> bool:
    """NFS caches a failed lookup until the parent directory is listed again."""
    for _ in range(_LOOKUP_ATTEMPTS):
        for directory in reversed(path.parents):
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                next(entries, None)
        if os.path.exists(path):
            return True
        time.sleep(1)
    return False


def map_across_hosts[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Process each item on exactly one host, because `function` may be nondeterministic."""
    count = jax.process_count()
    with synchronize_errors():
        results = list(map(function, items[jax.process_index() :: count]))
    by_host = all_gather(results)
    return [by_host[index % count][index // count] for index in range(len(items))]
