"""Compiles the steps at the HPD paper's shapes on fake devices. Prints one JSON line per mesh.

Nothing is run, so it needs little memory. It uses a TPU's settings, with the CPU compiler.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from benchmarks import harness, synthetic
from benchmarks.paper_scale import PAPER
from jaxdistill.config import load_config
from jaxdistill.distributed.hardware import CHIPS, Hardware
from jaxdistill.distributed.sharding import get_activation_spec
from jaxdistill.inference import DecodeWeights, Request
from jaxdistill.inference.model_runner import ModelRunner, get_decode_spec
from jaxdistill.inference.scheduler import Scheduler
from jaxdistill.models.weights import get_named_weights, is_stacked, replace_weights
from jaxdistill.objectives.chunked_loss import TeacherStates
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.teachers.teacher import _run_forward
from jaxdistill.training.job import Job
from jaxdistill.training.preparation import prepare_training

_COLLECTIVE = re.compile(r"= (.*?) (all-\w+(?:-all)?|reduce-scatter|collective-permute)\S*\(")


def write_paper_config(directory: Path) -> Path:
    models = {
        role: {"model": str(synthetic.write_model(directory / role, shape, PAPER.word_count))}
        for role, shape in (("student", PAPER.student), ("teacher", PAPER.teacher))
    }
    rows = synthetic.generate_rows(2, PAPER.long, PAPER.word_count)
    data = harness.write_rows(directory / "data.jsonl", rows)
    sizes = {
        "data": {"train": str(data), "max_length": PAPER.long},
        "train": {"steps": 10, "batch_size": 64},
        "rollout": {"max_new_tokens": 10_000},
    }
    return harness.write_config(directory, models | sizes)


def _make_abstract(job: Job, arrays: Any, dims: str = "B") -> Any:
    sharding = NamedSharding(job.mesh, get_activation_spec(dims))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def _make_decode_weights(job: Job) -> DecodeWeights:
    def make_copy(name: str, weight: Any) -> Any:
        sharding = NamedSharding(job.mesh, get_decode_spec(weight, is_stacked(name)))
        shape = weight.shape[is_stacked(name) :]
        return jax.ShapeDtypeStruct(shape, job.train_step.dtype, sharding=sharding)

    student = job.models.student.abstract
    copies = {name: make_copy(name, w) for name, w in get_named_weights(student).items()}
    layer = tuple(copy for name, copy in copies.items() if is_stacked(name))
    non_layer = {name: None if is_stacked(name) else copy for name, copy in copies.items()}
    return DecodeWeights([layer], replace_weights(student, non_layer))


def trace_training(job: Job, key: Any) -> dict[str, Any]:
    train_step, teacher = job.train_step, job.models.teachers[None].abstract
    batch = _make_abstract(job, job.batches[0].microbatches[0].arrays)
    teacher_step = _run_forward.trace(teacher, train_step.head, batch, True)
    states = TeacherStates(*_make_abstract(job, teacher_step.out_info), teacher.head_VD)
    student, trained = train_step.student, train_step.abstract_state.trained
    steps = type(train_step)
    return {
        "teacher": teacher_step,
        "student": steps.accumulate_gradient.trace(
            train_step, trained[0], student, batch, states, key
        ),
        "update": steps.apply_update.trace(
            train_step, train_step.optimizer, trained, trained[0], 1.0
        ),
    }


def trace_sampling(job: Job, key: Any) -> dict[str, Any]:
    config, params = job.engines.train.scheduler_config, job.engines.train.sampling_params
    decoder_config, dtype = job.models.student.abstract.config, job.train_step.dtype
    runner = ModelRunner(decoder_config, dtype, params, config.attention_group_size)
    weights = _make_decode_weights(job)
    scheduler, rows = Scheduler(config, params.stop_token_ids), job.packer.microbatch_size
    scheduler.admit(Request(0, job.datasets.rows[0][0].prompt, 1))
    row = (
        scheduler.pop_prefill_row().pad_to_length(config.max_prefill_tokens),
        scheduler.build_decode_row(config.max_num_seqs),
    )
    prompts, batch = _make_abstract(job, jax.tree.map(lambda x: np.stack([x] * rows), row))
    cache = jax.eval_shape(lambda: runner.allocate_cache(rows, config.page_count, config.page_size))
    layer = runner, weights.layers[0], _make_abstract(job, cache[0], "B_K")

    def make_hidden(tokens_BT: Any) -> Any:
        shape = *tokens_BT.shape, decoder_config.hidden_size
        return _make_abstract(job, jax.ShapeDtypeStruct(shape, dtype))

    x_BTD = make_hidden(batch.token_BT)
    return {
        "prefill": ModelRunner._run_layer.trace(
            *layer, make_hidden(prompts.token_BT), prompts, False
        ),
        "embed": ModelRunner._embed_tokens.trace(runner, weights.non_layer, batch.token_BT),
        "decode": ModelRunner._run_layer.trace(*layer, x_BTD, batch, False),
        "sample": ModelRunner._sample_tokens.trace(runner, weights.non_layer, x_BTD, batch, key),
    }


def list_collective_sizes(program: str) -> list[int]:
    """Return the per-device element count of each collective's largest output."""
    return [
        max(int(np.prod(json.loads(shape))) for shape in re.findall(r"\[[\d,]*\]", result))
        for result, _ in _COLLECTIVE.findall(program)
    ]


