"""Reads the prompts of a generation job, and formats each completion as an output line."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxdistill.config.common import Source
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.data.conversations import ConversationReader, RowRequirements
from jaxdistill.data.corpus import tokenize_source
from jaxdistill.data.fingerprints import compute_data_fingerprint
from jaxdistill.data.json_text import parse_json, to_json
from jaxdistill.data.messages import IN_MESSAGES
from jaxdistill.data.row_fields import normalize_label
from jaxdistill.data.sources import RowReader, open_source
from jaxdistill.data.versions import use_data_version
from jaxdistill.inference import Completion, Request
from jaxdistill.inference.model import InferenceModel
from jaxdistill.inference.request import build_request
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, prefix_errors

_OUTPUT_COLUMNS = {"messages", "finish_reason", "reply_tokens"}


class PromptDataset:
    """Line i of the output is sample i % samples of row i // samples."""

    def __init__(
        self,
        config: GenerationConfig,
        model: InferenceModel,
        resolved_inputs: ResolvedInputs,
        on_rows: Callable[[int], None],
    ):
        self._config, self._model, self._data_version = config, model, resolved_inputs.data_version
        self._reader = ConversationReader(
            config.columns,
            model.resolve_system_prompt(config.system_prompt),
            RowRequirements(train_responses=False, prompts=True, whole_rows=True),
            replace_system_prompt=config.replace_system_prompt,
        )
        on_rows = on_rows if config.prompts else lambda _: None
        with use_data_version(self._data_version):
            rows = _open_prompts(config, resolved_inputs)
            self._corpus = corpus = tokenize_source(rows, self._reader, model.chat, on_rows)
        lengths, context_length = corpus.prompt_length, model.model.context_length
        for index in np.flatnonzero((lengths == 0) | (lengths >= context_length))[:1].tolist():
            with prefix_errors(corpus.read_text("location", index)):
                if not lengths[index]:
                    raise UserError("there is no prompt")
                expected = f"fewer than the model's context length of {context_length:,}"
                raise UserError(f"the prompt has {lengths[index]:,} tokens, expected {expected}")
        self.max_length, self.line_count = int(lengths.max()), len(corpus) * config.samples
        self._output_columns = _OUTPUT_COLUMNS | ({"sample"} if config.samples > 1 else set())
        unused = set(corpus.unused_columns)
        self.unused_fields = [name for name in corpus.unused_columns if name.endswith(IN_MESSAGES)]
        self.copied_columns = sorted(unused - {*self._output_columns, *self.unused_fields})
        self.replaced_columns = sorted(unused & self._output_columns)
        self.fingerprint = compute_data_fingerprint([(corpus, np.arange(len(corpus)))])

    def iterate_requests(self, first_line: int) -> Iterator[Request]:
        sample_count = self._config.samples
        limits = self._config.max_new_tokens, self._model.model.context_length
        for index in range(first_line // sample_count, len(self._corpus)):
            sample_indices = range(max(first_line - index * sample_count, 0), sample_count)
            yield build_request(index, self._corpus.read_prompt(index), sample_indices, *limits)

    def get_line_index(self, completion: Completion) -> int:
        return completion.prompt_index * self._config.samples + completion.sample_index

    def format_line(self, completion: Completion) -> bytes:
        with prefix_errors(self._corpus.read_text("location", completion.prompt_index)):
            text = self._model.decode_completion(completion)
        row = self._build_prompt_row(self.get_line_index(completion))
        row["messages"].append({"role": "assistant", "content": text})
        row["finish_reason"] = completion.finish_reason
        row["reply_tokens"] = len(completion.ids)
        return (to_json(row) + "\n").encode()

    def is_expected_line(self, line_index: int, line: bytes) -> bool:
        """Return whether `line` has the prompt and columns that belong at `line_index`."""
        if line_index >= self.line_count:
            return False
        with use_data_version(self._data_version):
            expected = parse_json(to_json(self._build_prompt_row(line_index)))
            try:
                row = parse_json(line.decode())
                row["messages"].pop()
            except (ValueError, UserError, LookupError, TypeError, AttributeError):
                return False
        return expected.items() <= row.items()

    def _build_prompt_row(self, line_index: int) -> dict[str, Any]:
        """Return the output row at `line_index`, without its completion."""
        row_index, sample_index = divmod(line_index, self._config.samples)
        with use_data_version(self._data_version):
            entry = self._reader(parse_json(self._corpus.read_text("json", row_index)))
        # This model did not write earlier assistant turns, so training must not learn from them.
        messages = [
            turn.as_dict() | ({"weight": 0} if turn.role == "assistant" else {})
            for turn in entry.prompt
        ]
        cells, replaced = entry.other_columns.items(), self._output_columns
        row = {name: cell for name, cell in cells if normalize_label(name) not in replaced}
        if "sample" in self._output_columns:
            row["sample"] = sample_index
        if tools := entry.prompt[0].tools:
            row["tools"] = tools
        return row | {"messages": messages}


def _open_prompts(config: GenerationConfig, resolved_inputs: ResolvedInputs) -> RowReader:
    if config.prompts is None:
        rows = [("--prompt", {"prompt": config.prompt})]
        return RowReader("--prompt", ascii(rows), lambda: iter(rows))
    source = Source(path=config.prompts, split=config.split, subset=config.subset)
    return open_source(source, "train", resolved_inputs)
