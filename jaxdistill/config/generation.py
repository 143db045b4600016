"""The config of `jaxdistill generate`. Each field is a flag, described by its docstring."""

from pathlib import Path
from typing import Self

import pydantic
from pydantic import NonNegativeFloat, PositiveInt

from jaxdistill.config.common import (
    Columns,
    InferenceConfig,
    Location,
    Name,
    SampleCount,
    SystemPrompt,
    TokenCount,
    TopP,
)

# A resume compares the fingerprints of what these keys resolve to, not the keys' values.
CHECKED_BY_CONTENT = {"model", "prompts", "dtype", "stop_tokens"}


class GenerationConfig(InferenceConfig):
    prompt: Name | None = None
    """A single prompt. Mutually exclusive with --prompts."""
    prompts: Location | None = None
    """A file, glob or Hub data set of prompts. A .txt file has one prompt per line."""
    output: Location | None = None
    """Output .jsonl file. If it is incomplete, generation resumes. Default: standard output."""
    max_new_tokens: TokenCount = 512
    """Maximum tokens in a completion. The model's context length also limits it."""
    samples: SampleCount = 1
    """Number of completions per prompt."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature; 0 is greedy. The model's default temperature is ignored."""
    top_p: TopP = 1.0
    """Sample from the smallest set of most likely tokens with at least this total probability."""
    top_k: PositiveInt | None = None
    """Sample from only the k most likely tokens. It is applied before --top-p."""
    columns: Columns = Columns()
    """Column names in --prompts, with the keys of data.columns, such as '{prompt: NAME}'."""
    system_prompt: SystemPrompt | None = None
    """System prompt for each conversation that has no system message."""
    replace_system_prompt: bool = False
    """If true, remove the rows' system messages, so that every row gets --system-prompt."""
    split: Name | None = None
    """Split of the Hub data set in --prompts. Default: train."""
    subset: Name | None = None
    """Subset (configuration name) of the Hub data set in --prompts."""

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.prompt is None) == (self.prompts is None):
            raise ValueError("give either --prompt or --prompts")
        if self.output and not self.output.endswith(".jsonl"):
            raise ValueError(f"--output must end in .jsonl, not {self.output!r}")
        pattern = self.prompts and str(Path(self.prompts).absolute())
        if self.output and pattern and Path(self.output).absolute().match(pattern):
            raise ValueError(f"--output {self.output} would be one of the --prompts files")
        if self.prompt and (self.split or self.subset):
            raise ValueError("--split and --subset need a Hub data set in --prompts, not --prompt")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError(f"--samples must be 1 with greedy decoding, not {self.samples}")
        return self
