"""The layout of a training run's output directory, and the checks before a resume."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxdistill.config.loading import dump_config
from jaxdistill.config.schema import Config
from jaxdistill.storage import manifest
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError

FORMAT_VERSION = 1
_LOCK_NAME = ".lock"


class RunRecord(manifest.Manifest):
    """`run.json`, which identifies the run. Unlike `config.yaml`, it must not be edited."""

    format_version: int = FORMAT_VERSION
    config: Config
    resolved_inputs: manifest.StoredInputs
    fingerprints: dict[str, str]


class RunDirectory:
    def __init__(self, path: Path):
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.samples = path / "samples"
        self.token_weights = path / "token_weights"
        self.validation = path / "validation"
        self.report = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        # The student's config and tokenizer, so that an export needs only this directory.
        self.student_metadata = path / "student"
        self._record_file = path / "run.json"

    def is_finished(self) -> bool:
        return (self.model / files.MODEL_MARKER_FILE).exists()

    def delete_samples_after(self, step: int) -> None:
        for file in [*self.samples.glob("*.jsonl"), *self.token_weights.glob("*.jsonl")]:
            if file.stem.isdigit() and int(file.stem) > step:
                file.unlink()
        for file in self.validation.glob("*/*/*"):
            if (name := file.parent.parent.name).isdigit() and int(name) > step and file.is_file():
                file.unlink()

    def read_record(self) -> RunRecord | None:
        record = files.read_json(self._record_file, RunRecord)
        if record and record.format_version > FORMAT_VERSION:
            raise UserError(
                f"{self._record_file} is from a newer jaxdistill: format_version is "
                f"{record.format_version}, expected at most {FORMAT_VERSION}"
            )
        return record

    def check_config(self, config: Config) -> RunRecord | None:
        """Return the record of the run that `config` resumes, or None if the directory is empty."""
        if record := self.read_record():
            differences = manifest.compare_configs(record.config, config)
            manifest.check_resumable("output_dir", self.path, differences)
        elif self.path.is_file() or any(
            not entry.name.startswith((_LOCK_NAME, files.PARTIAL_PREFIX))
            for entry in self.path.glob("*")
        ):
            message = f"{self.path} is neither empty nor a run directory; use a new directory"
            raise UserError(message, key="output_dir")
        return record

    @contextlib.contextmanager
    def acquire_lock(self, record: RunRecord) -> Iterator[None]:
        """Lock the directory, check that it can be resumed, and write `record` and its config."""
        message = f"output_dir: another process is training in {self.path}"
        with files.acquire_lock(self.path / _LOCK_NAME, message):
            if stored := self.check_config(record.config):
                old, new = stored.fingerprints, record.fingerprints
                manifest.check_fingerprints("output_dir", self.path, old, new, keys=new)
            record_text, config_text = record.model_dump_json(indent=2), dump_config(record.config)
            files.write_text(self._record_file, record_text)
            files.write_text(self.path / "config.yaml", config_text)
            yield
