"""Renders the data again for a teacher that has its own template or system prompt."""

import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from jaxdistill.config.schema import DataConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.corpus import Corpus
from jaxdistill.data.packing import TokenSequence
from jaxdistill.data.splits import Splits, load_corpus
from jaxdistill.models.spec import ModelSpec, read_template
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.teachers.prompt_substitution import Segment
from jaxdistill.tools.calls import CallFormat, ResultTranslator
from jaxdistill.tools.toolbox import Toolbox
from jaxdistill.utils.errors import UserError, format_key, prefix_errors


class _ContextHash(NamedTuple):
    ids: bytes
    is_response: bytes  # rows with equal tokens may train on different earlier turns


class _ContextLocation(NamedTuple):
    """Contexts are read on demand, as together they are quadratic in a conversation's length."""

    corpus: Corpus
    row_index: int
    context_index: int
    digest: bytes


@dataclasses.dataclass(frozen=True)
class TeacherPrompts:
    identity: str  # part of the teacher cache's key
    fingerprint: str
    locations: Mapping[_ContextHash, _ContextLocation]  # the teacher's, by the student's context
    translator: ResultTranslator | None
    data_version: int

    def list_segments(self, sequence: TokenSequence) -> list[Segment]:
        """Return each response in the student's `sequence`, with the teacher's context for it."""
        spans = _find_response_spans(sequence)
        if self.data_version > 1 and (contexts := self._read_contexts(sequence, spans)):
            return [Segment(context, *span) for context, span in zip(contexts, spans, strict=True)]
        [context] = self._read_contexts(sequence, spans[:1])
        if not self.translator:
            return [Segment(context, spans[0][0], spans[-1][1])]
        segments = [Segment(context, *spans[0])]
        for start, end in spans[1:]:  # the turns of a rollout, with tool results between them
            context, call_start, call_end = segments[-1]
            call_ids, result_ids = sequence.ids[call_start:call_end], sequence.ids[call_end:start]
            history = self.translator.translate_turn(call_ids, result_ids)
            segments.append(Segment(np.concatenate([context, history]), start, end))
        return segments

    def _read_contexts(self, sequence: TokenSequence, spans: list[list[int]]) -> list[np.ndarray]:
        """Return the teacher's context for each span, or none if the data has no such turns."""
        if not (location := self.locations.get(_hash_context(sequence, spans[-1][0]))):
            return []
        contexts = _iterate_contexts(location.corpus, location.row_index, self.data_version)
        end = location.context_index + 1
        selected = itertools.islice(contexts, end - len(spans), end)
        return [ids[:start] for (ids, _), start in selected]


def build_teacher_prompts(
    teacher: ModelSpec,
    data: DataConfig,
    splits: Splits,
    chat: ChatFormat,
    inputs: ResolvedInputs,
    distills_offline: bool,
    rollout_toolbox: Toolbox | None,
    on_rows: Callable[[int], None],
) -> TeacherPrompts | None:
    config, version = teacher.teacher_config, inputs.data_version
    if config.system_prompt is None and config.chat_template is None:
        return None
    teacher_chat = _build_teacher_chat(teacher, chat, inputs)
    if distills_offline and teacher_chat.end_of_turn != chat.end_of_turn:
        raise UserError(
            f"chat_template ends a turn with token {teacher_chat.end_of_turn}, but the data's "
            f"responses end with token {chat.end_of_turn}, so the student would learn not to stop. "
            f"Set {format_key('data.chat_template')} to the teacher's template"
        )
    system_prompt = data.system_prompt if config.system_prompt is None else config.system_prompt
    locations: dict[_ContextHash, _ContextLocation] = {}
    teacher_data = data.model_copy(update={"system_prompt": system_prompt or None})
    for split in splits.train + splits.eval:
        corpus = load_corpus(split, teacher_data, teacher_chat, inputs, on_rows)
        for row_index in split.row_indices.tolist():
            with prefix_errors(corpus.read_text("location", row_index)):
                _add_locations(locations, split.corpus, corpus, row_index, version)
    is_changed = any(key.ids != location.digest for key, location in locations.items())
    if not is_changed and system_prompt != data.system_prompt:
        raise UserError(f"{system_prompt=} has no effect, as every row has a system message")
    fingerprint = xxhash.xxh3_128_hexdigest(b"".join(digest for *_, digest in locations.values()))
    identity: tuple[str | None, ...] = teacher_chat.identity, system_prompt, data.system_prompt
    # The cache's key is the student's tokens, which may omit history that the teacher reads.
    if any(location.context_index > 1 for location in locations.values()):
        identity += (fingerprint,)
    translator = None
    if rollout_toolbox and teacher_chat is not chat and version > 1:
        translator = ResultTranslator(CallFormat(chat), CallFormat(teacher_chat), rollout_toolbox)
    identity_hash = hashlib.sha256(repr(identity).encode()).hexdigest()
    return TeacherPrompts(identity_hash, fingerprint, locations, translator, version)


