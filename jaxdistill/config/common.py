"""Field types and sections that several commands' configs share."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt


def _check_location(path: str) -> str:
    if "://" in path.removeprefix("gs://"):
        raise ValueError(f"must be a local path or a gs:// address, not {path!r}")
    return path


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], pydantic.BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Location = Annotated[Name, pydantic.AfterValidator(_check_location)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
TokenCount = Annotated[int, Field(gt=0, le=1_000_000)]
SampleCount = Annotated[int, Field(gt=0, le=10_000)]
TopP = Annotated[float, Field(ge=1e-6, le=1)]
ComputeDtype = Literal["auto", "float32", "bfloat16"]
ExportDtype = Literal["float32", "bfloat16"]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _check_control_characters(text: str) -> str:
    if set(text) & set("\a\b\f\v"):
        raise ValueError(
            "contains a control character. YAML's double quotes turn the \\b of \\boxed into one; "
            "use single quotes."
        )
    return text


SystemPrompt = Annotated[str, pydantic.AfterValidator(_check_control_characters)]


class ModelConfig(Section):
    model: Name
    """Hub id or local directory of the student's initial weights and config."""
    revision: Name | None = None
    """Hub branch, tag or commit of the student. A resumed run uses its original commit."""
    tokenizer: Name | None = None
    """Hub id or directory of a tokenizer and chat template that replace the student's."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Whether the student starts from pretrained or random weights. random needs only
    config.json."""


class Columns(Section):
    messages: Name | None = None
    """Column of conversations. Default: messages or conversations."""
    prompt: Name | None = None
    """Column of prompts. Default: prompt, question, problem or instruction."""
    response: Name | None = None
    """Column of responses. Default: response, completion, answer or output."""
    chosen: Name | None = None
    """Column of chosen responses, for dpo. Default: chosen or chosen_messages."""
    rejected: Name | None = None
    """Column of rejected responses, for dpo. Default: rejected or rejected_messages."""
    context: Name | None = None
    """Column to append to the prompt. Default: input and context, unless prompt is set."""
    text: Name | None = None
    """Column of plain text, which is trained on without a chat template. Default: text."""
    domain: Name | None = None
    """Column that selects a row's teacher and reward. Default: domain."""
    answer: Name | None = None
    """Column of reference answers for a built-in verifier. Default: answer, ground_truth,
    final_answer or reward_model, or else the response."""
    ignore: Names = []
    """Columns and message fields to ignore, such as tools or reasoning_content."""

    @pydantic.model_validator(mode="after")
    def _check_row_format(self) -> Self:
        formats = self.messages, self.prompt or self.response or self.context, self.text
        if sum(map(bool, formats)) > 1:
            raise ValueError("set only one of: messages; prompt, context and response; text")
        return self


class Source(Section):
    path: Location
    """A local or gs:// file or glob, or the id of a Hub data set."""
    name: Name | None = None
    """Domain of all rows in this source. Default: each row's domain column."""
    weight: PositiveFloat | None = None
    """Relative sampling weight. Set it for all sources in data.train, or for none."""
    columns: Columns | None = None
    """Column names for this source. It has the keys of data.columns, and replaces it."""
    split: Name | None = None
    """Split of a Hub data set. Default: train in data.train, otherwise test."""
    subset: Name | None = None
    """Subset (configuration name) of a Hub data set."""
    file: Name | None = None
    """File of a Hub data set to read instead of a split."""
    revision: Name | None = None
    """Branch, tag or commit of a Hub data set."""


def expand_source(value: Any) -> Any:
    return value if isinstance(value, dict | Source) else {"path": value}


def _expand_sources(value: Any) -> Any:
    return list(map(expand_source, value if isinstance(value, list | tuple) else [value]))


Sources = Annotated[list[Source], Field(min_length=1), pydantic.BeforeValidator(_expand_sources)]


class DistributedConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    """Address of process 0, as HOST:PORT."""
    num_processes: PositiveInt | None = None
    """Total number of processes. 1 disables cluster detection."""
    process_id: NonNegativeInt | None = None
    """Index of this process, starting at 0."""

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        settings = self.model_dump(exclude_none=True)
        if settings and len(settings) < 3 and self.num_processes != 1:
            raise ValueError("set all of coordinator, num_processes and process_id, or none")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise ValueError(f"process_id={self.process_id} must be less than num_processes")
        return self


class InferenceConfig(Section):
    """The settings that `generate` and `evaluate` share."""

    model: Name
    """Hub id or local directory of the model."""
    seed: Seed = 0
    """Random seed for sampling. It is combined with each prompt's index in its file."""
    stop_tokens: Names = []
    """Tokens that end a completion, in addition to the end-of-turn and EOS tokens, such as
    '<|tool_call|>' or '[A, B]'."""
    chat_template: Name | None = None
    """Chat template, as a .jinja file. Default: the model's."""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as '{enable_thinking: false}'."""
    tokenizer: Name | None = None
    """Hub id or directory of a tokenizer and chat template that replace the model's."""
    revision: Name | None = None
    """Hub branch, tag or commit of the model."""
    dtype: ComputeDtype = "auto"
    """Compute dtype: float32, bfloat16, or auto, which is float32 on CPU and else bfloat16."""
    tensor: PositiveInt = 1
    """Tensor-parallel size. Each group of this many devices holds one replica of the model."""
    cache_gib: PositiveFloat | None = None
    """Maximum size in GiB of the KV cache on each device. Default: a quarter of device memory, or 4
    on CPU."""
    distributed: DistributedConfig = DistributedConfig()
    """Multi-host settings: '{coordinator: HOST:PORT, num_processes: N, process_id: I}'. A TPU pod
    and Slurm need none."""

    @classmethod
    def translate_key(cls, key: str) -> str:
        """Return this config's key for a training config key: model for student.model."""
        section, _, subkey = key.partition(".")
        if section in ("judge", "kl_teacher"):  # one key names both the model and its tokenizer
            return section
        is_field = subkey.partition(".")[0] in cls.model_fields
        return subkey if is_field and section in ("data", "student", "mesh") else key
