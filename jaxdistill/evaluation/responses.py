"""Generates responses to conversations with a model on this job's devices."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdistill.data.messages import Message
from jaxdistill.distributed.runtime import retain_freed_memory
from jaxdistill.inference import DecodeWeights, SamplingParams
from jaxdistill.inference.model import InferenceModel, show_progress
from jaxdistill.inference.request import build_request
from jaxdistill.storage.response_cache import Conversations, Line, ResponseKey, ResponseStream
from jaxdistill.utils.console import Console

_EMPTY_RESPONSE: Line = {"text": "", "is_cut": True, "ids": []}  # the prompt fills the context


class ResponseGenerator(NamedTuple):
    model: InferenceModel
    load_weights: Callable[[], DecodeWeights]  # called only if there is a request to run
    key: jax.Array
    console: Console
    progress_label: str = "responses"
    watch: Callable[[Iterable[Any]], Iterable[Any]] = iter  # wraps the engine's step iterator

    def generate(
        self, conversations: Conversations[Message], params: SamplingParams, max_new_tokens: int
    ) -> ResponseStream:
        """Each response depends only on its own key and prompt, not on the other requests."""
        model, samples_by_prompt, requests = self.model, collections.defaultdict(list), []
        for key, messages in conversations.items():
            prompt_index = 2 * key.problem + key.part
            samples_by_prompt[prompt_index, model.chat.render_prompt(messages)].append(key.sample)
        limits = max_new_tokens, model.model.context_length
        for (prompt_index, prompt), samples in samples_by_prompt.items():
            [ids] = model.chat.encoder.encode([prompt])
            request = build_request(prompt_index, np.array(ids, np.int32), samples, *limits)
            if request.max_new_tokens > 0:
                requests.append(request)
            else:
                yield from ((_to_key(prompt_index, sample), _EMPTY_RESPONSE) for sample in samples)
        if not requests:
            return
        count, max_prompt_length = len(conversations), max(len(request.ids) for request in requests)
        engine = model.create_engine(params, count, max_prompt_length, max_new_tokens)
        steps = self.watch(engine.generate(self.load_weights(), requests, self.key))
        with retain_freed_memory():
            for completion in show_progress(steps, self.console, self.progress_label, count):
                text, ids = model.decode_completion(completion), completion.ids.tolist()
                line = {"text": text, "is_cut": completion.finish_reason == "length", "ids": ids}
                yield _to_key(completion.prompt_index, completion.sample_index), line


def _to_key(prompt_index: int, sample_index: int) -> ResponseKey:
    return ResponseKey(prompt_index // 2, sample_index, prompt_index % 2)
