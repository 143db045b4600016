"""Asynchronous Orbax checkpoints, keeping the latest few and the best.

Arrays are stored under flat names, so the format is independent of the classes that hold them.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxdistill.distributed.runtime import is_out_of_memory
from jaxdistill.inference import Completion
from jaxdistill.inference.request import get_finish_reason
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.lora import get_trainable_weights
from jaxdistill.models.weights import replace_weights
from jaxdistill.training.train_step import TrainState
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import explain_full_disk, is_remote

_ITEMS = "student", "optimizer", "rollouts"


@dataclasses.dataclass
class _LatestAndBest:
    keep: int
    best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept_steps = {*sorted(steps)[-self.keep :], self.best_step}
        return [step in kept_steps for step in steps]


class CheckpointManager:
    def __init__(self, path: Path, **options: Any):
        self._path, self._policy = path, options.get("preservation_policy")
        # Weights barely compress, and compression takes CPU time from training.
        handlers = {item: ocp.PyTreeCheckpointHandler(use_compression=False) for item in _ITEMS}
        self._manager = ocp.CheckpointManager(
            path if is_remote(path) else path.absolute(),
            options=ocp.CheckpointManagerOptions(**options),
            item_handlers=handlers,
        )

    @classmethod
    def for_writing(cls, path: Path, keep: int) -> "CheckpointManager":
        with explain_full_disk(path):
            return cls(path, preservation_policy=_LatestAndBest(keep), cleanup_tmp_directories=True)

    @classmethod
    def for_reading(cls, path: Path) -> "CheckpointManager":
        # `read_only=True` would print warnings.
        return cls(path, create=False, save_root_metadata=False)

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(
        self, step: int, state: TrainState, rollouts: Sequence[Completion], best_step: int | None
    ) -> None:
        """Copy the arrays and write them in the background. A failure is raised by the next call.

        Once this checkpoint is complete, old ones other than `best_step` are deleted.
        """
        assert self._policy, "opened for reading"
        self._policy.best_step = best_step
        weights = get_trainable_weights(state.student)
        items = {"student": weights, "optimizer": _flatten_optimizer(state)}
        checksums = {item: int(_compute_checksum(arrays)) for item, arrays in items.items()}
        if rollouts:
            items["rollouts"] = _flatten_rollouts(rollouts)
        requests = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items()}
        args = ocp.args.Composite(**requests)
        with explain_full_disk(self._path):
            self._manager.save(step, args=args, force=True, custom_metadata=checksums)

    def restore(self, step: int, abstract: TrainState) -> TrainState:
        """Read a checkpoint with the shardings of `abstract`, whichever mesh saved it."""
        names = _flatten_optimizer(abstract)
        arrays = self._read_item(step, "optimizer", names)
        rest = jax.tree.unflatten(jax.tree.structure(abstract[1:]), [arrays[key] for key in names])
        return TrainState(self.restore_student(step, abstract.student), *rest)

    def restore_student(self, step: int, abstract: Decoder) -> Decoder:
        """With LoRA only the adapters are stored, so `abstract` must hold the base's weights."""
        weights = self._read_item(step, "student", get_trainable_weights(abstract))
        return replace_weights(abstract, weights)

    def restore_rollouts(self, step: int, stop_token_ids: Sequence[int]) -> list[Completion]:
        listed_items = self._manager.metadata(step).item_handlers or ()
        # Either the metadata or the item's directory may have been lost.
        if "rollouts" not in listed_items and not (self._path / str(step) / "rollouts").exists():
            return []
        arrays = self._read_item(step, "rollouts", None)
        names, starts = ("ids", "log_mu", "is_drawn"), arrays["ends"][:-1]
        ids, log_mu, is_sampled = (np.split(arrays[name], starts) for name in names)
        indices = arrays["numbers"].tolist(), arrays["samples"].tolist()
        finish_reasons = (get_finish_reason(tokens, stop_token_ids) for tokens in ids)
        return list(map(Completion, *indices, ids, log_mu, is_sampled, finish_reasons))

    def wait(self) -> None:
        with explain_full_disk(self._path):
            self._manager.wait_until_finished()

    def close(self) -> None:
        with explain_full_disk(self._path):
            self._manager.close()

    def _read_item(self, step: int, item: str, abstract: dict[str, Any] | None) -> dict[str, Any]:
        restore_args = abstract and ocp.checkpoint_utils.construct_restore_args(abstract)
        request = {item: ocp.args.PyTreeRestore(abstract, restore_args=restore_args)}
        try:
            arrays = self._manager.restore(step, args=ocp.args.Composite(**request))[item]
            checksums = self._manager.metadata(step).custom_metadata or {}
        except Exception as error:  # Orbax wraps read errors in plain Exception
            if is_out_of_memory(error):
                raise
            raise self._build_read_error(step, f"Orbax: {_format_root_cause(error)}") from error
        if item in checksums and int(_compute_checksum(arrays)) != checksums[item]:
            raise self._build_read_error(step, f"The checksum of {item!r} does not match.")
        return arrays

    def _build_read_error(self, step: int, detail: str) -> UserError:
        previous = max((saved for saved in self.steps if saved < step), default=0)
        return UserError(
            f"cannot read {self._path / str(step)}. If it is corrupt, move it out of "
            f"{self._path} to resume from step {previous}.\n{detail}"
        )


@jax.jit
def _compute_checksum(arrays: dict[str, jax.Array]) -> jax.Array:
    """Orbax stores no checksum of array data. An integer sum is the same on every mesh."""
    bits = (array.view(f"uint{8 * array.dtype.itemsize}") for array in arrays.values())
    return sum((array.sum(dtype=np.uint32) for array in bits), start=jnp.uint32(0))


def _format_root_cause(error: BaseException) -> str:
    """Omit the spec and the source locations that TensorStore appends."""
    while error.__cause__:
        error = error.__cause__
    return str(error).partition(" [tensorstore_spec")[0].partition(" [source")[0][:500]


def _flatten_rollouts(rollouts: Sequence[Completion]) -> dict[str, np.ndarray]:
    prompt_indices, sample_indices, ids, log_mu, is_sampled, _ = zip(*rollouts, strict=True)
    return {
        "numbers": np.array(prompt_indices),
        "samples": np.array(sample_indices),
        "ends": np.cumsum(list(map(len, ids))),
        "ids": np.concatenate(ids),
        "log_mu": np.concatenate(log_mu),
        "is_drawn": np.concatenate(is_sampled),
    }


def _flatten_optimizer(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path({"state": state.optimizer, "updates": state.updates})
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
