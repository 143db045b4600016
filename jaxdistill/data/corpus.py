"""Tokenizes one source's rows into a memory-mapped Arrow file in the cache directory."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.conversations import ConversationReader
from jaxdistill.data.messages import PLAIN_TEXT, Message
from jaxdistill.data.packing import Example, TokenSequence
from jaxdistill.data.shared_prefixes import SequenceSuffix, expand_sequences
from jaxdistill.data.sources import RowReader
from jaxdistill.data.token_cache import build_temporary, hash_tokenization_code, load_or_build
from jaxdistill.data.versions import get_data_version
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.errors import UserError, prefix_errors
from jaxdistill.utils.files import create_private_directory, get_cache_directory

_ROWS_PER_BATCH = 256
_SEQUENCE_COLUMNS = ("shared_lengths", "ids", "is_response")

_SCHEMA = pa.schema(
    {
        "shared_lengths": pa.list_(pa.int64()),
        "ids": pa.list_(pa.list_(pa.int32())),
        "is_response": pa.list_(pa.list_(pa.int8())),
        "length": pa.int64(),  # of the row's longest sequence
        "response_start": pa.int64(),  # the position of the first loss token; 0 if there is none
        "loss_token_count": pa.int64(),
        "prompt": pa.list_(pa.int32()),  # for sampling; empty unless required
        "prompt_length": pa.int64(),
        "domain": pa.string(),
        "answer": pa.string(),
        "json": pa.string(),  # the columns that a reward or `generate` reads
        "location": pa.string(),
        "prompt_hash": pa.uint64(),
        "stratum_hash": pa.uint64(),
        "is_truncated": pa.bool_(),  # the response reached its limit when it was generated
        "has_control_token": pa.bool_(),
        "is_plain_text": pa.bool_(),
        "used": pa.list_(pa.string()),  # the source's columns, listed in each batch's last row
        "unused": pa.list_(pa.string()),
    }
)


class Corpus:
    """Random access to tokenized rows. Each array attribute has one entry for each row."""

    def __init__(self, contents: pa.Buffer, name: str):
        file = pa.ipc.open_file(contents)
        self._batches = [file.get_batch(index) for index in range(file.num_record_batches)]
        if not self._batches:
            raise UserError(f"{name} has no rows")
        self._table = table = pa.Table.from_batches(self._batches, _SCHEMA)
        self.source_row_count: int = table.num_rows
        self.length: np.ndarray = table["length"].to_numpy()
        self.response_start: np.ndarray = table["response_start"].to_numpy()
        self.loss_token_count: np.ndarray = table["loss_token_count"].to_numpy()
        self.prompt_length: np.ndarray = table["prompt_length"].to_numpy()
        self.prompt_hash: np.ndarray = table["prompt_hash"].to_numpy()
        self.stratum_hash: np.ndarray = table["stratum_hash"].to_numpy()
        self.has_control_token: np.ndarray = table["has_control_token"].to_numpy()
        self.is_plain_text: np.ndarray = table["is_plain_text"].to_numpy()
        self.is_truncated: np.ndarray = table["is_truncated"].to_numpy()
        self.is_chunk: np.ndarray = np.zeros(table.num_rows, bool)  # of a split document
        self.used_columns: list[str] = table["used"][-1].as_py()
        self.unused_columns: list[str] = table["unused"][-1].as_py()

    def __len__(self) -> int:
        return len(self.length)

    def read_example(self, row: int, max_length: int) -> Example:
        """Return the sequences of `row`, truncated after the last loss token in `max_length`."""
        example = []
        for ids, is_response in self.iterate_sequences(row, max_length):
            if is_response.any():
                end = np.flatnonzero(is_response)[-1] + 1
                example.append(TokenSequence(ids[:end], is_response[:end]))
        return example

    def iterate_sequences(self, row: int, max_length: int | None = None) -> Iterator[TokenSequence]:
        return expand_sequences(self.read_suffixes(row), max_length)

    def read_suffixes(self, row: int) -> Iterator[SequenceSuffix]:
        return _decode_suffixes(*(self._read_cell(name, row) for name in _SEQUENCE_COLUMNS))

    def read_prompt(self, row: int) -> np.ndarray:
        return self._read_cell("prompt", row).values.to_numpy()

    def read_text(self, column: str, row: int) -> Any:
        return self._read_cell(column, row).as_py()

    def match_column(self, column: str, text: str | None) -> np.ndarray:
        """Return, for each row, whether `column` equals `text`."""
        return pyarrow.compute.is_in(self._table[column], pa.array([text], pa.string())).to_numpy()

    def iterate_column(self, column: str) -> Iterator[pa.Array]:
        """Yield the values of `column` in batches, with shared prefixes expanded."""
        for batch in self._batches:
            shared_lengths = batch["shared_lengths"].flatten().to_numpy()
            if column not in TokenSequence._fields or not shared_lengths.any():
                yield batch[column]
                continue
            for cells in zip(*(batch[name] for name in _SEQUENCE_COLUMNS), strict=True):
                sequences = expand_sequences(_decode_suffixes(*cells))
                values = [getattr(sequence, column).astype(np.int32) for sequence in sequences]
                yield pa.array([values], _SCHEMA.field("ids").type)

    def _read_cell(self, column: str, row: int) -> Any:
        return self._batches[row // _ROWS_PER_BATCH][column][row % _ROWS_PER_BATCH]


class ChunkedCorpus(Corpus):
    """A view of a corpus with one row for each chunk of a plain-text document.

    A chunk is one token of context and up to `max_length - 1` loss tokens, so each token of the
    document is trained on once. The context is the BOS token, or else the preceding token.
    """

    def __init__(self, corpus: Corpus, max_length: int, bos_ids: Sequence[int]):
        vars(self).update(vars(corpus))
        self._bos_ids, stride = bos_ids, max_length - 1
        chunk_counts = ceil_div(corpus.loss_token_count, stride)
        counts = np.where(corpus.is_plain_text, chunk_counts, 1).clip(1)
        self._source_rows = rows = np.repeat(np.arange(len(corpus)), counts)
        self._offsets = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * stride
        for name, value in vars(corpus).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, value[rows])
        self.is_chunk = is_chunk = counts[rows] > 1
        remaining = self.loss_token_count - self._offsets
        self.is_truncated &= ~is_chunk | (remaining <= stride)
        self.loss_token_count[is_chunk] = np.minimum(remaining, stride)[is_chunk]
        self.length[is_chunk] = self.loss_token_count[is_chunk] + 1

    def read_suffixes(self, row: int) -> Iterator[SequenceSuffix]:
        if not self.is_chunk[row]:
            return super().read_suffixes(row)
        offset, length = self._offsets[row], self.length[row]
        ids = self._read_cell("ids", row)[0].values.to_numpy()[offset : offset + length].copy()
        ids[: len(self._bos_ids)] = self._bos_ids
        return iter([SequenceSuffix(0, ids, np.arange(length) > 0)])

    def match_column(self, column: str, text: str | None) -> np.ndarray:
        return super().match_column(column, text)[self._source_rows]

    def _read_cell(self, column: str, row: int) -> Any:
        return super()._read_cell(column, int(self._source_rows[row]))


def _decode_suffixes(*cells: pa.ListScalar) -> Iterator[SequenceSuffix]:
    """`cells` are one row's `_SEQUENCE_COLUMNS`."""
    for shared_length, ids, mask in zip(*cells, strict=True):
        is_response = mask.values.to_numpy().view(bool)
        yield SequenceSuffix(shared_length.as_py(), ids.values.to_numpy(), is_response)


