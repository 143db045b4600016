"""The training config. Each field's docstring is its description in `--help` and the docs."""

from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxdistill.config.benchmarks import Benchmarks
from jaxdistill.config.common import (
    Columns,
    ComputeDtype,
    DistributedConfig,
    ExportDtype,
    Location,
    ModelConfig,
    Name,
    Names,
    OpenFraction,
    SampleCount,
    Section,
    Seed,
    Sources,
    SystemPrompt,
    TokenCount,
)

# These keys affect only speed, checks, logging or saving, so they may change when a run resumes.
FREE_ON_RESUME = (
    "output",
    "output_dir",
    "tensor",
    "cache_gib",
    "judge_requests",
    "judge_key_variable",
    "data.allow_truncation",
    "mesh.*",
    "checkpoint.*",
    "export.*",
    "teacher*.cache",
    "teacher*.cache_dir",
    "teacher*.cache_max_gib",
    "train.log_every",
    "train.eval_every",
    "train.microbatch_tokens",
    "train.remat",
    "train.profile_step",
    "train.offload_teachers",
    "rollout.cache_gib",
    "train.saved_samples",
)


class TeacherConfig(ModelConfig):
    # The first four fields repeat `ModelConfig`'s in order to describe them for a teacher.
    model: Name
    """Hub id or local directory of the teacher. It must share the student's vocabulary."""
    revision: Name | None = None
    """Hub branch, tag or commit of the teacher. A resumed run uses its original commit."""
    tokenizer: Name | None = None
    """Hub id or directory of a tokenizer and chat template that replace the teacher's."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Whether to load the teacher's pretrained weights or to initialize random ones."""
    system_prompt: SystemPrompt | None = None
    """System prompt that the teacher gets instead of data.system_prompt; '' for none."""
    chat_template: Name | None = None
    """Chat template for the teacher's input: a .jinja file, or own for the template of the
    teacher's tokenizer. Default: the run's template."""
    cache: Literal["auto"] | bool = "auto"
    """Whether to store the teacher's hidden states for later epochs and runs. auto stores them if
    the run repeats its data and they fit both teacher.cache_max_gib and the disk."""
    cache_dir: Location | None = None
    """Local or gs:// directory of the teacher cache. Default: ~/.cache/jaxdistill/teachers."""
    cache_max_gib: PositiveFloat = 100.0
    """Maximum size in GiB of the hidden states that cache: auto stores for one run."""


Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraConfig(Section):
    rank: Annotated[int, Field(gt=0, le=4096)]
    """Rank of the LoRA adapters."""
    alpha: PositiveFloat | None = None
    """Adapter outputs are scaled by alpha / rank. Default: twice the rank."""
    targets: Annotated[list[Projection], Field(min_length=1)] = list(get_args(Projection))
    """Linear layers that get an adapter (PEFT's target_modules)."""


