"""Exports any checkpoint of a run's student as a Hugging Face model directory."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdistill.config.common import ExportDtype, ModelConfig
from jaxdistill.config.schema import DataConfig, ExportConfig
from jaxdistill.data.splits import Splits
from jaxdistill.distributed import hosts
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.sharding import MeshShape
from jaxdistill.models import metadata
from jaxdistill.models.config import with_lora
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.families import MERGED_ADAPTER_KEY, read_decoder_config
from jaxdistill.models.lora import save_adapter_config
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.safetensors_io import save_adapter, save_weights
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.weights import build_abstract_model
from jaxdistill.storage.metrics import filter_evaluations, find_best_step
from jaxdistill.storage.resolved_inputs import get_default_inputs
from jaxdistill.storage.run_directory import RunDirectory, RunRecord
from jaxdistill.training.checkpoints import CheckpointManager
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.prng import derive_purpose_key


def export(
    run_dir: str | Path,
    checkpoint: int | str = "last",
    output: str | Path | None = None,
    dtype: ExportDtype | None = None,
    adapter: bool = False,
) -> Path:
    """Export "last", "best" or a step to `output`, by default `RUN_DIR/model-STEP`; return it."""
    directory = RunDirectory(files.resolve_path(run_dir))
    record = directory.read_record()
    if record is None or not directory.checkpoints.exists():
        raise UserError(f"{run_dir} is not the output_dir of a run that has started training")
    lora = record.config.lora
    if adapter:
        if not (lora and record.config.student.init == "pretrained"):
            raise UserError(f"{run_dir} has no adapter; expected lora on a pretrained student")
        check_adapter_exportable(_read_student_config(directory))
    with contextlib.closing(CheckpointManager.for_reading(directory.checkpoints)) as checkpoints:
        step = select_step(directory, checkpoints.steps, checkpoint, record.config.best_metric)
        default_path = directory.path / f"{'adapter' if adapter else 'model'}-{step}"
        destination = files.resolve_path(output) if output else default_path
        if destination.is_file() or any(destination.glob("*")):
            raise UserError(f"{destination} already exists; set --output to a new path")
        hardware = Hardware.detect()
        slice_size = hardware.device_count // hardware.slice_count
        mesh = hardware.create_mesh(MeshShape(data=hardware.slice_count, fsdp=slice_size))
        with jax.set_mesh(mesh):
            if lora and not adapter:  # the adapter is merged into the base
                student = load_full_precision_base(record, mesh)
            else:
                config = with_lora(read_decoder_config(_read_student_config(directory)), lora)
                student = build_abstract_model(config, mesh, jnp.float32)
            student = checkpoints.restore_student(step, student)
            settings = ExportConfig(dtype=dtype or record.config.export.dtype, adapter=adapter)
            write_model(directory, student, destination, settings)
    return destination


def check_adapter_exportable(student_config: Mapping[str, Any]) -> None:
    """PEFT would load the exported adapter instead of the base's adapter, not on top of it."""
    if MERGED_ADAPTER_KEY in student_config:
        raise UserError(
            "cannot export the adapter alone, because student.model already has a PEFT adapter. "
            "Export the merged model instead"
        )


def _read_student_config(directory: RunDirectory) -> dict[str, Any]:
    return json.loads((directory.student_metadata / "config.json").read_bytes())


def load_full_precision_base(record: RunRecord, mesh: Mesh) -> Decoder:
    config, inputs = record.config, record.resolved_inputs
    with hosts.synchronize_errors():
        spec = ModelSpec.resolve("student", _resolve_base(record), jnp.float32, inputs, config.lora)
        spec = spec.with_mesh(mesh)
        if spec.fingerprint != record.fingerprints["student.model"]:
            setting = f"student.model={config.student.model}"
            raise UserError(f"{setting} has changed since the adapters were trained")
    return spec.load(derive_purpose_key(config.seed, "student"))


def _resolve_base(record: RunRecord) -> ModelConfig:
    """Return the initial student's config, with its local paths made absolute."""
    student, root = record.config.student, Path(record.resolved_inputs.directory)
    names = student.model_dump(include={"model", "tokenizer"}, exclude_none=True)
    paths = {key: root / Path(name).expanduser() for key, name in names.items()}
    return student.model_copy(update={key: str(paths[key]) for key in paths if paths[key].is_dir()})


