"""Times the inference engine's decoding on random weights, and prints one JSON line.

The byte count is the minimum that the steps must read: the weights and the KV cache.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np

from jaxdistill.cli.command import run_command
from jaxdistill.config.common import ModelConfig
from jaxdistill.distributed.hardware import Hardware, get_current_chip
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.inference import DecodeWeights, InferenceEngine, Request, SamplingParams
from jaxdistill.inference.scheduler_config import SchedulerConfig
from jaxdistill.models.spec import ModelSpec
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.timing import measure_time


def time_decoding(
    model: ModelSpec, batch_size: int, prompt_length: int, new_tokens: int
) -> dict[str, float]:
    decoder_config, key = model.abstract.config, jax.random.key(0)
    dtype = jnp.dtype(jnp.bfloat16)
    sizes, mesh = (batch_size, prompt_length, new_tokens), jax.sharding.get_mesh()
    config = SchedulerConfig.for_chip(get_current_chip())
    config = config.fit_to_workload(decoder_config, mesh, dtype, *sizes, cache_gib=None)
    vocab_size = decoder_config.vocab_size
    engine = InferenceEngine(SamplingParams(vocab_size, stop_token_ids=()), config, dtype)
    weights = DecodeWeights.from_model(model.load(key), dtype, donate=True)
    prompts = np.random.default_rng(0).integers(vocab_size, size=(batch_size, prompt_length))

    def time_generation(tokens: int) -> float:
        requests = [Request(index, ids, tokens) for index, ids in enumerate(prompts)]
        with measure_time() as times:
            list(engine.generate(weights, requests, key))
        return times["step_seconds"]

    time_generation(2)  # compiles
    prefill = time_generation(1)
    seconds, steps = time_generation(new_tokens) - prefill, new_tokens - 1
    token_bytes = config.cache_bytes / config.page_count / config.page_size
    mean_length = prompt_length + new_tokens / 2
    step_bytes = model.bytes_per_device + batch_size * mean_length * token_bytes
    return {
        "prefill_tokens_per_second": prompts.size / prefill,
        "tokens_per_second": batch_size * steps / seconds,
        "bytes_per_second": step_bytes * steps / seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory with a config.json")
    for size in "batch_size", "prompt_length", "new_tokens":
        parser.add_argument(size, type=int)
    options = parser.parse_args()
    with run_command(), jax.set_mesh(mesh := Hardware.detect().create_mesh(MeshShape())):
        config = ModelConfig(model=options.model, init="random")
        model = ModelSpec.resolve("model", config, jnp.bfloat16, ResolvedInputs()).with_mesh(mesh)
        sizes = options.batch_size, options.prompt_length, options.new_tokens
        print(json.dumps(time_decoding(model, *sizes)))


if __name__ == "__main__":
    main()
