"""Resolves a job's models and validates them against each other before any weights load."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxdistill.config.common import ModelConfig
from jaxdistill.config.schema import LoraConfig, TeacherConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.distributed import hosts
from jaxdistill.distributed.sharding import AXIS_TYPES, MESH_AXES, count_bytes_per_device
from jaxdistill.models import families, weights
from jaxdistill.models.config import with_lora
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.lora import get_base_model
from jaxdistill.models.pretrained import PretrainedModel
from jaxdistill.models.safetensors_io import check_tensors, load_weights
from jaxdistill.models.source import ModelSource
from jaxdistill.models.template_defaults import split_default_system_prompt
from jaxdistill.models.tokenizer import (
    Tokenizer,
    check_compatible,
    get_vocabulary,
    get_vocabulary_size,
    resolve_tokenizer,
    share_added_tokens,
)
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, prefix_errors

_MAX_LISTED_TOKENS = 6
_SINGLE_DEVICE_MESH = AbstractMesh((1,) * len(MESH_AXES), MESH_AXES, AXIS_TYPES)


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSpec:
    role: str  # the config section, such as "student" or "teachers.math"
    config: ModelConfig
    source: ModelSource
    hf_config: dict[str, Any]
    abstract: Decoder
    tokenizer: Tokenizer | None
    original_template: str | None  # a run may replace `tokenizer.chat_template`
    default_system_prompt: str | None  # of an export; removed from its template
    pretrained: PretrainedModel | None  # None with random weights
    trained_vocabulary: Mapping[str, int] | None  # of the tokenizer beside the weights

    @classmethod
    def resolve(
        cls,
        role: str,
        config: ModelConfig,
        dtype: DTypeLike,
        inputs: ResolvedInputs,
        lora: LoraConfig | None = None,
        download_weights: bool = True,
    ) -> "ModelSpec":
        """Read the config and tokenizer. `PretrainedModel` describes `download_weights`."""
        with prefix_errors(key=f"{role}.model"):
            source = ModelSource.resolve(config.model, config.revision, inputs)
            pretrained = PretrainedModel(source, inputs) if config.init == "pretrained" else None
            if pretrained:
                hf_config = pretrained.resolve_config(download_weights)
            else:
                hf_config = families.get_language_model_config(source.read_config())
            decoder_config = with_lora(families.read_decoder_config(hf_config), lora)
        with prefix_errors(key=f"{role}.tokenizer"):
            tokenizer, trained_vocabulary = resolve_tokenizer(config, source, inputs)
        system_prompt = None
        template = tokenizer.chat_template if tokenizer else None
        if tokenizer and isinstance(template, str):
            # Otherwise no config value could select a conversation without a system turn.
            template, system_prompt = split_default_system_prompt(template)
            tokenizer.chat_template = template
        return cls(
            role,
            config,
            source,
            hf_config,
            weights.build_abstract_model(decoder_config, _SINGLE_DEVICE_MESH, dtype),
            tokenizer,
            template,
            system_prompt,
            pretrained,
            trained_vocabulary,
        )

    def with_mesh(self, mesh: Mesh) -> "ModelSpec":
        config, dtype = self.abstract.config, self.abstract.head_VD.dtype
        return dataclasses.replace(self, abstract=weights.build_abstract_model(config, mesh, dtype))

    @property
    def teacher_config(self) -> TeacherConfig:
        assert isinstance(self.config, TeacherConfig)
        return self.config

    @property
    def display_name(self) -> str:
        """The role as a phrase: "the student", or for `teachers.math`, "the math teacher"."""
        _, separator, domain = self.role.partition(".")
        return f"the {domain} teacher" if separator else f"the {self.role}"

    @property
    def generation_config(self) -> dict[str, Any]:
        file = "generation_config.json"
        return self.source.read_json(file) if self.source.has_file(file) else {}

    @functools.cached_property
    def context_length(self) -> float:
        return families.read_context_length(self.hf_config)

    @property
    def bytes_per_device(self) -> int:
        return count_bytes_per_device(self.abstract)

    def find_changed_tokens(self, tokenizer: Tokenizer) -> dict[int, tuple[str | None, str | None]]:
        """Map each id that `tokenizer` renames, adds or removes to its old and new token."""
        trained = self.trained_vocabulary
        if not trained or (current := get_vocabulary(tokenizer)) == trained:
            return {}
        old = {index: token for token, index in trained.items() - current.items()}
        new = {index: token for token, index in current.items() - trained.items()}
        return {index: (old.get(index), new.get(index)) for index in sorted(old | new)}

    def list_notices(self, tokenizer: Tokenizer) -> list[str]:
        """Describe how the model, read with `tokenizer`, differs from its own files."""
        notices = self.pretrained.describe_loading(self.hf_config) if self.pretrained else []
        changes = [_describe_change(*pair) for pair in self.find_changed_tokens(tokenizer).values()]
        if count := len(changes):
            if count > _MAX_LISTED_TOKENS:
                changes[_MAX_LISTED_TOKENS:] = ["..."]
            notices.append(f"{count} token(s) differ from its own tokenizer: {', '.join(changes)}")
        return [f"{self.source.name}: {notice}" for notice in notices]

    def list_downloads(self) -> list[hub.Download]:
        """List the weight files that are on the Hub but not yet in the cache."""
        with contextlib.suppress(UserError):  # raised again when the weights are needed
            return self.pretrained.list_downloads() if self.pretrained else []
        return []

    @functools.cached_property
    def _validated_pretrained(self) -> PretrainedModel | None:
        if self.pretrained:
            with prefix_errors(key=f"{self.role}.model"):
                if self.abstract.config.tied_head and self.pretrained.has_separate_head:
                    # A transient error prevented `resolve` from comparing them.
                    raise UserError("the LM head differs from the embeddings; rerun the command")
                check_tensors(self.pretrained.tensors, get_base_model(self.abstract))
        return self.pretrained

    @property
    def has_rounded_weights(self) -> bool:
        """Whether the weights are loaded with less precision than they are stored with."""
        if self.abstract.head_VD.dtype == np.float32:
            return False
        return not (self.pretrained and self.pretrained.tensors.get_dtypes() == {"BF16"})

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the config and the weights. The first access downloads and validates them."""
        digest = self._validated_pretrained and self._validated_pretrained.compute_fingerprint()
        return hashlib.sha256(repr((sorted(self.hf_config.items()), digest)).encode()).hexdigest()

    def load(self, key: jax.Array) -> Decoder:
        arrays = self._load_weights(weights.get_named_weights(self.abstract), key)
        return weights.replace_weights(self.abstract, arrays)

    def load_head(self, key: jax.Array) -> jax.Array:
        name = "embed_tokens.weight" if self.abstract.config.tied_head else "lm_head.weight"
        return self._load_weights({name: self.abstract.head_VD}, key)[name]

    def _load_weights(self, shapes: Mapping[str, Any], key: jax.Array) -> dict[str, jax.Array]:
        pretrained = self._validated_pretrained
        new = {name: shapes[name] for name in shapes if weights.is_adapter(name) or not pretrained}
        arrays = weights.initialize_weights(new, self.abstract.config, key) if new else {}
        if pretrained:
            stored = {name: shapes[name] for name in shapes if name not in new}
            with hosts.synchronize_errors():
                arrays |= load_weights(pretrained.tensors, stored)
        return arrays


