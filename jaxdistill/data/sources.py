"""Reads rows from files and Hub data sets, each with its location for error messages.

Text formats go through the standard library, which keeps every value as it was written. Readers
that infer a type for each column turn "007" into 7, "NA" into null and "2024-01-02" into a time.
"""

import contextlib
import csv
import functools
import glob
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from jaxdistill.config.common import Source
from jaxdistill.config.shipped import locate_input
from jaxdistill.data.delimited import read_delimited
from jaxdistill.data.json_text import check_nesting_depth, parse_json, parse_json_prefix
from jaxdistill.storage import hub
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.files import expand_glob, is_remote

MAX_ROW_CHARACTERS = 10_000_000

_ARRAY_START, _ARRAY_SEPARATOR, _ARRAY_END = map(re.compile, (r"\s*\[\s*", r"\s*,\s*", r"\s*]\s*"))
_RENDERED_KEYS = ("tools", "functions", "arguments")  # templates render these as JSON

Rows = Iterator[tuple[str, Any]]


class RowReader(NamedTuple):
    name: str
    identity: str  # changes whenever the rows or their locations do
    read: Callable[[], Rows]


def open_source(source: Source, default_split: str, resolved_inputs: ResolvedInputs) -> RowReader:
    path = locate_input(source.path)
    if path.is_dir():
        raise UserError(f"{source.path} is a directory; use a glob such as '{source.path}/*.jsonl'")
    files = [path] if path.exists() else expand_glob(path)
    if not files:
        if _get_format(path) in _READERS or glob.has_magic(source.path) or is_remote(path):
            raise UserError(f"no file matches {source.path} (working directory: {Path.cwd()})")
        commit = resolved_inputs.resolve_commit("dataset", source.path, source.revision)
        if source.file:
            file = hub.download_data(source.path, commit, source.file)
            return open_source(Source(path=file), default_split, resolved_inputs)
        address = source.path, source.subset, source.split or default_split, commit
        return RowReader(source.path, repr(address), lambda: _read_hub(*address))
    if source.split or source.subset or source.file or source.revision:
        raise UserError(f"{source.path}: split, subset, file and revision are for Hub data sets")
    identity = repr([_hash_file(file) for file in files])
    return RowReader(source.path, identity, lambda: _read_files(files))


def is_prompt_only_source(source: Source) -> bool:
    return _READERS.get(_get_format(Path(source.path))) is _read_prompts


