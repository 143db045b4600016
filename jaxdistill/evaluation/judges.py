"""An LLM judge: a model on this job's devices, or one behind an HTTP endpoint."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdistill.config.common import InferenceConfig
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.data.messages import Message
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.runtime import use_mesh
from jaxdistill.evaluation.judging import JudgePrompts, read_judge_prompts
from jaxdistill.evaluation.responses import ResponseGenerator
from jaxdistill.inference.http_client import EndpointClient
from jaxdistill.inference.model import InferenceModel
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.response_cache import (
    Conversations,
    GenerateFn,
    ResponseCache,
    ResponseStream,
    compute_digest,
)
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import prefix_errors


class Judge(NamedTuple):
    generate: GenerateFn[Message]
    prompts: JudgePrompts
    fingerprint: Mapping[str, Any]
    check_connection: Callable[[], None] = lambda: None

    def create_response_cache(self, directory: Path) -> ResponseCache:
        return ResponseCache(directory / "verdicts.jsonl", self.fingerprint)


def resolve_judge(
    config: EvaluationConfig, hardware: Hardware, resolved_inputs: ResolvedInputs, console: Console
) -> Judge:
    with prefix_errors(key="judge_prompts"):
        prompts = read_judge_prompts(config.judge_prompts)
    fingerprint = config.model_dump(include={"judge", "judge_max_new_tokens"})
    fingerprint["judge_prompts"] = compute_digest(prompts)
    if config.judge_url:
        client = EndpointClient(config, console)
        return Judge(client.request_verdicts, prompts, fingerprint, client.check_connection)
    shared_settings = config.model_dump(include={"dtype", "tensor", "cache_gib"})
    judge_config = InferenceConfig(model=str(config.judge), **shared_settings)
    model = InferenceModel.from_config(judge_config, hardware, resolved_inputs, "judge")
    # Check that the chat template accepts a system message, before any weights load.
    model.chat.render_prompt([Message("system", "Judge."), Message("user", "This.")])
    load_weights = functools.cache(model.load_weights)

    def generate(conversations: Conversations[Message]) -> ResponseStream:
        with use_mesh(model.mesh, config.dtype):
            key, greedy = jax.random.key(0), model.create_sampling_params(0)
            generator = ResponseGenerator(model, load_weights, key, console, "verdicts")
            yield from generator.generate(conversations, greedy, config.judge_max_new_tokens)

    return Judge(generate, prompts, fingerprint | {"judge": model.model.fingerprint})
