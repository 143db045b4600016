"""Stores responses as they arrive, so that an interrupted evaluation can resume."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxdistill.distributed import hosts
from jaxdistill.storage.manifest import compare_values
from jaxdistill.utils.files import AppendLine, is_empty, open_for_append, read_lines, write_text

Line = dict[str, Any]

_LINES_PER_BROADCAST = 64
_PROMPT_DIGEST_KEY = "asked"


class ResponseKey(NamedTuple):
    """The field names are JSON keys in the stored lines."""

    problem: int  # the row index
    sample: int
    part: int = 0  # 1 for a second turn, or for a pair in swapped order


class _Message(Protocol):
    def as_dict(self) -> dict[str, Any]: ...


type Conversations[M] = Mapping[ResponseKey, list[M]]
type ResponseStream = Iterator[tuple[ResponseKey, Line]]
type GenerateFn[M] = Callable[[Conversations[M]], ResponseStream]


class ResponseCache:
    def __init__(self, file: Path, fingerprint: Mapping[str, Any]):
        """`fingerprint` holds all that the responses depend on, apart from their prompts."""
        self.file, self.fingerprint = file, fingerprint
        self._fingerprint_file = file.with_suffix(".settings.json")

    def list_differences(self, keys: Iterable[str] | None = None) -> list[str]:
        """Describe each of `keys` (by default all) in which the stored fingerprint differs."""
        if is_empty(self._fingerprint_file) or is_empty(self.file):
            return []
        [stored] = read_lines(self._fingerprint_file)
        return compare_values(stored, json.loads(json.dumps(self.fingerprint)), keys)

    def get_or_generate[M: _Message](
        self, conversations: Conversations[M], generate: GenerateFn[M]
    ) -> dict[ResponseKey, Line]:
        """Return a line for each conversation. `generate` receives only the cache misses."""
        digests = {
            key: compute_digest([message.as_dict() for message in messages])
            for key, messages in conversations.items()
        }
        stored = ((_get_key(line), line) for line in self._read_lines())
        lines = {key: line for key, line in stored if line[_PROMPT_DIGEST_KEY] == digests.get(key)}
        if missing := {key: turns for key, turns in conversations.items() if key not in lines}:
            with hosts.enter_on_primary_host(self._open_for_append) as append_line:
                for key, response in generate(missing):
                    lines[key] = key._asdict() | {_PROMPT_DIGEST_KEY: digests[key]} | response
                    if append_line:
                        text = json.dumps(lines[key], ensure_ascii=False) + "\n"
                        append_line(text.encode(errors="backslashreplace"))
        return {key: lines[key] for key in conversations}

    def read_keys(self) -> set[ResponseKey]:
        return set(map(_get_key, self._read_lines()))

    def _read_lines(self) -> Iterator[Line]:
        """Read on the primary host, and broadcast the lines to the other hosts."""
        with hosts.synchronize_errors():
            lines = read_lines(self.file) if hosts.is_primary_host() else []
        for start in range(0, hosts.all_gather(len(lines))[0], _LINES_PER_BROADCAST):
            yield from hosts.all_gather(lines[start : start + _LINES_PER_BROADCAST])[0]

    def _open_for_append(self) -> contextlib.AbstractContextManager[AppendLine]:
        write_text(self._fingerprint_file, json.dumps(self.fingerprint) + "\n")
        return open_for_append(self.file)


def _get_key(line: Line) -> ResponseKey:
    return ResponseKey._make(line[name] for name in ResponseKey._fields)


def compute_digest(value: object) -> str:
    """Hash the JSON encoding of `value`, which is stable across releases."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
