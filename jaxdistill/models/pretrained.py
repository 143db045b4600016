"""Resolves a pretrained model's config and weights as `transformers` 5 loads them.

An adapter beside the weights is applied, and a stored head that differs from the embeddings
overrides `tie_word_embeddings`. Jobs with `ResolvedInputs.model_version` 1 predate both rules.
"""

import contextlib
import functools
from typing import Any

from jaxdistill.models import families
from jaxdistill.models.peft_adapter import MERGE_ADVICE, check_adapter_config
from jaxdistill.models.source import ModelSource
from jaxdistill.models.stored_tensors import StoredTensors, is_head
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, prefix_errors

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VERSION_1_COMPARED_ROWS = 8


class PretrainedModel:
    def __init__(self, source: ModelSource, inputs: ResolvedInputs):
        """Read the JSON files of `source`. Weights are not downloaded."""
        self._source = self._base = source
        self._version = inputs.model_version
        self._adapter_config = None
        config = source.read_config()
        if self._version > 1 and source.lists_file(_ADAPTER_CONFIG):
            source.fetch_files([_ADAPTER_CONFIG])
            self._adapter_config = source.read_json(_ADAPTER_CONFIG)
            check_adapter_config(self._adapter_config)
            if not source.lists_file(_ADAPTER_WEIGHTS):
                raise UserError(
                    f"{source.name} has {_ADAPTER_CONFIG} but no {_ADAPTER_WEIGHTS}: "
                    f"remove that config to use the base weights, or {MERGE_ADVICE}"
                )
            # A repository's own weights may be merged already; `transformers` does not use them.
            base_name = self._adapter_config.get("base_model_name_or_path")
            if source.commit and base_name and base_name != source.name:
                with prefix_errors(f"base_model_name_or_path of {source.name}'s adapter"):
                    self._base = ModelSource.resolve(base_name, None, inputs)
                    config = self._base.read_config()
        self._config = families.get_language_model_config(config)
        self._decoder_config = families.read_decoder_config(self._config)

    def resolve_config(self, download_weights: bool) -> dict[str, Any]:
        """Return the config that describes the weights.

        Weights are downloaded only if they may hold a separate head. Without `download_weights`,
        a head that is not in the cache is taken to be tied as configured.
        """
        config = self._config | (
            {families.MERGED_ADAPTER_KEY: True} if self._adapter_config else {}
        )
        with contextlib.suppress(UserError):  # raised again when the weights are needed
            is_tied = self._decoder_config.tied_head
            if is_tied and self._should_compare_head(download_weights) and self.has_separate_head:
                config["tie_word_embeddings"] = False
        return config

    def describe_loading(self, config: dict[str, Any]) -> list[str]:
        """List how the model differs from its config.json, given `resolve_config`'s result."""
        notices = []
        if self._adapter_config:
            notices.append(f"its PEFT adapter is merged into the weights of {self._base.name}")
        elif self._source.lists_file(_ADAPTER_CONFIG):
            notices.append("its PEFT adapter is ignored, as it was when this job started")
        if self._decoder_config.tied_head and config.get("tie_word_embeddings") is False:
            notices.append("its LM head differs from its embeddings, so they are not tied")
        return notices

    def list_downloads(self) -> list[hub.Download]:
        """List the weight files that are not in the cache."""
        downloads = self._base.list_downloads(self._base.list_weight_files())
        if self._adapter_config:
            downloads += self._source.list_downloads([_ADAPTER_WEIGHTS])
        return downloads

    @functools.cached_property
    def tensors(self) -> StoredTensors:
        """The first access downloads the weights."""
        files, config = self._base.fetch_files(self._base.list_weight_files()), self._decoder_config
        tensors = StoredTensors(files, config.tied_head, config.is_nested)
        if self._adapter_config:
            [file] = self._source.fetch_files([_ADAPTER_WEIGHTS])
            tensors.apply_adapter(file, self._adapter_config)
        return tensors

    @functools.cached_property
    def has_separate_head(self) -> bool:
        row_count = _VERSION_1_COMPARED_ROWS if self._version == 1 else None
        return self.tensors.has_separate_head(row_count)

    def compute_fingerprint(self) -> str:
        if self._adapter_config:
            return repr((self.tensors.compute_fingerprint(), sorted(self._adapter_config.items())))
        return self._source.commit or self.tensors.compute_fingerprint()

    def _should_compare_head(self, download_weights: bool) -> bool:
        if not self.list_downloads():
            return True
        if not download_weights:
            return False
        names = None if self._adapter_config else self._base.list_remote_tensors()
        return names is None or any(map(is_head, names))
