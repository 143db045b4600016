"""Reads each family's Hugging Face config into a `DecoderConfig`."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from jaxdistill.models.config import ACTIVATIONS, DecoderConfig
from jaxdistill.models.rope import SCALINGS, RopeFrequencies, compute_rope_frequencies
from jaxdistill.utils.errors import UserError

Fields = Mapping[str, Any]

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# Keys that jaxdistill adds to the config.json in a run directory.
_NESTED_KEY, MERGED_ADAPTER_KEY = "language_model_of", "base_has_merged_adapter"


def _read_bias(config: Fields) -> dict[str, bool]:
    return dict.fromkeys(["qkv_bias", "output_bias"], bool(config["attention_bias"]))


def _read_window(config: Fields) -> dict[str, Any]:
    """Without `layer_types`, the window applies to every layer."""
    window = config["sliding_window"]
    default_types = [_GLOBAL if window is None else _LOCAL] * config["num_hidden_layers"]
    layer_types = config.get("layer_types") or default_types
    local = frozenset(i for i, layer_type in enumerate(layer_types) if layer_type == _LOCAL)
    if not local:
        return {}
    if window is None or window < 1:
        raise UserError(f"config.json has {_LOCAL} layers, but sliding_window = {window}")
    frequencies = _read_rope_frequencies(config, _LOCAL)
    return {"window": window, "local_layers": local, "local_rope_frequencies": frequencies}


# For each model_type, the `DecoderConfig` fields that are specific to it.
FAMILIES: dict[str, Callable[[Fields], dict[str, Any]]] = {
    "llama": lambda config: {**_read_bias(config), "mlp_bias": bool(config["mlp_bias"])},
    "mistral": _read_window,
    "qwen2": lambda config: {**_read_window(config), "qkv_bias": True},
    "qwen3": lambda config: {**_read_window(config), **_read_bias(config), "qk_norm": True},
    "gemma3_text": lambda config: {
        **_read_window(config),
        **_read_bias(config),
        "activation": config["hidden_activation"],
        "qk_norm": True,
        "output_norms": True,
        "zero_centered_norms": True,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "query_scale": (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
    },
}

# Fields that change the computation, with the values that the decoder implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": tuple(ACTIVATIONS),
    "hidden_activation": tuple(ACTIVATIONS),
    "attention_dropout": (0,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_type": tuple(SCALINGS),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
}


def get_language_model_config(raw_config: Fields) -> dict[str, Any]:
    """Return `raw_config`, or for Gemma 3 with a vision tower, the config of its text model."""
    if raw_config.get("model_type") != "gemma3":
        run_fields = _NESTED_KEY, MERGED_ADAPTER_KEY  # they do not apply to exported weights
        return {field: value for field, value in raw_config.items() if field not in run_fields}
    full = _apply_defaults(raw_config)
    text_fields = "model_type", "vocab_size", "max_position_embeddings"
    outer_fields = "eos_token_id", "tie_word_embeddings", "quantization_config"
    # Other fields keep their original form, since `transformers` 4 may read them in an export.
    return {
        **(raw_config.get("text_config") or {}),
        **{field: full["text_config"][field] for field in text_fields},
        **{field: full[field] for field in outer_fields if full.get(field) is not None},
        "architectures": ["Gemma3ForCausalLM"],
        _NESTED_KEY: "gemma3",
    }


def read_decoder_config(raw_config: Fields) -> DecoderConfig:
    """Parse a config.json. Raise `UserError` for a field that the decoder does not implement."""
    _check_model_type(raw_config)
    config = _apply_defaults(raw_config)
    _check_supported_values(config)
    family_fields = FAMILIES[config["model_type"]](config)
    family_fields.setdefault("activation", config.get("hidden_act"))
    decoder_config = DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=_read_head_dim(config),
        rope_frequencies=_read_rope_frequencies(config, _GLOBAL),
        norm_eps=config["rms_norm_eps"],
        init_std=config["initializer_range"],
        tied_head=config["tie_word_embeddings"],
        is_nested=_NESTED_KEY in config,
        **family_fields,
    )
    for name in config.get("layer_types") or ():
        if name != _GLOBAL and not (name == _LOCAL and decoder_config.window):
            raise UserError(f"config.json has {name!r} in layer_types, which is not supported")
    return decoder_config


def read_context_length(raw_config: Fields) -> float:
    """Qwen's instructions for enabling YaRN leave `max_position_embeddings` unscaled."""
    length = raw_config.get("max_position_embeddings", math.inf)
    settings = _read_rope_parameters(_apply_defaults(raw_config), _GLOBAL)
    if settings["rope_type"] != "yarn":
        return length
    return max(length, int(settings["factor"] * settings["original_max_position_embeddings"]))


def _read_head_dim(config: Fields) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _read_rope_frequencies(config: Fields, layer_type: str) -> RopeFrequencies:
    parameters = _read_rope_parameters(config, layer_type)
    return compute_rope_frequencies(_read_head_dim(config), parameters)


def _read_rope_parameters(config: Fields, layer_type: str) -> Fields:
    """Gemma has parameters for each layer type; other families have one set for all layers."""
    settings = config["rope_parameters"].get(layer_type, config["rope_parameters"])
    if settings.get("rope_type") == "yarn" and settings["factor"] is None:
        original_length = settings["original_max_position_embeddings"]
        return {**settings, "factor": config["max_position_embeddings"] / original_length}
    return settings


def _apply_defaults(raw_config: Fields) -> dict[str, Any]:
    """Add the family's default values, and convert legacy RoPE fields to `rope_parameters`."""
    try:
        return AutoConfig.for_model(**copy.deepcopy(raw_config)).to_dict()
    except (StrictDataclassError, KeyError, ValueError) as error:
        raise UserError(f"config.json is not valid: {error}") from error


def _check_model_type(raw_config: Fields) -> None:
    family = raw_config.get("model_type")
    if family not in FAMILIES:
        has_code = "auto_map" in raw_config
        reason = "needs remote code, which is never run" if has_code else "is not supported"
        raise UserError(f"model_type {family!r} {reason}; expected one of {', '.join(FAMILIES)}")
    if quantization := raw_config.get("quantization_config"):
        method = quantization.get("quant_method", "see quantization_config")
        raise UserError(f"the weights are quantized ({method}): use the unquantized model")
    for name in raw_config.get("architectures") or ():
        if name.lower() != f"{family.removesuffix('_text')}forcausallm":
            raise UserError(f"config.json has {name!r} in architectures, which is not supported")


def _check_supported_values(config: Fields) -> None:
    for fields in config, *(_read_rope_parameters(config, name) for name in (_GLOBAL, _LOCAL)):
        for field, supported in _SUPPORTED_VALUES.items():
            if (value := fields.get(field)) is not None and value not in supported:
                raise UserError(f"config.json has {field} = {value!r}, which is not supported")
    head_count, kv_count = config["num_attention_heads"], config["num_key_value_heads"]
    if head_count % kv_count:
        expected = f"a divisor of num_attention_heads = {head_count}"
        raise UserError(f"config.json has num_key_value_heads = {kv_count}; expected {expected}")