class ObjectiveConfig(Section):
    name: Name = "hpd"
    """Objective to minimize. Offline: hpd, sft, seqkd, rkld, jsd, kd. On-policy: mopd, opd, gkd,
    minillm, grpo. Preference pairs: dpo. A custom function: module:name."""
    student_sampling: bool = True
    """hpd: also sample a token from the student at each loss token, and weight it."""
    reinforce: bool = True
    """hpd: double the teacher's weight on the data's token where the student underestimates that
    token and overestimates the sampled one."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] | None = None
    """kd, gkd: divergence over the vocabulary. Default: forward_kl for kd, jsd for gkd."""
    beta: PositiveFloat | None = None
    """kd, gkd with the jsd divergence: the teacher's weight in the mixture (default 0.5). dpo: the
    scale of the margin (default 0.1)."""
    temperature: PositiveFloat = 1.0
    """kd: softmax temperature of both models. The loss is multiplied by its square."""
    sft_weight: NonNegativeFloat = 0.0
    """kd: coefficient of an additional cross-entropy loss on the data's tokens."""
    alpha: NonNegativeFloat = 1.0
    """mopd, opd: coefficient of the reward's advantage, if there is a reward."""
    ratio_low: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """mopd, opd, minillm: mask out tokens whose importance ratio is below this bound."""
    ratio_high: Annotated[float, Field(gt=1)] = 5.0
    """mopd, opd, minillm: mask out tokens whose importance ratio is above this bound."""
    clip_low: OpenFraction = 0.2
    """grpo: with a negative advantage, clip the importance ratio at 1 - clip_low."""
    clip_high: PositiveFloat = 0.28
    """grpo: with a positive advantage, clip the importance ratio at 1 + clip_high."""
    keep_clipped_gradient: bool = False
    """grpo: weight a clipped token's gradient by the clipping bound instead of 0 (GPPO)."""
    kl_weight: NonNegativeFloat = 0.0
    """grpo: coefficient of the KL penalty to the teacher, or else to the initial student."""
    skip_equal_rewards: bool = False
    """grpo: exclude from the loss each prompt whose completions all have the same reward."""
    overlong_buffer: NonNegativeInt = 0
    """grpo: number of tokens at the end of a completion's token budget over which a length penalty
    on its reward rises from 0 to 1 (DAPO). 0 disables the penalty."""
    on_policy_fraction: Annotated[float, Field(ge=0, le=1)] | None = None
    """gkd, custom objectives: fraction of steps that train on rollouts instead of the data's
    responses. Default: 1 for gkd, 0 for a custom objective."""
    options: dict[str, Any] = {}
    """Keyword arguments for a custom objective function."""

    @pydantic.model_validator(mode="after")
    def _check_beta(self) -> Self:
        is_jsd = self.divergence == "jsd" or (self.name, self.divergence) == ("gkd", None)
        if self.beta and not is_jsd and self.name != "dpo":
            raise ValueError(f"beta={self.beta} requires dpo, or kd or gkd with divergence: jsd")
        if is_jsd and (self.beta or 0) >= 1:
            raise ValueError(f"beta should be less than 1 for jsd, not {self.beta}")
        return self


class RolloutConfig(Section):
    max_new_tokens: TokenCount = 512
    """Maximum tokens in a completion, including tool results. Longer ones are truncated."""
    samples_per_prompt: SampleCount = 4
    """Number of completions sampled for each prompt (the group size)."""
    temperature: PositiveFloat = 1.0
    """Sampling temperature. The loss applies it to the student's and teacher's logits too."""
    updates_per_batch: PositiveInt = 1
    """Number of optimizer steps whose rollouts are sampled at once, from the same weights."""
    stop_tokens: Names = []
    """Tokens that end a rollout, in addition to the end-of-turn and EOS tokens."""
    max_turns: PositiveInt = 4
    """Maximum number of assistant turns in a rollout with tools."""
    tool_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = 10.0
    """Timeout of a tool call, after which the model gets an error message; null for none."""
    cache_gib: PositiveFloat | None = None
    """Maximum size in GiB of the rollouts' KV cache on each device. Default: a quarter of device
    memory, or 4 on CPU."""