def tokenize_source(
    rows: RowReader, reader: ConversationReader, chat: ChatFormat, on_rows: Callable[[int], None]
) -> Corpus:
    versions = get_data_version(), hash_tokenization_code()
    cache_key = repr((rows.identity, reader.identity, chat.identity, versions))
    directory = get_cache_directory() / "tokens"
    create_private_directory(directory, "XDG_CACHE_HOME")

    def build_batches() -> Iterator[pa.RecordBatch]:
        for batch in itertools.batched(rows.read(), _ROWS_PER_BATCH):
            yield _tokenize_batch(batch, reader, chat)
            on_rows(len(batch))

    if reader.stores_ignored_columns:  # a reward or `generate` needs them, but no cache keeps them
        return Corpus(build_temporary(directory, _SCHEMA, build_batches()), rows.name)
    path = directory / f"{hashlib.sha256(cache_key.encode()).hexdigest()}.arrow"
    return Corpus(load_or_build(path, _SCHEMA, build_batches), rows.name)


def _tokenize_batch(
    rows: Iterable[tuple[str, Any]], reader: ConversationReader, chat: ChatFormat
) -> pa.RecordBatch:
    requirements, turns, prompts = reader.requirements, [], []
    records: list[dict[str, Any]] = []
    for location, row in rows:
        with prefix_errors(location):
            conversation = reader(row)
            responses = conversation.messages if requirements.reads_responses else []
            turns.append(chat.render_turns(responses, conversation.is_truncated))
            if conversation.rejected is not None:
                turns.append(chat.render_turns(conversation.rejected))
            prompts.append(chat.render_prompt(conversation.prompt if requirements.prompts else []))
            serialized_row = reader.serialize_row(row)
        messages = conversation.messages + (conversation.rejected or [])
        reader.unused_fields |= chat.template.list_unused_fields(messages)
        record = {
            "domain": conversation.domain,
            "answer": conversation.answer,
            "json": serialized_row,
            "location": location.encode(errors="replace").decode(),
            "stratum_hash": _hash_text(conversation.stratum),
            "is_truncated": conversation.is_truncated,
            "prompt_hash": _hash_prompt(conversation.messages),
            "has_control_token": chat.contains_control_token(messages),
            "is_plain_text": any(message.role == PLAIN_TEXT for message in messages),
        }
        records.append(record)
    records[-1] |= {"used": sorted(reader.used_columns), "unused": sorted(reader.unused_fields)}
    examples = chat.encode_suffixes(turns)
    if requirements.pairs:
        examples = list(map(operator.add, examples[::2], examples[1::2]))
    token_columns = map(_build_token_columns, examples, chat.encoder.encode(prompts))
    return pa.RecordBatch.from_pylist(list(map(operator.or_, records, token_columns)), _SCHEMA)


def _build_token_columns(suffixes: list[SequenceSuffix], prompt: list[int]) -> dict[str, object]:
    return {
        "shared_lengths": [suffix.shared_length for suffix in suffixes],
        "ids": [suffix.ids for suffix in suffixes],
        "is_response": [suffix.is_response.view(np.int8) for suffix in suffixes],
        "length": max((start + len(ids) for start, ids, _ in suffixes), default=0),
        "response_start": min((start + mask.argmax() for start, _, mask in suffixes), default=0),
        "loss_token_count": sum(np.count_nonzero(suffix.is_response) for suffix in suffixes),
        "prompt": prompt,
        "prompt_length": len(prompt),
    }


def _hash_prompt(messages: list[Message]) -> int:
    """Hash the user messages before the first response, ignoring differences in whitespace."""
    prompt = itertools.takewhile(lambda m: m.role == PLAIN_TEXT or not m.is_response, messages)
    texts = (message.content for message in prompt if message.role in ("user", PLAIN_TEXT))
    return _hash_text(" ".join(word for text in texts for word in text.split()))


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
