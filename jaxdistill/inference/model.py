"""A model resolved and validated for inference, before its weights are loaded."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdistill.config.common import InferenceConfig, ModelConfig
from jaxdistill.config.schema import MeshConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.distributed.hardware import Chip, Hardware
from jaxdistill.distributed.parallel_plan import list_mesh_shapes
from jaxdistill.distributed.runtime import resolve_compute_dtype
from jaxdistill.inference import Completion, DecodeWeights, InferenceEngine, SamplingParams
from jaxdistill.inference.scheduler_config import SchedulerConfig
from jaxdistill.models.spec import ModelSpec, find_stop_token_ids, resolve_chat_format
from jaxdistill.models.tokenizer import get_vocabulary_size
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import UserError, prefix_errors

MEMORY_ADVICE = "Try a lower --cache-gib, or a higher --tensor."


@dataclasses.dataclass(frozen=True)
class InferenceModel:
    model: ModelSpec
    chat: ChatFormat
    stop_token_ids: tuple[int, ...]
    chip: Chip
    mesh: Mesh
    dtype: jnp.dtype
    cache_gib: float | None
    default_system_prompt: str | None = None

    @classmethod
    def from_config(
        cls,
        config: InferenceConfig,
        hardware: Hardware,
        inputs: ResolvedInputs,
        role: str = "student",
    ) -> Self:
        dtype = resolve_compute_dtype(config.dtype, hardware.chip)
        settings = ModelConfig(**config.model_dump(include={"model", "revision", "tokenizer"}))
        model = ModelSpec.resolve(role, settings, dtype, inputs)
        sizes = MeshConfig(data=-1, tensor=config.tensor)
        [shape] = list_mesh_shapes(sizes, hardware, {"the model": model.abstract.config})
        mesh = hardware.create_mesh(shape)
        template = config.chat_template
        chat, _ = resolve_chat_format([model], template, config.template_args, inputs.date)
        with prefix_errors(key="stop_tokens"):
            stop_token_ids = find_stop_token_ids([model], chat, config.stop_tokens)
        system_prompt = None if template else model.default_system_prompt
        placement = hardware.chip, mesh, dtype, config.cache_gib
        return cls(model.with_mesh(mesh), chat, stop_token_ids, *placement, system_prompt)

    def resolve_system_prompt(self, configured: str | None) -> str | None:
        """Return `configured`, or if it is unset, the system prompt the model was trained with."""
        return self.default_system_prompt if configured is None else configured

    def create_sampling_params(
        self, temperature: float, top_k: int | None = None, top_p: float = 1.0
    ) -> SamplingParams:
        vocabulary_size = get_vocabulary_size(self.chat.tokenizer)
        return SamplingParams(vocabulary_size, self.stop_token_ids, temperature, top_k, top_p)

    def create_engine(
        self,
        sampling_params: SamplingParams,
        completion_count: int,
        max_prompt_length: int,
        max_new_tokens: int,
        max_length: int | None = None,
    ) -> InferenceEngine:
        """`max_length`, by default the model's context length, also limits `max_new_tokens`."""
        max_new_tokens = int(min(max_new_tokens, max_length or self.model.context_length))
        workload = completion_count, max_prompt_length, max_new_tokens
        scheduler_config = SchedulerConfig.for_chip(self.chip).fit_to_workload(
            self.model.abstract.config, self.mesh, self.dtype, *workload, self.cache_gib
        )
        return InferenceEngine(sampling_params, scheduler_config, self.dtype)

    def load_weights(self) -> DecodeWeights:
        return DecodeWeights.from_model(self.model.load(jax.random.key(0)), self.dtype, donate=True)

    def decode_completion(self, completion: Completion) -> str:
        """Return the text without its stop token, or raise if it was sampled from NaN logits."""
        if np.isnan(completion.log_mu).any():
            raise UserError(f"the logits of {self.model.source.name} are not finite")
        return self.chat.decode(completion.ids, self.stop_token_ids)

    def get_fingerprints(self) -> dict[str, str]:
        """Return the values that must be unchanged to resume an output. The keys are stored."""
        return {
            "weights": self.model.fingerprint,
            "number formats (--dtype)": str(self.dtype),
            "stop tokens": str(self.stop_token_ids),
        }


def show_progress(
    steps: Iterable[list[Completion]], console: Console, label: str, total: int, done: int = 0
) -> Iterator[Completion]:
    """Flatten the output of `InferenceEngine.generate` while showing a progress bar."""
    with console.track_progress(label, total, done) as advance:
        for completions in steps:
            advance(len(completions), sum(len(completion.ids) for completion in completions))
            yield from completions
