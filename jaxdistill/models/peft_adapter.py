"""Interprets a PEFT LoRA adapter as updates to the weights of its base model."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdistill.utils.errors import UserError

MERGE_ADVICE = "merge it with PEFT's merge_and_unload, and use the output of save_pretrained"

# Variants that are not a fixed update of the stored weights.
_UNSUPPORTED_FIELDS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# The other initializations, such as PiSSA, also change the base weights.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR_A = re.compile(r"(?P<module>.+)\.lora_(A\.weight|(?P<embedding>embedding_A))")


class LoraUpdate(NamedTuple):
    """The tensor names and the scale of one weight's update, `scale * B @ A`."""

    a_name: str
    b_name: str
    magnitude_name: str | None  # DoRA's norm for each output
    scale: float
    is_transposed: bool  # an embedding's rows are its inputs

    def merge(
        self, weight: np.ndarray, rows: slice, read_tensor: Callable[[str], np.ndarray]
    ) -> np.ndarray:
        """Return the updated `rows` in float32. `weight` holds those rows of the base weight."""
        a, b = (read_tensor(name).astype(np.float32) for name in (self.a_name, self.b_name))
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        merged = weight.astype(np.float32) + self.scale * (left[rows] @ right)
        if self.magnitude_name:
            norms = np.linalg.norm(merged, axis=1)
            merged *= (read_tensor(self.magnitude_name).astype(np.float32)[rows] / norms)[:, None]
        return merged


def check_adapter_config(config: Mapping[str, Any]) -> None:
    """Reject an adapter that `LoraUpdate` cannot represent."""
    unsupported = [field for field in _UNSUPPORTED_FIELDS if config.get(field)]
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if config.get("peft_type") != "LORA":
        unsupported = ["peft_type"]
    if unsupported:
        setting = f"{unsupported[0]} = {config.get(unsupported[0])!r}"
        raise UserError(f"adapter_config.json has unsupported {setting}: {MERGE_ADVICE}")


def normalize_name(stored_name: str) -> str:
    """Remove PEFT's wrappers, so that a replaced weight has its name in the base model."""
    return stored_name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def find_updates(
    config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> dict[str, LoraUpdate]:
    """Map each updated weight's name to its update. `shapes` covers base and adapter tensors."""
    updates = {}
    for match in filter(None, map(_FACTOR_A.fullmatch, shapes)):
        module, is_embedding = match["module"], bool(match["embedding"])
        rank = _get_module_value(config, "rank_pattern", module, config.get("r", 8))
        alpha = _get_module_value(config, "alpha_pattern", module, config.get("lora_alpha", 8))
        if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
            values = f"r = {rank!r} and lora_alpha = {alpha!r}"
            raise UserError(f"the adapter has {values}; expected a positive integer and a number")
        update = LoraUpdate(
            a_name=match[0],
            b_name=module + (".lora_embedding_B" if is_embedding else ".lora_B.weight"),
            magnitude_name=f"{module}.lora_magnitude_vector" if config.get("use_dora") else None,
            scale=alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
            is_transposed=is_embedding,
        )
        _check_shapes(module, update, rank, shapes)
        updates[f"{module}.weight"] = update
    return updates


def _get_module_value(config: Mapping[str, Any], field: str, module: str, default: Any) -> Any:
    values = config.get(field) or {}
    return next((values[key] for key in values if re.match(rf"(.*\.)?({key})$", module)), default)


def _check_shapes(
    module: str, update: LoraUpdate, rank: int, shapes: Mapping[str, Sequence[int]]
) -> None:
    shape = shapes.get(f"{module}.weight", ())
    if len(shape) != 2:
        raise UserError(f"the adapter updates {module}, which is not a matrix of the base model")
    if update.is_transposed and update.magnitude_name:
        raise UserError(f"the adapter's DoRA on {module} is not supported: {MERGE_ADVICE}")
    output_size, input_size = shape[::-1] if update.is_transposed else shape
    expected = {update.a_name: [rank, input_size], update.b_name: [output_size, rank]}
    expected |= {update.magnitude_name: [output_size]} if update.magnitude_name else {}
    for name, expected_shape in expected.items():
        if (actual := shapes.get(name)) != expected_shape:
            raise UserError(f"the adapter's {name} has shape {actual}; expected {expected_shape}")