def _get_format(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _open_file(file: Path, is_text: bool) -> Iterator[IO[Any]]:
    with file.open("rb") as stored:
        stream: Any = gzip.open(stored) if file.suffix.lower() == ".gz" else stored  # noqa: SIM115
        yield io.TextIOWrapper(stream, encoding="utf-8-sig") if is_text else stream


def _hash_file(file: Path) -> tuple[str, str]:
    if _get_format(file) not in _READERS:
        raise UserError(f"{file}: the name must end in {', '.join(_READERS)}, with or without .gz")
    try:
        with file.open("rb") as stream:
            return str(file), hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error


def _read_files(files: list[Path]) -> Rows:
    for file in files:
        try:
            yield from _READERS[_get_format(file)](file)
        except UnicodeDecodeError as error:
            raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        except (OSError, EOFError, RecursionError, zlib.error, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read {file}: {error}") from error


def _read_lines(file: Path) -> Iterator[str]:
    """Yield lines with normalized newlines, reading at most `MAX_ROW_CHARACTERS` + 1 of each."""
    with _open_file(file, is_text=True) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                message = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters"
                raise UserError(f"{file}, line {number}: {message}{_get_array_hint(line)}")
            yield line


def _read_nonblank_lines(file: Path) -> Iterator[tuple[str, str]]:
    lines = enumerate(_read_lines(file), 1)
    return ((f"{file}, line {number}", line) for number, line in lines if line.strip())


def _get_array_hint(line: str) -> str:
    return "; if the file is one JSON array, name it .json" if line.lstrip()[:1] == "[" else ""


def _read_jsonl(file: Path) -> Rows:
    for location, line in _read_nonblank_lines(file):
        if hint := _get_array_hint(line):
            raise UserError(f"{location}: a .jsonl file must have one object per line{hint}")
        try:
            with prefix_errors(location):
                row = parse_json(line)
        except json.JSONDecodeError as error:
            hint = "; each row must be on one line" if line.strip() == "{" else ""
            raise UserError(f"{location}: not valid JSON ({error.msg}){hint}") from error
        yield location, row


def _read_json(file: Path) -> Rows:
    with _open_file(file, is_text=True) as stream:
        text = stream.read()
    try:
        yield from _parse_json_rows(file, text)
    except json.JSONDecodeError as error:
        hint = "; for one object per line, name it .jsonl" if error.msg == "Extra data" else ""
        location = f"{file}, line {error.lineno}"
        raise UserError(f"{location}: not valid JSON ({error.msg}){hint}") from error


def _parse_json_rows(file: Path, text: str) -> Rows:
    """Parse the elements of a JSON array one by one, so that an error can name its row."""
    if not (separator := _ARRAY_START.match(text)):
        with prefix_errors(str(file)):
            parse_json(text)
        raise UserError(f"{file} must contain a list of rows")
    row_number, index = 0, separator.end()
    while separator and not _ARRAY_END.match(text, index):
        row_number += 1
        location = f"{file}, row {row_number}"
        with prefix_errors(location):
            row, index = parse_json_prefix(text, index)
        yield location, row
        if separator := _ARRAY_SEPARATOR.match(text, index):
            index = separator.end()
    if not (end := _ARRAY_END.match(text, index)):
        raise json.JSONDecodeError("Expecting ',' delimiter", text, index)
    if end.end() < len(text):
        raise json.JSONDecodeError("Extra data", text, end.end())


def _read_csv(file: Path, delimiters: str) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    return read_delimited(str(file), lambda: _read_lines(file), delimiters)


def _read_prompts(file: Path) -> Rows:
    for location, line in _read_nonblank_lines(file):
        yield location, {"prompt": line.rstrip()}


def _read_parquet(file: Path) -> Rows:
    with _open_file(file, is_text=False) as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        names = table.schema_arrow.names
        if len(set(names)) < len(names):
            raise UserError(f"{file}: two columns are named {max(names, key=names.count)!r}")
        batches = table.iter_batches(batch_size=1024)
        yield from _read_arrow_rows(file, (row for batch in batches for row in batch.to_pylist()))


def _read_hub(repo_id: str, subset: str | None, split: str, commit: str) -> Rows:
    import datasets  # slow to import, and only the Hub needs it

    try:
        rows = datasets.load_dataset(repo_id, subset, split=split, revision=commit)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"cannot load {repo_id}: {error}") from error
    return _read_arrow_rows(f"{repo_id} ({split})", rows)


def _drop_null_padding(value: Any, is_rendered: bool = False) -> Any:
    """Remove the nulls that Arrow adds for other rows' keys, where a template would render them."""
    if isinstance(value, list):
        return [_drop_null_padding(item, is_rendered) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _drop_null_padding(item, is_rendered or key.lower() in _RENDERED_KEYS)
        for key, item in value.items()
        if item is not None or not is_rendered
    }


def _read_arrow_rows(origin: object, rows: Iterable[Any]) -> Rows:
    for row_number, row in enumerate(rows, 1):
        location = f"{origin}, row {row_number}"
        with prefix_errors(location):
            check_nesting_depth(row)
        yield location, _drop_null_padding(row)


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _read_jsonl,
    ".json": _read_json,
    ".csv": functools.partial(_read_csv, delimiters=",;\t"),
    ".tsv": functools.partial(_read_csv, delimiters="\t"),
    ".parquet": _read_parquet,
    ".txt": _read_prompts,
}
