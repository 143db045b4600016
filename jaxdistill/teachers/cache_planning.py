"""Decides whether each of a run's teachers has a cache, and in which directory."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from jaxdistill.config.schema import Config, TrainConfig
from jaxdistill.data.splits import DatasetSplit, Splits
from jaxdistill.data.stream import count_epochs
from jaxdistill.distributed import hosts
from jaxdistill.distributed.hardware import GIB
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.tokenizer import get_vocabulary_size
from jaxdistill.objectives.registry import ObjectiveSpec
from jaxdistill.storage.run_directory import RunDirectory
from jaxdistill.teachers.cache_store import CacheStore, count_bytes_per_token
from jaxdistill.teachers.prompts import TeacherPrompts
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import get_cache_directory, is_remote, resolve_path

_CACHE_VERSION = 1  # increment on any change to a record's layout, or to a decoder's output
_MIN_REPEATED_FRACTION = 0.1


class CachePlan(NamedTuple):
    store: CacheStore | None
    reason: str  # for the summary


CachePlans = dict[ModelSpec, CachePlan]
DiskReserve = Callable[[Path], float]  # the bytes to leave free on a directory's file system


class CacheEstimate(NamedTuple):
    size_bytes: float
    unused_reason: str | None = None  # why the cache is neither read nor written
    read_only_reason: str | None = None  # why `cache: auto` does not fill it

    def format_forecast(self) -> str:
        """Describe what `plan_caches` would choose, given enough disk space."""
        if reason := self.unused_reason or self.read_only_reason:
            return f"none: {reason}"
        return f"about {_format_size(self.size_bytes)}, if it fits on a disk that all hosts share"


def build_disk_reserve(config: Config, checkpoint: Any, export: Any) -> DiskReserve:
    """Reserve space for the checkpoints and the export that the run may still write."""
    run = RunDirectory(resolve_path(config.output_dir))
    max_count = config.checkpoint.keep + config.is_evaluated + 1  # plus the best and a new one
    checkpoint_bytes, export_bytes = _count_tree_bytes(checkpoint), _count_tree_bytes(export)

    def count_reserved_bytes(directory: Path) -> float:
        path = run.path
        if is_remote(path) or (path.exists() and path.stat().st_dev != directory.stat().st_dev):
            return GIB
        saved_count = sum(entry.name.isdigit() for entry in run.checkpoints.glob("*"))
        return max(max_count - saved_count, 1) * checkpoint_bytes + export_bytes + GIB

    return count_reserved_bytes


def estimate_cache(
    teacher: ModelSpec,
    domains: Sequence[str | None],
    splits: Splits,
    train: TrainConfig,
    objective: ObjectiveSpec,
) -> CacheEstimate:
    """Estimate the cache of the data set's loss tokens that `teacher` scores in `domains`."""

    def count_tokens(split: DatasetSplit) -> int:
        return sum(split.filter_domain(domain).loss_token_count for domain in domains)

    offline_fraction = 1 - objective.on_policy_fraction if objective.needs_teacher else 0
    epochs = offline_fraction * np.array(count_epochs(splits.train, train))
    tokens = np.array(list(map(count_tokens, splits.train)))
    distinct, repeated = tokens @ np.minimum(epochs, 1), tokens @ np.maximum(epochs - 1, 0)
    # Validation rows always repeat, but that does not justify storing the training rows too.
    eval_tokens = sum(map(count_tokens, splits.eval)) if splits.scores_responses else 0
    size = float(distinct + eval_tokens) * count_bytes_per_token(*_get_state_layout(teacher))
    config, key, size_text = teacher.teacher_config, f"{teacher.role}.cache", _format_size(size)
    if not (config.cache and size):
        reason = "the teacher scores only rollouts" if config.cache else f"{key}=false"
        return CacheEstimate(size, unused_reason=reason)
    read_only_reason = None
    if config.cache == "auto" and repeated < _MIN_REPEATED_FRACTION * distinct:
        read_only_reason = f"the data is seen once; {key}=true would store about {size_text}"
    elif config.cache == "auto" and size > config.cache_max_gib * GIB:
        read_only_reason = f"about {size_text} exceeds {key}_max_gib={config.cache_max_gib:g}"
    return CacheEstimate(size, read_only_reason=read_only_reason)


