"""Reads the rows of CSV and TSV files."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxdistill.data.json_text import TableCell
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.errors import UserError

_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's first line
_BRACKETED_OR_NUMBER = re.compile(r"[(\[{][^()\[\]{}\t]*[)\]}]|(?<=\d),(?=\d{3}\b)")
_QUOTING_RULE = "A cell that contains a quotation mark must be quoted, with that mark doubled"
# Some multi-line cells look like rows by chance. In a file with many such cells, few do.
_MAX_ROW_LIKE_FRACTION = 0.1


class _Dialect(NamedTuple):
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    skipped_line_count: int


class _Record(NamedTuple):
    line_number: int
    lines: list[str]
    fields: list[str]


def read_delimited(
    file_name: str, read_lines: Callable[[], Iterator[str]], delimiters: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row with its location. `read_lines` starts at the file's first line each time."""
    dialect = _detect_dialect(read_lines(), delimiters)

    @functools.cache
    def has_stray_quotes() -> bool:
        row_like_count = total_count = 0
        for record in _parse_records(file_name, read_lines(), dialect):
            total_count += len(record.lines) - 1
            row_like_count += (len(record.lines) - 1) * _spans_rows(record, dialect)
        return row_like_count > _MAX_ROW_LIKE_FRACTION * total_count

    records = _parse_records(file_name, read_lines(), dialect)
    if (header := next(records, None)) is None:
        return
    columns = [name or f"column {number}" for number, name in enumerate(header.fields, 1)]
    if len(set(columns)) < len(columns):
        repeated = max(columns, key=columns.count)
        location = f"{file_name}, line {header.line_number}"
        raise UserError(f"{location}: two columns are named {repeated!r}")
    header_names = _normalize_names(header.fields)
    for record in records:
        location = f"{file_name}, line {record.line_number}"
        if len(record.fields) != len(columns):
            raise UserError(
                f"{location}: {len(record.fields)} fields separated by {dialect.delimiter!r}, but "
                f"the header, which must be the first line, has {len(columns)}: {columns}"
            )
        if get_data_version() == 1:  # no cell is marked as JSON, and the checks below do not apply
            yield location, dict(zip(columns, record.fields, strict=True))
            continue
        if _normalize_names(record.fields) == header_names:
            raise UserError(f"{location}: the header is repeated; use a glob for several files")
        if _spans_rows(record, dialect) and (_has_tsv_lines(record) or has_stray_quotes()):
            raise UserError(
                f"{location}: a quotation mark opens a cell that ends on line "
                f"{record.line_number + len(record.lines) - 1}, but these lines look like separate "
                f"rows. {_QUOTING_RULE}. If they are one cell, convert the file to JSONL"
            )
        cells = (TableCell(x) if x.lstrip().startswith(("[", "{")) else x for x in record.fields)
        yield location, dict(zip(columns, cells, strict=True))


def _detect_dialect(lines: Iterator[str], delimiters: str) -> _Dialect:
    """Use the delimiter of a `sep=` line, or else the most frequent one in the header."""
    nonblank_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    line_number, header = next(nonblank_lines, (0, ""))
    skipped_line_count = 0
    if directive := _SEPARATOR_DIRECTIVE.fullmatch(header):
        delimiters, skipped_line_count = directive[1], line_number
        _, header = next(nonblank_lines, (0, ""))
    delimiter = max(delimiters, key=header.count)
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return _Dialect(delimiter, is_spaced, skipped_line_count)


def _parse_records(file_name: str, lines: Iterator[str], dialect: _Dialect) -> Iterator[_Record]:
    """Yield the records that have content, each with the lines that it was parsed from."""
    delimiter, is_spaced, skipped_count = dialect
    stream, raw_lines = itertools.tee(itertools.islice(lines, skipped_count, None))
    consumed_count, line_number = 0, skipped_count + 1
    try:
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        for fields in reader:
            record_lines = list(itertools.islice(raw_lines, reader.line_num - consumed_count))
            if "".join(fields).strip():
                yield _Record(line_number, record_lines, fields)
            line_number, consumed_count = line_number + len(record_lines), reader.line_num
    except csv.Error as error:
        location = f"{file_name}, line {line_number}"
        raise UserError(f"{location}: not valid CSV ({error}). {_QUOTING_RULE}") from error


def _spans_rows(record: _Record, dialect: _Dialect) -> bool:
    """Return whether a multi-line `record` looks like several rows between two stray quotes."""
    expected_count = len(record.fields) - 1
    if len(record.lines) == 1 or not expected_count:
        return False
    first_line, *lines = filter(str.strip, record.lines)
    if _count_delimiters(first_line, dialect) != expected_count:  # so it is not a row by itself
        return False
    counts = [_count_delimiters(_BRACKETED_OR_NUMBER.sub("", line), dialect) for line in lines]
    return 2 * counts.count(expected_count) > len(counts)


def _has_tsv_lines(record: _Record) -> bool:
    """Return whether every line has a row's tab count. Unlike commas, tabs are rare in prose."""
    return all(line.strip().count("\t") == len(record.fields) - 1 for line in record.lines)


def _count_delimiters(line: str, dialect: _Dialect) -> int:
    """Count the delimiters in `line` that are not indentation or punctuation."""
    if dialect.delimiter == "\t":
        return line.lstrip().count("\t")
    line = line.strip().removesuffix(dialect.delimiter)
    punctuation_count = 0 if dialect.is_spaced else line.count(f"{dialect.delimiter} ")
    return line.count(dialect.delimiter) - punctuation_count


def _normalize_names(fields: list[str]) -> list[str]:
    """Files that were concatenated may differ in byte-order mark, letter case and column order."""
    return sorted(field.strip('\ufeff" ').lower() for field in fields)
