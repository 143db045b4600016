"""The config of `jaxdistill evaluate`. Each field is a flag, described by its docstring."""

from typing import Annotated, Self

import pydantic
from pydantic import Field

from jaxdistill.config.benchmarks import BUILT_IN_BENCHMARKS, Benchmark, Benchmarks, PromptingConfig
from jaxdistill.config.common import InferenceConfig, Location, Name, TokenCount
from jaxdistill.utils.errors import format_key


class EvaluationConfig(PromptingConfig, InferenceConfig):
    benchmarks: Benchmarks
    """Benchmarks to run, each as a built-in NAME, a FILE, NAME=FILE, or a mapping such as '{NAME:
    {data: FILE, samples: 4}}'."""
    output: Location
    """Directory for completions, verdicts and scores. An incomplete evaluation in it resumes."""
    judge: Name | None = None
    """Judge model for the kinds rating and pairwise: a Hub id, a local directory, or a model name
    at --judge-url."""
    judge_url: Annotated[str, Field(pattern=r"^https?://[^\s@]+$")] | None = None
    """Base URL of an OpenAI-compatible judge endpoint, such as http://localhost:8000/v1."""
    judge_key_variable: Name = "JUDGE_API_KEY"
    """Environment variable that holds the API key for --judge-url, if it requires one."""
    judge_requests: Annotated[int, Field(gt=0, le=1024)] = 8
    """Maximum number of concurrent requests to --judge-url."""
    judge_max_new_tokens: TokenCount = 2048
    """Maximum tokens in a verdict, including the judge's reasoning."""
    judge_prompts: Location | None = None
    """Path of FastChat's judge_prompts.jsonl, to use instead of the built-in judge prompts."""

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.benchmarks:
            raise ValueError("benchmarks is empty; expected at least one")
        if self.kind and self.benchmarks.keys() <= BUILT_IN_BENCHMARKS.keys():
            example = f"'{{{min(self.benchmarks)}: {{kind: {self.kind}}}}}'"
            key = format_key("kind")
            raise ValueError(f"{key}: a built-in benchmark keeps its kind; use {example}")
        for name, benchmark in self.resolve_benchmarks().items():
            if benchmark.has_judge and not self.judge:
                raise ValueError(f"{format_key('judge')}: {name} needs a judge model")
        return self

    def resolve_benchmarks(self) -> dict[str, Benchmark]:
        return {name: config.resolve(name, self) for name, config in self.benchmarks.items()}