def plan_caches(
    estimates: Mapping[ModelSpec, CacheEstimate],
    models: ModelSet,
    prompts: Mapping[str, TeacherPrompts],
    reserve: DiskReserve,
    print_message: Callable[[str], None],
) -> CachePlans:
    plans: CachePlans = {}
    allocated_bytes = 0.0
    for teacher, (size, unused_reason, reason) in estimates.items():
        if unused_reason:
            plans[teacher] = CachePlan(None, f"none: {unused_reason}")
            continue
        directory, metadata = _resolve_store(teacher, models, prompts.get(teacher.role))
        layout, key = _get_state_layout(teacher), f"{teacher.role}.cache_dir"
        store = CacheStore(directory, metadata, *layout, reserve, print_message, key)
        if teacher.teacher_config.cache == "auto":
            reason = reason or _find_space_error(store, size, allocated_bytes)
        if exists := hosts.all_reduce_and(store.exists()):
            store.repair_metadata()
        store.is_writable = hosts.all_reduce_and(store.is_writable and reason is None)
        if store.is_writable and (reason := _find_sharing_error(store, teacher)):
            store.is_writable = False
        reason = reason or "the directory is not writable"
        if store.is_writable:
            allocated_bytes += size
            verb = "reads and completes" if exists else "fills"
            plans[teacher] = CachePlan(store, f"{verb} about {_format_size(size)} in {directory}")
        elif exists:
            plans[teacher] = CachePlan(store, f"read-only in {directory}: {reason}")
        else:
            plans[teacher] = CachePlan(None, f"none: {reason}")
    return plans


def _get_state_layout(teacher: ModelSpec) -> tuple[int, np.dtype]:
    return teacher.abstract.config.hidden_size, np.dtype(teacher.abstract.head_VD.dtype)


def _find_sharing_error(store: CacheStore, teacher: ModelSpec) -> str | None:
    root = resolve_path(store.directory).parent
    try:
        if hosts.is_shared_directory(root):
            return None
    except UserError as error:  # every host raises the primary host's error
        return f"the directory is not writable ({error})"
    reason = f"the hosts do not share {root}"
    if teacher.teacher_config.cache is True:
        raise UserError(f"{reason}; use gs:// or a shared file system", key=store.config_key)
    return reason


def _find_space_error(store: CacheStore, size: float, allocated_bytes: float) -> str | None:
    free_bytes = store.count_free_bytes() - allocated_bytes
    if store.is_writable and size > free_bytes and size > free_bytes + store.count_stored_bytes():
        available = _format_size(max(free_bytes, 0))
        return f"about {_format_size(size)} does not fit in {available} of unreserved disk space"
    return None


def _resolve_store(
    teacher: ModelSpec, models: ModelSet, prompts: TeacherPrompts | None
) -> tuple[str, str]:
    """Return the directory, named by a hash of all that affects the states, and its metadata."""
    is_random, root = teacher.teacher_config.init == "random", teacher.teacher_config.cache_dir
    key, (_, dtype) = models.derive_weights_key(teacher), _get_state_layout(teacher)
    identity = {
        "version": _CACHE_VERSION,
        "fingerprint": teacher.fingerprint,
        "random_key": jax.random.key_data(key).tolist() if is_random else None,
        "dtype": str(dtype),
        "vocabulary": get_vocabulary_size(models.chat.tokenizer),
    }
    if prompts:
        identity["prompts"] = prompts.identity
    model = re.sub(r"[^\w.-]", "_", Path(teacher.source.name).name, flags=re.ASCII)[:64]
    name = f"{model}-{xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())}"
    if not (root and is_remote(root)):
        parent = Path(root).expanduser().resolve() if root else None
        root = str(parent or get_cache_directory().resolve() / "teachers")
        # A store is private, so users who share a root each need a separate one.
        if os.path.isdir(path := Path(root, name)) and path.stat().st_uid != os.geteuid():
            name += f"-{os.geteuid()}"
    metadata = json.dumps({"model": teacher.source.name} | identity, indent=2)
    return f"{root.rstrip('/')}/{name}", metadata


def _count_tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _format_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