def _describe_change(old: str | None, new: str | None) -> str:
    if old and new:
        return f"{old!r} is read as {new!r}"
    return f"{new!r} uses an untrained embedding" if new else f"{old!r} is omitted"


def check_embedding_rows(spec: ModelSpec, tokenizer: Tokenizer) -> None:
    row_count, token_count = spec.abstract.config.vocab_size, get_vocabulary_size(tokenizer)
    if row_count < token_count:
        message = f"vocab_size is {row_count}, but the tokenizer has {token_count} tokens"
        raise UserError(message, key=f"{spec.role}.model")


def resolve_chat_format(
    specs: Sequence[ModelSpec],
    template_file: str | None,
    template_args: Mapping[str, Any],
    date: datetime.date,
) -> tuple[ChatFormat, str]:
    """Return the tokenizer and template that all `specs` share, and the template's origin."""
    tokenizers = {spec: spec.tokenizer for spec in specs if spec.tokenizer is not None}
    if not tokenizers:
        raise UserError("required, because the student has no tokenizer", key="student.tokenizer")
    for earlier, later in itertools.combinations(tokenizers, 2):
        with prefix_errors(key=f"{later.role}.model"):
            check_compatible(tokenizers[earlier], tokenizers[later])
    first = next(iter(tokenizers))
    owner = next((spec for spec in tokenizers if tokenizers[spec].chat_template), first)
    tokenizer, origin = tokenizers[owner], f"{owner.display_name}'s"
    for spec, provider in itertools.product(specs, dict.fromkeys([owner, first])):
        check_embedding_rows(spec, tokenizers[provider])
    share_added_tokens(tokenizers.values(), min(spec.abstract.config.vocab_size for spec in specs))
    with prefix_errors(key="data.chat_template"):
        if template_file:
            tokenizer.chat_template, origin = read_template(template_file), template_file
        elif not tokenizer.chat_template:
            origin = "none, so only plain text can be read"
        return ChatFormat(tokenizer, date, template_args, tokenizers[first]), origin


def find_stop_token_ids(
    specs: Sequence[ModelSpec], chat: ChatFormat, stop_tokens: Sequence[str]
) -> tuple[int, ...]:
    """Return the ids of the end-of-turn token, each model's EOS tokens, then `stop_tokens`."""
    stop_token_ids, tokenizer = [chat.end_of_turn], chat.tokenizer
    for spec in specs:
        eos = spec.generation_config.get("eos_token_id", spec.hf_config.get("eos_token_id"))
        ids: list[Any] = eos if isinstance(eos, list) else [eos]
        renamed = {index for index, (old, _) in spec.find_changed_tokens(tokenizer).items() if old}
        # A config without its own tokenizer may list ids that are ordinary tokens in this one.
        special_ids = tokenizer.added_tokens_decoder.keys() - renamed
        stop_token_ids += [token_id for token_id in ids if token_id in special_ids]
    for text in stop_tokens:
        token_id = tokenizer.backend_tokenizer.token_to_id(text)
        ids = tokenizer.encode(text, add_special_tokens=False) if token_id is None else [token_id]
        if len(ids) != 1:
            raise UserError(f"{text!r} is {len(ids)} tokens; expected a single token")
        stop_token_ids += ids
    return tuple(dict.fromkeys(stop_token_ids))


def read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
