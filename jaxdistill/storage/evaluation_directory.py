"""An evaluation's output directory: one model's scores, on any number of benchmarks."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxdistill.storage import manifest
from jaxdistill.storage.response_cache import ResponseCache
from jaxdistill.storage.results import SCORES_FILE, Scores
from jaxdistill.utils.errors import UserError, format_key
from jaxdistill.utils.files import acquire_lock, read_json, write_text


class EvaluationRecord(manifest.Manifest):
    resolved_inputs: manifest.StoredInputs
    weights: str  # their fingerprint


class EvaluationDirectory:
    def __init__(self, path: Path):
        self.path, self.report = path, path / "report.html"
        self._record_file, self._scores_file = path / "evaluation.json", path / SCORES_FILE

    def read_record(self) -> EvaluationRecord | None:
        if (self.path / "run.json").exists():
            message = f"{self.path} is a training run's directory; use {self.path / 'scores'}"
            raise UserError(message, key="output")
        return read_json(self._record_file, EvaluationRecord)

    @contextlib.contextmanager
    def acquire_lock(
        self, record: EvaluationRecord, caches: Iterable[ResponseCache]
    ) -> Iterator[None]:
        """Lock the directory, check that it and `caches` can be resumed, and write `record`."""
        message = f"{format_key('output')}: another process is evaluating in {self.path}"
        with acquire_lock(self.path / ".lock", message):
            if stored := self.read_record():
                old, new = {"weights": stored.weights}, {"weights": record.weights}
                manifest.check_fingerprints("output", self.path, old, new, keys=new)
            elif self._scores_file.exists() or self.report.exists():
                message = f"{self.path} has results but no evaluation.json; use a new directory"
                raise UserError(message, key="output")
            for cache in caches:
                manifest.check_resumable("output", cache.file, cache.list_differences())
            write_text(self._record_file, record.model_dump_json(indent=2))
            yield

    def add_scores(self, scores: Scores) -> None:
        stored = read_json(self._scores_file, Scores) or scores
        merged = scores.model_copy(update={"benchmarks": stored.benchmarks | scores.benchmarks})
        write_text(self._scores_file, merged.model_dump_json(indent=2))