class RewardConfig(Section):
    name: Name
    """A built-in verifier (exact, math, choice, code), or a custom reward function as module:name,
    which is called with the completion and the row."""
    options: dict[str, Any] = {}
    """Keyword arguments for a custom reward function, or the code verifier's sandbox limits."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = 10.0
    """Timeout for scoring one completion, which then gets a reward of 0; null for none."""


class DataConfig(Section):
    train: Sources
    """Training data: a file, a glob, a Hub data set or a data source, or a list of them."""
    eval: Sources | None = None
    """Validation split, in the same form as data.train. Mutually exclusive with data.eval_share."""
    eval_share: OpenFraction | None = None
    """Fraction of each domain's distinct training prompts to use as the validation split."""
    columns: Columns = Columns()
    """Column names, where they differ from the defaults."""
    system_prompt: SystemPrompt | None = None
    """System prompt for each conversation that has no system message."""
    replace_system_prompt: bool = False
    """Remove the rows' system messages, so that every row gets data.system_prompt."""
    chat_template: Name | None = None
    """Chat template, as a .jinja file. Default: the student's, or else the teacher's."""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """Maximum tokens in an example, including its prompt. Longer conversations are truncated, and
    longer plain text is split into chunks."""
    allow_truncation: bool = False
    """Train even if over a tenth of a source's rows or loss tokens are truncated or dropped."""
    shuffle: bool = True
    """Shuffle the training examples. If false, they are read in file order."""

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.eval and self.eval_share:
            raise ValueError("set eval or eval_share, not both")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("set a weight for every source in train, or for none")
        if any(source.weight for source in self.eval or ()):
            raise ValueError("sources in eval take no weight, because all their rows are scored")
        return self


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Number of optimizer steps. Mutually exclusive with train.epochs."""
    epochs: PositiveFloat | None = None
    """Number of passes over the training data. Default: 1, unless train.steps is set."""
    batch_size: Annotated[int, Field(gt=0, le=1_000_000)] = 16
    """Global batch size of an optimizer step: examples, prompts if on-policy, pairs for dpo."""
    log_every: PositiveInt = 1
    """Number of steps between training entries in metrics.jsonl."""
    eval_every: PositiveInt = 100
    """Number of steps between evaluations. A run also evaluates at its start and end."""
    saved_samples: NonNegativeInt = 4
    """Number of completions per domain that each evaluation saves for the report."""
    microbatch_tokens: PositiveInt | None = None
    """Length of a packed sequence, which is one device's microbatch in gradient accumulation. It is
    never less than the longest example. Default: 1024 on CPU, else up to 4096."""
    remat: bool | None = None
    """Gradient checkpointing. Default: enabled if the memory estimate requires it."""
    profile_step: PositiveInt | None = None
    """Step to profile into tensorboard/. Choose one after the first few, which compile."""
    offload_teachers: bool | None = None
    """Keep idle teachers in host memory. Default: enabled if the memory estimate requires it."""

    @pydantic.model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set steps or epochs, not both")
        return self


class OptimizerConfig(Section):
    name: Name = "adamw"
    """Name of an optimizer in optax or optax.contrib, such as lion, adafactor or sgd."""
    learning_rate: PositiveFloat = 1e-5
    """Peak learning rate, between the linear warmup and the cosine decay."""
    warmup_steps: NonNegativeInt | None = None
    """Number of linear warmup steps. Default: 3% of the run's steps."""
    final_rate_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Final learning rate as a fraction of the peak. 1 disables the decay."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay coefficient. It applies to matrices, not to norm scales or biases."""
    clip_norm: PositiveFloat | None = 1.0
    """Maximum global norm of the gradient. null disables gradient clipping."""
    options: dict[str, Any] = {}
    """Additional keyword arguments for the optimizer, such as {b2: 0.98}."""


class MeshConfig(Section):
    data: int | None = None
    """Size of the data-parallel axis, which replicates the weights."""
    fsdp: int | None = None
    """Size of the FSDP axis, which shards the weights, the optimizer state and the batch. It must
    divide each model's hidden size."""
    tensor: int | None = None
    """Size of the tensor-parallel axis. It must divide each model's number of key/value heads."""

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = list(self.model_dump(exclude_none=True).values())
        if [size for size in sizes if size < 1] not in ([], [-1]):
            raise ValueError(f"sizes must be positive, except that one may be -1; got {sizes}")
        return self


BestMetric = Literal["eval/score", "eval/reward", "eval/pair/accuracy", "eval/kl", "eval/nll"]


class CheckpointConfig(Section):
    every: PositiveInt | None = None
    """Number of steps between checkpoints. Default: no step interval."""
    every_minutes: PositiveFloat | None = 15.0
    """Minutes since the last checkpoint after which another is saved; null for no timer."""
    keep: PositiveInt = 2
    """Number of latest checkpoints to keep, in addition to the best one."""
    best_metric: BestMetric | None = None
    """Metric that selects the best checkpoint. Default: the first that applies of eval/score (with
    validation), eval/reward (grpo), eval/pair/accuracy (dpo), eval/kl (with a teacher) and
    eval/nll."""


class ExportConfig(Section):
    checkpoint: Literal["last", "best"] = "last"
    """Checkpoint to export: the last one, or the best by checkpoint.best_metric."""
    dtype: ExportDtype = "float32"
    """Dtype of the exported weights. bfloat16 halves the size, but can round off small updates."""
    adapter: bool = False
    """Export a PEFT adapter instead of the merged model. Requires lora."""


