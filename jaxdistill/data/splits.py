"""Builds the training and validation splits, and counts truncated and dropped rows."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxdistill.config.common import Columns, Source
from jaxdistill.config.schema import DataConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.conversations import ConversationReader, RowRequirements
from jaxdistill.data.corpus import ChunkedCorpus, Corpus, tokenize_source
from jaxdistill.data.eval_split import select_eval_prompts
from jaxdistill.data.packing import Example
from jaxdistill.data.sources import is_prompt_only_source, open_source
from jaxdistill.data.versions import use_data_version
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, prefix_errors

_MAX_LOST_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class Row:
    corpus: Corpus
    index: int
    max_length: int

    @property
    def example(self) -> Example:
        return self.corpus.read_example(self.index, self.max_length)

    @property
    def prompt(self) -> np.ndarray:
        return self.corpus.read_prompt(self.index)

    def get_token_budget(self, max_new_tokens: int) -> int:
        return min(max_new_tokens, self.max_length - len(self.prompt))

    @property
    def domain(self) -> str | None:
        return self.corpus.read_text("domain", self.index)

    @property
    def answer(self) -> str:
        return self.corpus.read_text("answer", self.index)

    @property
    def columns(self) -> dict[str, Any]:
        return json.loads(self.corpus.read_text("json", self.index) or "{}")

    @property
    def location(self) -> str:
        return self.corpus.read_text("location", self.index)


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """A source and how to read it, independent of the chat template."""

    source: Source
    default_split: str  # of a Hub data set
    requirements: RowRequirements


@dataclasses.dataclass(frozen=True)
class DatasetSplit(SourceSpec):
    """The selected rows of one source, as a Grain data source."""

    corpus: Corpus
    row_indices: np.ndarray
    max_length: int
    untruncated_lengths: np.ndarray  # for each row of `corpus`, including any rollout's budget
    is_unfinished: np.ndarray  # for each row of `corpus`: a trained response hit its token limit
    too_long_count: int = 0  # rows dropped because no response token fits in `max_length`
    empty_count: int = 0  # rows dropped because they lack a prompt or a required response

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> Row:
        return Row(self.corpus, int(self.row_indices[index]), self.max_length)

    @property
    def lengths(self) -> np.ndarray:
        return np.minimum(self.untruncated_lengths[self.row_indices], self.max_length)

    @property
    def loss_token_count(self) -> int:
        """Exact, unless a multi-turn conversation is truncated."""
        excess = np.maximum(self.corpus.length - self.max_length, 0)
        return int(np.maximum(self.corpus.loss_token_count - excess, 1)[self.row_indices].sum())

    @property
    def truncated_count(self) -> int:
        is_truncated = (self.untruncated_lengths > self.max_length) | self.is_unfinished
        return int(is_truncated[self.row_indices].sum())

    @property
    def prompt_hashes(self) -> np.ndarray:
        return self.corpus.prompt_hash[self.row_indices]

    def filter_domain(self, domain: str | None) -> Self:
        return self.filter_rows(self.corpus.match_column("domain", domain))

    def filter_rows(self, is_kept: np.ndarray) -> Self:
        """`is_kept` has an entry for each row of `corpus`."""
        return dataclasses.replace(self, row_indices=self.row_indices[is_kept[self.row_indices]])


@dataclasses.dataclass(frozen=True)
class Splits:
    train: list[DatasetSplit]
    eval: list[DatasetSplit]
    scores_responses: bool  # whether evaluation scores the validation rows' own responses
    pairs: bool

    @property
    def max_sequence_length(self) -> int:
        lengths = [split.lengths for split in self.train + self.eval]
        if self.scores_responses:
            lengths += [split.corpus.length[split.row_indices] for split in self.eval]
        return min(int(np.concatenate(lengths).max()), self.train[0].max_length)

    @property
    def max_example_length(self) -> int:
        """The minimum length of a packed sequence. A preference pair counts its prompt twice."""
        if not self.pairs:
            return self.max_sequence_length
        pair_lengths = [
            (2 * split.corpus.response_start + split.corpus.loss_token_count)[split.row_indices]
            for split in self.train + self.eval
        ]
        return min(int(np.concatenate(pair_lengths).max()), 2 * self.max_sequence_length)

    @property
    def mean_length(self) -> float:
        return float(np.concatenate([split.lengths for split in self.train]).mean())

    @property
    def overlap_count(self) -> int:
        """The number of validation rows whose prompt is also in the training split."""
        train_hashes = np.concatenate([split.prompt_hashes for split in self.train])
        return sum(int(np.isin(split.prompt_hashes, train_hashes).sum()) for split in self.eval)


def load_splits(
    config: DataConfig,
    requirements: RowRequirements,
    chat: ChatFormat,
    resolved_inputs: ResolvedInputs,
    on_rows: Callable[[int], None],
) -> Splits:
    version = resolved_inputs.data_version
    if version > 1:
        requirements = requirements._replace(strata=bool(config.eval_share))
    elif requirements.reward_columns:
        requirements = requirements._replace(whole_rows=True)

    def load_split(source: Source, is_eval: bool) -> DatasetSplit:
        required = requirements._replace(eval_responses=is_eval or bool(config.eval_share))
        spec = SourceSpec(source, "test" if is_eval else "train", required)
        with prefix_errors("data.eval" if is_eval else "data.train"):
            corpus = load_corpus(spec, config, chat, resolved_inputs, on_rows)
            split = _select_rows(spec, corpus, config.max_length)
            if not (len(split) and config.allow_truncation):
                _check_truncation(split, version)
            _check_labels(split)
        return split

    train = [load_split(source, is_eval=False) for source in config.train]
    if config.eval_share:
        train, validation = _split_by_prompt(train, config.eval_share, version)
    else:
        validation = [load_split(source, is_eval=True) for source in config.eval or ()]
    lengths = (split.corpus.length[split.row_indices] for split in validation)
    responses_fit = all(((length > 0) & (length <= config.max_length)).all() for length in lengths)
    scores_responses = requirements.train_responses or responses_fit
    return Splits(train, validation, scores_responses, requirements.pairs)


def load_corpus(
    spec: SourceSpec,
    config: DataConfig,
    chat: ChatFormat,
    resolved_inputs: ResolvedInputs,
    on_rows: Callable[[int], None],
) -> Corpus:
    """Tokenize `spec.source` with `chat`, or read its tokens from the cache."""
    source, version = spec.source, resolved_inputs.data_version
    columns = _merge_columns(source.columns or config.columns, config.columns)
    if is_prompt_only_source(source) and spec.requirements.train_responses and not columns.text:
        raise UserError(
            f"{source.path} is read as one prompt per line, but the objective needs responses. "
            "`generate` can write them. For plain text, set data.columns.text=prompt"
        )
    reader = ConversationReader(
        columns, config.system_prompt, spec.requirements, source.name, config.replace_system_prompt
    )
    with use_data_version(version):
        rows = open_source(source, spec.default_split, resolved_inputs)
        corpus = tokenize_source(rows, reader, chat, on_rows)
    if version > 1 and (corpus.is_plain_text & (corpus.length > config.max_length)).any():
        return ChunkedCorpus(corpus, config.max_length, chat.start_of_text)
    return corpus


def _merge_columns(columns: Columns, defaults: Columns) -> Columns:
    """Inherit the keys that do not determine a row's format from `defaults`."""
    keys = "domain", "answer", "ignore"
    inherited = {key: getattr(defaults, key) for key in keys if not getattr(columns, key)}
    return columns.model_copy(update=inherited)


