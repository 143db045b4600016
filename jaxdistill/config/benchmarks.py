"""The config of a benchmark, and the settings of the built-in benchmarks."""

import re
from typing import Annotated, Any, Self

import pydantic
from pydantic import NonNegativeFloat, PositiveInt

from jaxdistill.config.common import (
    Columns,
    Name,
    SampleCount,
    Section,
    Source,
    SystemPrompt,
    TokenCount,
    TopP,
    expand_source,
)

# The sampling settings and system prompts are those of the HPD paper.
_SAMPLING_DEFAULTS = {"samples": 1, "max_new_tokens": 1024, "temperature": 0.7, "top_p": 0.95}
_DEFAULTS = {"kind": "math", **_SAMPLING_DEFAULTS}
_BOXED_PROMPT = r"Please reason step by step, and put your final answer within \boxed{}."
_CHAT_PROMPT = "You are a helpful assistant."
_CONTEST = {"system_prompt": _BOXED_PROMPT, "max_new_tokens": 8192, "samples": 8}
_CODE = {"kind": "code", "system_prompt": _CHAT_PROMPT, "temperature": 0}
_CHAT = {"kind": "replies", "system_prompt": _CHAT_PROMPT, "max_new_tokens": 2048}
_CHOICE, _RATING = _CONTEST | {"kind": "choice"}, _CHAT | {"kind": "rating"}


def _from_hub(path: str, settings: dict[str, Any], **source_options: str) -> dict[str, Any]:
    return {"data": {"path": path, **source_options}, **settings}


BUILT_IN_BENCHMARKS: dict[str, dict[str, Any]] = {
    "gsm8k": _from_hub("openai/gsm8k", {"system_prompt": _BOXED_PROMPT}, subset="main"),
    "math500": _from_hub("HuggingFaceH4/MATH-500", _CONTEST),
    "aime24": _from_hub("HuggingFaceH4/aime_2024", _CONTEST | {"samples": 32}, split="train"),
    "aime25": _from_hub("math-ai/aime25", _CONTEST | {"samples": 32}),
    "amc": _from_hub("math-ai/amc23", _CONTEST | {"samples": 32}),
    "olympiadbench": _from_hub("math-ai/olympiadbench", _CONTEST),
    "gpqa": _from_hub("Idavidrein/gpqa", _CHOICE, subset="gpqa_diamond", split="train"),
    "humaneval": _from_hub("openai/openai_humaneval", _CODE),
    "mbpp": _from_hub("evalplus/mbppplus", _CODE),
    "mt_bench": _from_hub("HuggingFaceH4/mt_bench_prompts", _RATING, split="train"),
    "alpaca_eval": _from_hub("tatsu-lab/alpaca_eval", _CHAT, file="alpaca_eval_gpt4_baseline.json"),
    "arena_hard": _from_hub(
        "lmarena-ai/arena-hard-auto", _CHAT, file="data/arena-hard-v0.1/question.jsonl"
    ),
}


class PromptingConfig(Section):
    """Prompting and sampling settings. An unset field takes the benchmark's default."""

    kind: Name | None = None
    """How to score a custom benchmark. By a verifier: math (the default), exact, choice, code, or a
    function as module:name. By a judge: rating or pairwise. Unscored: replies or entropy."""
    samples: SampleCount | None = None
    """Number of completions per problem, the k of avg@k. Default: the benchmark's, or else 1."""
    max_new_tokens: TokenCount | None = None
    """Maximum tokens in a completion. Default: the benchmark's, or else 1024."""
    temperature: NonNegativeFloat | None = None
    """Sampling temperature; 0 is greedy. Default: the benchmark's, or else 0.7."""
    top_p: TopP | None = None
    """Sample from the smallest set of most likely tokens with at least this total probability.
    Default: 0.95."""
    system_prompt: SystemPrompt | None = None
    """System prompt for problems that have none; '' for none. Default: the benchmark's."""
    replace_system_prompt: bool | None = None
    """If true, remove the rows' system messages, so that every problem gets the system prompt."""
    columns: Columns | None = None
    """Column names, with the keys of data.columns, such as '{prompt: NAME, answer: NAME}'."""
    limit: PositiveInt | None = None
    """Evaluate only this many problems, from the start. Duplicate rows count as one problem."""
    kl_teacher: Name | None = None
    """Hub id or directory of a teacher to measure the KL divergence to, on the completions."""


class Benchmark(PromptingConfig):
    data: Annotated[Source, pydantic.BeforeValidator(expand_source)] | None = None
    """The problems, as a data source or its path. Default: the built-in benchmark's data set."""

    @pydantic.model_validator(mode="after")
    def _check_weight(self) -> Self:
        if self.data and self.data.weight:
            raise ValueError("a benchmark's data takes no weight, because all its rows are scored")
        return self

    def resolve(self, name: str, shared: PromptingConfig = PromptingConfig()) -> Self:  # noqa: B008
        """Return a copy with unset fields taken from `shared`, then from benchmark `name`."""
        built_in = BUILT_IN_BENCHMARKS.get(name, {})
        common = shared.model_dump(include=set(PromptingConfig.model_fields), exclude_none=True)
        if built_in:  # a shared kind applies only to custom benchmarks
            common.pop("kind", None)
        settings = _DEFAULTS | built_in | common | self.model_dump(exclude_none=True)
        if "data" not in settings:
            names = ", ".join(BUILT_IN_BENCHMARKS)
            raise ValueError(f"{name} needs data, as it is not one of {names}")
        greedy = {"samples": 1} if settings["temperature"] == 0 else {}
        if greedy and (self.samples or shared.samples or 1) > 1:
            raise ValueError(f"{name} is greedy, so more than one sample needs a temperature")
        return self.model_validate(settings | greedy)

    @property
    def has_judge(self) -> bool:
        return self.kind in ("rating", "pairwise")

    @property
    def has_verifier(self) -> bool:
        return not self.has_judge and self.kind not in ("replies", "entropy")


def _expand_benchmarks(value: Any) -> Any:
    """Expand a list of built-in benchmark names, and remove benchmarks that are null."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    if not isinstance(value, dict):
        return value
    for name in value:
        if not re.fullmatch(r"\w[\w+-]{0,99}", str(name)):
            raise ValueError(f"invalid name {name!r}; expected letters, digits, _, + and -")
    return {name: settings for name, settings in value.items() if settings is not None}


Benchmarks = Annotated[dict[Name, Benchmark], pydantic.BeforeValidator(_expand_benchmarks)]