class Config(Section):
    output_dir: Location
    """Local or gs:// directory of the run. If it already contains the run, training resumes."""
    seed: Seed = 0
    """Random seed for the data order, weight initialization, rollouts and HPD's sampling."""
    dtype: ComputeDtype = "auto"
    """Compute dtype. auto is float32 on CPU, else bfloat16. Trained weights are always float32."""
    student: ModelConfig
    """The model to train."""
    lora: LoraConfig | None = None
    """If this section is set, only LoRA adapters are trained, and the student's weights are
    frozen."""
    teacher: TeacherConfig | None = None
    """The model to distill from. sft and grpo need none, and dpo defaults to the initial
    student."""
    teachers: Annotated[dict[Name, TeacherConfig], Field(min_length=1)] | None = None
    """One teacher per domain, instead of teacher: {math: {model: A}, code: {model: B}}."""
    objective: ObjectiveConfig = ObjectiveConfig()
    """The loss function. A key whose description names objectives applies only to those."""
    rollout: RolloutConfig = RolloutConfig()
    """Sampling of completions from the student, for on-policy objectives."""
    reward: RewardConfig | None = None
    """Scoring of completions. grpo requires a reward; other on-policy objectives accept one."""
    rewards: Annotated[dict[Name, RewardConfig | None], Field(min_length=1)] | None = None
    """One reward per domain, instead of reward: {math: {name: math}, chat: null}."""
    tools: Names = []
    """Tools that rollouts may call: calculator, python, or a custom function as module:name."""
    data: DataConfig
    """Data sets and their tokenization."""
    validation: Benchmarks = {}
    """Benchmarks to score at each evaluation, by name: {mine: {data: val.jsonl, kind: math}}."""
    train: TrainConfig = TrainConfig()
    """Run length, batch size, logging and memory use."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The optimizer and its learning rate schedule."""
    mesh: MeshConfig = MeshConfig()
    """The device mesh. Unset sizes are chosen automatically. One size may be -1, which takes all
    remaining devices; unset sizes are then 1."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """Saving and retention of checkpoints. A run also saves its best step and its last."""
    export: ExportConfig = ExportConfig()
    """The Hugging Face model that a finished run writes to model/ in output_dir."""
    distributed: DistributedConfig = DistributedConfig()
    """Multi-host settings. A TPU pod and Slurm need none."""

    @pydantic.model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.export.checkpoint == "best" and not self.is_evaluated:
            raise ValueError(
                "export.checkpoint=best needs data.eval, data.eval_share or validation"
            )
        for name, benchmark in self.validation.items():
            if not benchmark.resolve(name).has_verifier or benchmark.kl_teacher:
                raise ValueError(f"validation.{name}: only `evaluate` runs a judge or kl_teacher")
        if self.checkpoint.best_metric == "eval/kl" and not self.get_domain_settings("teacher"):
            raise ValueError("checkpoint.best_metric: eval/kl needs a teacher")
        if self.export.adapter and not self.lora:
            raise ValueError("export.adapter needs lora")
        if self.export.adapter and self.student.init == "random":
            raise ValueError("export.adapter needs student.init=pretrained, not random")
        for section in "teacher", "reward":
            if getattr(self, section) and getattr(self, f"{section}s"):
                raise ValueError(f"set {section} or {section}s, not both")
        if unknown := (self.rewards or {}).keys() - self.domains:
            domains = ", ".join(self.domains)
            raise ValueError(f"rewards.{min(unknown)}: no such domain; teachers has {domains}")
        return self

    @property
    def is_evaluated(self) -> bool:
        """Whether the run computes `best_metric`."""
        eval_split = self.data.eval or self.data.eval_share
        return bool(self.validation if self.best_metric == "eval/score" else eval_split)

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(sorted(self.teachers or self.rewards or ()))

    def get_domain_settings(
        self, section: Literal["teacher", "reward"]
    ) -> dict[str | None, tuple[str, Any]]:
        """Return each domain's config key and settings. Without domains, the domain is None."""
        if shared := getattr(self, section) or (section == "teacher" and self._reference_model):
            return dict.fromkeys(self.domains or [None], (section, shared))
        entries = sorted((getattr(self, f"{section}s") or {}).items())
        return {domain: (f"{section}s.{domain}", config) for domain, config in entries if config}

    @property
    def best_metric(self) -> str:
        fallback = "eval/kl" if self.get_domain_settings("teacher") else "eval/nll"
        by_objective = {"grpo": "eval/reward", "dpo": "eval/pair/accuracy"}
        default = by_objective.get(self.objective.name, fallback)
        return self.checkpoint.best_metric or ("eval/score" if self.validation else default)

    @property
    def _reference_model(self) -> TeacherConfig | None:
        """The initial student, which is the default reference model of dpo and of a KL penalty."""
        is_used = self.objective.name == "dpo" or self.objective.kl_weight
        return TeacherConfig(**self.student.model_dump()) if is_used and not self.teachers else None
