"""Runs a generation job: validates it, locks the output, and writes the missing completions."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxdistill.config.generation import GenerationConfig
from jaxdistill.distributed import hosts
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.runtime import explain_out_of_memory, retain_freed_memory, use_mesh
from jaxdistill.generation.prompts import PromptDataset
from jaxdistill.inference import Completion, InferenceEngine
from jaxdistill.inference.model import MEMORY_ADVICE, InferenceModel, show_progress
from jaxdistill.storage.generation_output import GenerationOutput, GenerationRecord
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.startup import start_job
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import prefix_errors, use_key_formatter
from jaxdistill.utils.files import AppendLine
from jaxdistill.utils.timing import measure_time


@dataclasses.dataclass
class GenerationResult:
    """The counts of what one call wrote, and its duration without the time to load the model."""

    replies: int = 0
    cut: int = 0
    tokens: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0


class GenerationJob(NamedTuple):
    model: InferenceModel
    prompts: PromptDataset
    engine: InferenceEngine

    def get_fingerprints(self) -> dict[str, str]:
        return self.model.get_fingerprints() | {"prompts": self.prompts.fingerprint}


@use_key_formatter(GenerationConfig.translate_key)
def generate(config: GenerationConfig) -> GenerationResult:
    """Write the completions that `config.output` does not contain yet."""
    output = GenerationOutput(config.output) if config.output else None
    read_record = output.check_config if output else lambda _: None
    config, hardware, inputs, console = start_job(config, read_record, stderr=True)
    with hosts.synchronize_errors():
        job = prepare_generation(config, hardware, inputs, console)
        fingerprints = job.get_fingerprints()
        record = GenerationRecord(config=config, resolved_inputs=inputs, fingerprints=fingerprints)
    hosts.check_equal_across_hosts(fingerprints)
    prompts, total = job.prompts, job.prompts.line_count
    stdout = contextlib.nullcontext((_write_to_stdout, 0))
    with hosts.enter_on_primary_host(
        lambda: output.acquire_lock(record, prompts.is_expected_line) if output else stdout
    ) as writer:
        append_line, first_line = writer or (lambda _: None, 0)
        if first_line := hosts.all_gather(first_line)[0]:
            console.print_message(f"{config.output} has {first_line:,} of {total:,} completions.")
        if first_line >= total:
            return GenerationResult()
        with use_mesh(job.model.mesh, config.dtype), explain_out_of_memory(lambda: MEMORY_ADVICE):
            key, weights = jax.random.key(config.seed), job.model.load_weights()
            with retain_freed_memory(), measure_time() as times:
                steps = job.engine.generate(weights, prompts.iterate_requests(first_line), key)
                completions = show_progress(steps, console, "completions", total, first_line)
                result = _write_in_order(completions, prompts, append_line, first_line)
    result.seconds, result.compile_seconds = times["step_seconds"], times["compile_seconds"]
    console.print_message(
        f"Wrote {result.replies:,} line(s) ({result.cut:,} truncated), {result.tokens:,} tokens, "
        f"in {result.seconds:.1f} s, of which {result.compile_seconds:.1f} s compiling."
    )
    return result


def prepare_generation(
    config: GenerationConfig, hardware: Hardware, resolved_inputs: ResolvedInputs, console: Console
) -> GenerationJob:
    """Resolve and validate the job without loading weights."""
    model = InferenceModel.from_config(config, hardware, resolved_inputs)
    for notice in model.model.list_notices(model.chat.tokenizer):
        console.print_message(notice)
    with console.track_tokenization() as on_rows:
        prompts = PromptDataset(config, model, resolved_inputs, on_rows)
    params = model.create_sampling_params(config.temperature, config.top_k, config.top_p)
    with prefix_errors(key="cache_gib"):
        sizes = prompts.line_count, prompts.max_length, config.max_new_tokens
        engine = model.create_engine(params, *sizes)
    if prompts.copied_columns:
        console.print_message(f"Copied to the output, not in the prompt: {prompts.copied_columns}")
    if prompts.unused_fields:
        console.print_message(f"Unused: {prompts.unused_fields}")
    if prompts.replaced_columns:
        console.print_message(f"Replaced in the output: {prompts.replaced_columns}")
    return GenerationJob(model, prompts, engine)


def _write_to_stdout(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def _write_in_order(
    completions: Iterable[Completion], prompts: PromptDataset, append: AppendLine, first_line: int
) -> GenerationResult:
    """Buffer the completions that finish out of order, so that the file never has a gap."""
    result, pending_lines = GenerationResult(), {}
    for completion in completions:
        pending_lines[prompts.get_line_index(completion)] = prompts.format_line(completion)
        result.tokens += len(completion.ids)
        result.cut += completion.finish_reason == "length"
        while line := pending_lines.pop(first_line + result.replies, None):
            append(line)
            result.replies += 1
    return result