def _select_rows(spec: SourceSpec, corpus: Corpus, max_length: int) -> DatasetSplit:
    """Drop the rows that would have no response token within `max_length`."""
    requirements = spec.requirements
    spans = [(corpus.response_start, corpus.length)] if requirements.train_responses else []
    if requirements.prompts:
        spans.append((corpus.prompt_length, corpus.prompt_length + requirements.max_new_tokens))
    starts, ends = np.stack(spans, axis=1)
    is_empty = (starts == 0).any(axis=0)
    is_too_long = ~is_empty & (starts >= max_length).any(axis=0)
    return DatasetSplit(
        **vars(spec),
        corpus=corpus,
        row_indices=np.flatnonzero(~is_empty & ~is_too_long),
        max_length=max_length,
        untruncated_lengths=ends.max(axis=0),
        is_unfinished=corpus.is_truncated & requirements.train_responses,
        too_long_count=int(is_too_long.sum()),
        empty_count=int(is_empty.sum()),
    )


def _check_truncation(split: DatasetSplit, data_version: int) -> None:
    """Reject a source that loses over `_MAX_LOST_FRACTION` of its rows or of its loss tokens."""
    if data_version == 1:  # which counts neither loss tokens nor `finish_reason`
        split = dataclasses.replace(split, is_unfinished=np.zeros_like(split.is_unfinished))
    corpus, max_length, lengths = split.corpus, split.max_length, split.untruncated_lengths
    needs_responses = split.requirements.train_responses
    row_count, token_count = corpus.source_row_count, int(corpus.loss_token_count.sum())
    lost_row_count = split.truncated_count + split.too_long_count + split.empty_count
    lost_token_count = _count_truncated_loss_tokens(corpus, max_length) if needs_responses else 0
    loses_tokens = data_version > 1 and lost_token_count > _MAX_LOST_FRACTION * token_count
    if len(split) and lost_row_count <= _MAX_LOST_FRACTION * row_count and not loses_tokens:
        return
    message = f"{lost_row_count:,} of {row_count:,} rows would be truncated or dropped"
    if loses_tokens:
        message += f", losing {lost_token_count:,} of {token_count:,} loss tokens"
    message += "."
    if split.empty_count:
        missing = "no prompt or no response" if needs_responses else "no prompt"
        message += f" {split.empty_count:,} have {missing}."
        if corpus.unused_columns:
            message += f" Unused: {corpus.unused_columns}."
    if unfinished := split.filter_rows(split.is_unfinished):
        message += (
            f" {len(unfinished):,} have finish_reason: length (the first is "
            f"{unfinished[0].location}); generate them with a higher max_new_tokens."
        )
    if long_count := len(split.filter_rows(lengths > max_length)) + split.too_long_count:
        message += f" {long_count:,} are"
        if split.requirements.prompts:
            message += f", with rollout.max_new_tokens={split.requirements.max_new_tokens},"
        message += f" longer than data.max_length={max_length};"
        message += f" data.max_length={lengths.max()} fits them all"
        if not loses_tokens:
            quantile = np.quantile(lengths, 1 - _MAX_LOST_FRACTION, method="higher")
            message += f", and {quantile} fits {1 - _MAX_LOST_FRACTION:.0%} of the rows"
        message += f". The longest is {corpus.read_text('location', int(lengths.argmax()))}."
    if len(split):
        message += " To continue anyway, set data.allow_truncation=true."
    raise UserError(f"{split.source.path}: {message}")