def _add_locations(
    locations: dict[_ContextHash, _ContextLocation],
    student_corpus: Corpus,
    teacher_corpus: Corpus,
    row_index: int,
    data_version: int,
) -> None:
    student_hashes, teacher_hashes = (
        list(itertools.starmap(_hash_context, _iterate_contexts(corpus, row_index, data_version)))
        for corpus in (student_corpus, teacher_corpus)
    )
    if len(student_hashes) != len(teacher_hashes):
        raise UserError(
            f"the row has {len(student_hashes) - 1} separate response(s) under the run's template, "
            f"but {len(teacher_hashes) - 1} under the teacher's"
        )
    for index, (key, (digest, _)) in enumerate(zip(student_hashes, teacher_hashes, strict=True)):
        location = _ContextLocation(teacher_corpus, row_index, index, digest)
        if (first := locations.setdefault(key, location)).digest != digest:
            raise UserError(
                f"{first.corpus.read_text('location', first.row_index)} has the same prompt for "
                "the student, but not for the teacher. Give both rows or neither a system message, "
                "and the same earlier reasoning"
            )


def _build_teacher_chat(teacher: ModelSpec, chat: ChatFormat, inputs: ResolvedInputs) -> ChatFormat:
    if (name := teacher.teacher_config.chat_template) is None:
        return chat
    template = teacher.original_template if name == "own" else read_template(name)
    if not template:
        raise UserError(f"chat_template={name!r} selects no template; expected a .jinja file")
    tokenizer = copy.deepcopy(teacher.tokenizer or chat.tokenizer)
    tokenizer.chat_template = template
    variables = chat.template.variables
    used_variables = {key: variables[key] for key in variables if key in template or key == "tools"}
    # Plain text has no template, so both models must get the same tokens and chunks.
    plain_text_tokenizer = chat.plain_text_tokenizer if inputs.data_version > 1 else None
    return ChatFormat(tokenizer, inputs.date, used_variables, plain_text_tokenizer)


def _find_response_spans(sequence: TokenSequence) -> list[list[int]]:
    """Return the start and end of each run of loss tokens."""
    edges = np.flatnonzero(np.diff(sequence.is_response, prepend=False, append=False))
    return edges.reshape(-1, 2).tolist()


def _iterate_contexts(
    corpus: Corpus, row_index: int, data_version: int
) -> Iterator[tuple[TokenSequence, int]]:
    """Yield a sequence and a context length: for the rollout prompt, then for each response."""
    prompt = corpus.read_prompt(row_index)
    yield TokenSequence(prompt, np.zeros(len(prompt), bool)), len(prompt)
    for sequence in corpus.iterate_sequences(row_index):
        spans = _find_response_spans(sequence)
        for start, _ in spans[:1] if data_version == 1 else spans:
            yield sequence, start


def _hash_context(sequence: TokenSequence, length: int) -> _ContextHash:
    ids, is_response = sequence.ids[:length].astype(np.int32), sequence.is_response[:length]
    return _ContextHash(*(xxhash.xxh3_128_digest(array.tobytes()) for array in (ids, is_response)))
