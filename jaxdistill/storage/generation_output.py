"""The append-only output file of `generate`, and the record that lets the job resume."""

import contextlib
from collections.abc import Callable, Iterator

import pydantic

from jaxdistill.config.generation import CHECKED_BY_CONTENT, GenerationConfig
from jaxdistill.storage import manifest
from jaxdistill.utils import files
from jaxdistill.utils.errors import UserError


class GenerationRecord(manifest.Manifest):
    config: GenerationConfig
    resolved_inputs: manifest.StoredInputs
    fingerprints: dict[str, str]


class GenerationOutput:
    def __init__(self, path: str):
        self._path = files.resolve_path(path)
        # Hidden files, so that a glob over the data does not match them.
        self._record_file = self._path.with_name(f".{self._path.name}.record")
        self._lock_file = self._path.with_name(f".{self._path.name}.lock")

    def check_config(self, config: GenerationConfig) -> GenerationRecord | None:
        """Return the record of the job that `config` resumes, or None if the file is empty."""
        if files.is_empty(self._path):
            return None
        try:
            record = GenerationRecord.model_validate_json(self._record_file.read_bytes())
        except (FileNotFoundError, pydantic.ValidationError) as error:
            message = f"{self._path} exists without a valid {self._record_file.name}"
            raise UserError(f"{message}; use a new path", key="output") from error
        differences = manifest.compare_configs(record.config, config, *CHECKED_BY_CONTENT)
        manifest.check_resumable("output", self._path, differences)
        return record

    @contextlib.contextmanager
    def acquire_lock(
        self, record: GenerationRecord, is_expected_line: Callable[[int, bytes], bool]
    ) -> Iterator[tuple[files.AppendLine, int]]:
        """Yield a function that appends a line, and the number of complete lines in the file."""
        line_count = 0

        def check_line(line: bytes) -> None:
            nonlocal line_count
            if not is_expected_line(line_count, line):
                message = f"{self._path}, line {line_count + 1}: the file was edited"
                raise UserError(f"cannot resume {message}; use a new path", key="output")
            line_count += 1

        with files.acquire_lock(self._lock_file, f"another process is writing {self._path}"):
            if stored := self.check_config(record.config):
                old, new = stored.fingerprints, record.fingerprints
                manifest.check_fingerprints("output", self._path, old, new, keys=old)
            files.write_text(self._record_file, record.model_dump_json(indent=2))
            with files.open_for_append(self._path, check_line) as append_line:
                yield append_line, line_count