def _count_truncated_loss_tokens(corpus: Corpus, max_length: int) -> int:
    return sum(
        int(np.count_nonzero(suffix.is_response[max(max_length - suffix.shared_length, 0) :]))
        for index in np.flatnonzero(corpus.length > max_length).tolist()
        for suffix in corpus.read_suffixes(index)
    )


def _check_labels(split: DatasetSplit) -> None:
    """Every row must be in a known domain, and have an answer if its reward checks one."""
    corpus, domains = split.corpus, split.requirements.domains
    is_known = np.any([corpus.match_column("domain", name) for name in domains or [None]], axis=0)
    if unknown := split.filter_rows(~is_known):
        row = unknown[0]
        error = f"the domain {row.domain!r} is unknown" if row.domain else "the row has no domain"
        raise UserError(
            f"{row.location}: {error}. Expected one of {', '.join(domains)}: the keys of "
            "teachers, or else of rewards, where a value may be null. A row's domain is its "
            "source's name, or else the column that data.columns.domain names."
        )
    for domain in split.requirements.answer_domains:
        if unanswered := split.filter_rows(corpus.match_column("answer", "")).filter_domain(domain):
            message = "the reward has no answer to check; data.columns.answer can name its column"
            raise UserError(f"{unanswered[0].location}: {message}")


def _split_by_prompt(
    splits: list[DatasetSplit], eval_share: float, data_version: int
) -> tuple[list[DatasetSplit], list[DatasetSplit]]:
    """Return the training and validation rows of `splits`, with no prompt in both."""
    prompts = np.concatenate([split.prompt_hashes for split in splits])
    strata = np.concatenate([split.corpus.stratum_hash[split.row_indices] for split in splits])
    # A `domain` column that routes nothing may have too many values to stratify by, such as URLs.
    has_too_many_strata = len(np.unique(strata)) > eval_share * len(np.unique(prompts))
    if data_version == 1 or (has_too_many_strata and not splits[0].requirements.domains):
        strata = np.zeros_like(strata)
    eval_prompts = select_eval_prompts(prompts, strata, eval_share)
    if not len(eval_prompts):
        raise UserError(f"data.{eval_share=} leaves no training prompt")
    train, validation = [], []
    for split in splits:
        is_eval = np.isin(split.corpus.prompt_hash, eval_prompts)
        if not (train_split := split.filter_rows(~is_eval)):
            raise UserError(f"data.{eval_share=} leaves no training prompt in {split.source.path}")
        train.append(train_split)
        if eval_split := split.filter_rows(is_eval):
            validation.append(dataclasses.replace(eval_split, too_long_count=0, empty_count=0))
    return train, validation
