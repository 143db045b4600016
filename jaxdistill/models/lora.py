"""Low-rank adapters (Hu et al., arXiv 2106.09685), with PEFT's parameter names."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxdistill.models.decoder import Decoder
from jaxdistill.models.weights import get_named_weights, is_adapter, replace_weights


def get_trainable_weights(model: Decoder) -> dict[str, Any]:
    """Return the adapter weights, or all weights if the model has no adapters."""
    weights = get_named_weights(model)
    return {name: weights[name] for name in weights if is_adapter(name) or not model.config.lora}


def get_base_model(model: Decoder) -> Decoder:
    """Return the model without its adapters. No weight is copied."""
    base = Decoder(dataclasses.replace(model.config, lora=None))
    return replace_weights(base, get_named_weights(model))


def merge_lora_weight(model: Decoder, name: str, index: tuple[int, ...] = ()) -> jax.Array:
    """Return base weight `name`, or its layer `index`, with the adapter merged."""
    weights, module = get_named_weights(model), name.removesuffix(".weight")
    weight = weights[name][index] if index else weights[name]
    if model.config.lora is None or f"{module}.lora_A.weight" not in weights:
        return weight
    down, up = (weights[f"{module}.lora_{part}.weight"][index] for part in "AB")
    return weight + model.config.lora.scale * jnp.matmul(up, down, precision="highest")


def save_adapter_config(model: Decoder, base: str, revision: str | None, directory: Path) -> None:
    assert model.config.lora is not None
    rank, alpha, targets = model.config.lora
    adapter_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": targets,
    }
    if model.config.is_nested:  # the vision tower has modules with the same names
        adapter_config["exclude_modules"] = ".*vision_tower.*"
    (directory / "adapter_config.json").write_text(json.dumps(adapter_config, indent=2) + "\n")