def save_student_metadata(
    models: ModelSet, splits: Splits, data: DataConfig, directory: RunDirectory
) -> None:
    """Save an export's files except the weights, with the trained stop tokens and template."""
    if (directory.student_metadata / files.MODEL_MARKER_FILE).exists():
        return
    student, chat, system_prompt = models.student, models.chat, data.system_prompt
    tokenizer, stop_ids = chat.tokenizer, models.stop_token_ids
    is_plain = np.concatenate([s.corpus.is_plain_text[s.row_indices] for s in splits.train])
    is_chat = not is_plain.all() or bool(student.original_template or data.chat_template)
    if not is_chat:
        tokenizer, stop_ids = student.tokenizer or tokenizer, ()
    if is_plain.any():
        stop_ids += (chat.end_of_text,)
    if is_plain.all():  # no chat turn is trained, so the student keeps its EOS token
        eos_id = student.tokenizer.eos_token_id if student.tokenizer else None
        stop_ids, system_prompt = (chat.end_of_text if eos_id is None else eos_id, *stop_ids), None
    generation_config = student.generation_config
    if suppressed := generation_config.get("suppress_tokens"):  # former padding rows may be tokens
        changed = student.find_changed_tokens(tokenizer)
        generation_config["suppress_tokens"] = [id_ for id_ in suppressed if id_ not in changed]
    configs, unique_stop_ids = (student.hf_config, generation_config), [*dict.fromkeys(stop_ids)]
    with files.write_atomically(directory.student_metadata) as path:
        metadata.save_metadata(path, *configs, tokenizer, unique_stop_ids, system_prompt, is_chat)


def select_step(run: RunDirectory, steps: list[int], checkpoint: int | str, metric: str) -> int:
    if not steps:
        raise UserError(f"{run.path} has no checkpoint yet")
    if checkpoint == "last":
        return steps[-1]
    if checkpoint == "best":
        evaluations = filter_evaluations(files.read_lines(run.metrics))
        if (best := find_best_step(evaluations, metric, steps)) is None:
            raise UserError(f"no checkpoint in {run.path} has a value for {metric}")
        return best
    if str(checkpoint) not in map(str, steps):
        raise UserError(f"no checkpoint {checkpoint!r}; expected last, best or one of {steps}")
    return int(checkpoint)


def write_model(
    directory: RunDirectory, student: Decoder, destination: Path, settings: ExportConfig
) -> None:
    arguments = directory, student, destination, settings
    with hosts.enter_on_primary_host(lambda: _stage_export(*arguments)) as temporary_path:
        save = save_adapter if settings.adapter else save_weights
        save(student, temporary_path, jnp.dtype(settings.dtype))


@contextlib.contextmanager
def _stage_export(
    directory: RunDirectory, student: Decoder, destination: Path, settings: ExportConfig
) -> Iterator[Path]:
    """Yield a temporary directory that lacks only the weights, then move it to `destination`."""
    record = directory.read_record()
    assert record is not None
    with files.write_atomically(destination) as path:
        files.copy_path(directory.student_metadata, path)
        # Applied to each export, so that the stored metadata is the same in every release.
        metadata.convert_metadata(path)
        data, config = record.config.data, _read_student_config(directory)
        # A student that trained only on plain text has no system prompt.
        system_prompt = data.system_prompt and config.get(metadata.SYSTEM_PROMPT_KEY)
        # A recipe with version 1 compares this model with stored exports that have no defaults.
        if get_default_inputs().model_version > 1:
            metadata.save_template_defaults(path, data.template_args, system_prompt)
        # `transformers` 5 reads the first key, and 4 the second.
        metadata.update_json(path / "config.json", dtype=settings.dtype, torch_dtype=settings.dtype)
        if settings.adapter:
            (path / "config.json").unlink()  # otherwise `transformers` expects a full model
            base = _resolve_base(record)
            commit = record.resolved_inputs.get_model_commit(base.model, base.revision)
            save_adapter_config(student, base.model, commit, path)
        yield path
        for file in path.glob("*.safetensors"):  # safetensors creates them with mode 0600
            shutil.copymode(path / files.MODEL_MARKER_FILE, file)