def _find_chunk_loops(job: Job, program: str) -> list[str]:
    """Return the bodies of the loops that compute a chunk's logits."""
    vocab_size = job.models.student.abstract.config.vocab_size
    logits = f"[{job.train_step.head.chunk_size},{vocab_size}]"
    names = set(re.findall(r"body=(%[\w.-]+)", program))
    bodies = (block for block in program.split("\n\n") if block.partition(" ")[0] in names)
    return [body for body in bodies if logits in body]


def analyze_mesh(config: Path, data: int, fsdp: int, tensor: int) -> dict[str, Any]:
    count = data * fsdp * tensor
    hardware = Hardware(CHIPS["v5p"], count, devices=jax.devices()[:count])
    # The CPU's compiler would widen bfloat16 anyway.
    settings = [f"mesh={{data: {data}, fsdp: {fsdp}}}", "dtype=float32", "train.remat=true"]
    offline, on_policy = (
        prepare_training(
            load_config(config, [*settings, name]), hardware, ResolvedInputs(), lambda _: None
        )
        for name in ("objective.name=hpd", "objective.name=mopd")
    )
    with jax.set_mesh(offline.mesh):
        key = jax.eval_shape(jax.random.key, 0)
        traced = trace_training(offline, key) | trace_sampling(on_policy, key)
        compiled = {name: step.lower().compile() for name, step in traced.items()}
    teacher, student, update = (compiled[n].memory_analysis() for n in list(traced)[:3])
    argument_bytes = update.argument_size_in_bytes + teacher.argument_size_in_bytes
    temp_bytes = max(usage.temp_size_in_bytes for usage in (teacher, student, update))
    train_program = compiled["student"].as_text()
    loops = _find_chunk_loops(offline, train_program)
    decode_program = "".join(compiled[name].as_text() for name in ("embed", "decode", "sample"))
    return {
        "mesh": [data, fsdp, tensor],
        "state_bytes": update.argument_size_in_bytes,  # weights, gradient and two moments
        "peak_bytes": argument_bytes + temp_bytes + teacher.output_size_in_bytes,
        "estimated_bytes": round(offline.memory.peak),
        "chunk_loops": len(loops),
        "collectives_a_chunk": len(list_collective_sizes("".join(loops))),
        "largest_collective_a_microbatch": max(list_collective_sizes(train_program)),
        "largest_collective_a_token": max(list_collective_sizes(decode_program), default=0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", nargs="+", metavar="DATA,FSDP,TENSOR")
    shapes = [tuple(map(int, mesh.split(","))) for mesh in parser.parse_args().meshes]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(max(map(np.prod, shapes))))
    with tempfile.TemporaryDirectory() as directory:
        config = write_paper_config(Path(directory))
        for shape in shapes:
            print(json.dumps(analyze_mesh(config, *shape)), flush=True)


if __name__ == "__main__":
    main()
