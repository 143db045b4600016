"""Writes a Hugging Face model's config, generation config, tokenizer and chat template."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdistill.models.template_defaults import add_default_system_prompt, add_default_variables
from jaxdistill.models.tokenizer import Tokenizer, get_vocabulary_size

SYSTEM_PROMPT_KEY = "trained_with_system_prompt"  # in config.json, read when the model is a teacher


def save_metadata(
    directory: Path,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    tokenizer: Tokenizer,
    stop_token_ids: Sequence[int],
    system_prompt: str | None = None,
    is_chat: bool = True,
) -> None:
    """`stop_token_ids[0]` becomes the EOS token. The chat template is saved only if `is_chat`."""
    token_count, eos_token_id = get_vocabulary_size(tokenizer), stop_token_ids[0]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = tokenizer.chat_template if is_chat else None
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(eos_token_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.init_kwargs.pop("auto_map", None)  # it refers to code that is not exported
    tokenizer.save_pretrained(directory)

    # `transformers` 4 recognizes only this class name; version 5 accepts it too.
    update_json(directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    config = {key: config[key] for key in config if key not in ("auto_map", SYSTEM_PROMPT_KEY)}
    config |= {SYSTEM_PROMPT_KEY: system_prompt} if system_prompt else {}
    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": eos_token_id}
    update_json(directory / "config.json", **config | token_ids)
    generation = {**generation_config, **token_ids, "eos_token_id": stop_token_ids}
    generation |= {"_from_model_config": False, "pad_token_id": tokenizer.pad_token_id}
    if padding_ids := set(range(token_count, config["vocab_size"])):
        suppressed_ids = padding_ids.union(generation.get("suppress_tokens") or ())
        generation["suppress_tokens"] = sorted(suppressed_ids)
    update_json(directory / "generation_config.json", **generation)


def save_template_defaults(
    directory: Path, variables: Mapping[str, Any], system_prompt: str | None
) -> None:
    """Make the chat templates in `directory` default to `variables` and `system_prompt`."""
    config = json.loads((directory / "tokenizer_config.json").read_bytes())
    token_names = [key for key, value in config.items() if key.endswith("_token") and value]
    for file in directory.rglob("*.jinja"):
        template = add_default_variables(file.read_text(encoding="utf-8"), variables, token_names)
        if system_prompt is not None:
            template = add_default_system_prompt(template, system_prompt)
        file.write_text(template, encoding="utf-8")


def convert_metadata(directory: Path) -> None:
    """Rewrite both configs in `directory` with keys that `transformers` 4 and 5 both read."""
    tokenizer_config, tokenizer, config = (
        json.loads((directory / f"{name}.json").read_bytes())
        for name in ("tokenizer_config", "tokenizer", "config")
    )
    tokenizer_config = _convert_tokenizer_config(tokenizer_config, tokenizer)
    _write_json(directory / "tokenizer_config.json", tokenizer_config)
    _write_json(directory / "config.json", _convert_rope_parameters(config))


def _convert_tokenizer_config(config: dict[str, Any], tokenizer: dict[str, Any]) -> dict[str, Any]:
    # The default of version 4 includes token_type_ids, which `generate` rejects.
    config = config | {"model_input_names": ["input_ids", "attention_mask"]}
    # In version 4, extra_special_tokens maps names to tokens.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named_tokens := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named_tokens
    # Version 4 overwrites the pre-tokenizer's setting with this key, which defaults to false.
    if "add_prefix_space" in (pre_tokenizer := tokenizer.get("pre_tokenizer") or {}):
        config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    return config


def _convert_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Version 4 ignores `rope_parameters`, and would silently use its default frequencies."""
    parameters = config.get("rope_parameters")
    if not parameters or config.get("rope_scaling"):
        return config
    converted = {key: value for key, value in config.items() if key != "rope_parameters"}
    local = parameters.get("sliding_attention", {})
    if local.get("rope_type", "default") != "default":
        return config  # version 4 cannot scale the local layers
    if "rope_theta" in local:
        converted["rope_local_base_freq"] = local["rope_theta"]
    scaling = dict(parameters.get("full_attention", {}) if local else parameters)
    if "rope_theta" in scaling:
        converted["rope_theta"] = scaling.pop("rope_theta")
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        converted["rope_scaling"] = scaling
    return converted


def update_json(path: Path, /, **values: Any) -> None:
    old = json.loads(path.read_bytes()) if path.exists() else {}
    _write_json(path, old | values)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
