"""The summary that a run prints before it starts."""

import itertools
import reprlib
from collections.abc import Iterator

import jax
from rich.text import Text

from jaxdistill.config.schema import RolloutConfig
from jaxdistill.data.messages import IN_MESSAGES
from jaxdistill.data.splits import DatasetSplit
from jaxdistill.data.stream import count_epochs
from jaxdistill.distributed.hardware import GIB
from jaxdistill.evaluation.display import describe_task
from jaxdistill.kernels.attention import select_backend
from jaxdistill.models.lora import get_base_model, get_trainable_weights
from jaxdistill.models.metadata import SYSTEM_PROMPT_KEY
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.template_defaults import add_default_variables
from jaxdistill.models.weights import count_parameters
from jaxdistill.storage.resolved_inputs import DATA_VERSION
from jaxdistill.teachers.cache_planning import CachePlans
from jaxdistill.training.job import Job

_MAX_SPAN_CHARACTERS, _MAX_SPAN_COUNT = 400, 6  # of the example

Entries = Iterator[tuple[str, str]]  # each has a label and a text


def summarize_run(job: Job) -> list[tuple[str, Text]]:
    sections = _describe_models, _describe_objective, _describe_devices, _describe_data
    entries = [(label, Text(text)) for describe in sections for label, text in describe(job)]
    return [*entries, ("Example", _format_example(job))]


def describe_caches(job: Job, plans: CachePlans) -> list[tuple[str, Text]]:
    return [("Cache", Text(_format_domains(job, spec) + plans[spec].reason)) for spec in plans]


def format_memory_advice(job: Job) -> str:
    """List the settings that could still reduce the memory use of `job`."""
    plan, min_length, settings = job.plan, job.datasets.splits.max_example_length, []
    if not plan.remat:
        settings.append("train.remat=true")
    if plan.packed_length > min_length:
        settings.append(f"train.microbatch_tokens={max(plan.packed_length // 2, min_length)}")
    if len(job.models.distinct_teachers) > 1 and not plan.offloads_teachers:
        settings.append("train.offload_teachers=true")
    if job.memory.kv_cache:
        settings.append(f"rollout.cache_gib={job.memory.kv_cache / GIB / 2:.2g}")
    if plan.shape.data > 1:
        settings.append("a larger mesh.fsdp")
    if job.hardware.device_count > plan.shape.tensor:
        settings.append("a larger mesh.tensor")
    return (
        f"Try {', '.join([*settings, 'more devices'])}; or, in a new output_dir, a lower "
        "data.max_length, lora or optimizer.name=adafactor."
    )


def _format_domains(job: Job, teacher: ModelSpec) -> str:
    domains = map(str, job.models.list_domains(teacher))
    return f"{', '.join(domains)}: " if job.config.teachers else ""


def _describe_models(job: Job) -> Entries:
    models = job.models
    yield "Student", _describe_model(models.student)
    if lora := models.student.abstract.config.lora:
        count = count_parameters(get_trainable_weights(models.student.abstract))
        yield "LoRA", f"rank {lora.rank} on {', '.join(lora.targets)}: {count:,} parameters"
    for teacher in models.distinct_teachers:
        text = _format_domains(job, teacher) + _describe_model(teacher)
        if models.shares_student_weights(teacher):
            text += "; shares the student's weights"
        elif job.plan.offloads_teachers:
            text += "; offloaded to host memory"
        if not job.train_step.objective_spec.needs_teacher:
            text += "; used only for the validation KL"
        yield "Teacher", text
        yield from (("Prompt", text) for text in _describe_teacher_prompt(job, teacher))
    notices = (text for spec in models.specs for text in spec.list_notices(models.chat.tokenizer))
    yield from (("Note", text) for text in dict.fromkeys(notices))


def _describe_model(spec: ModelSpec) -> str:
    commit = f" at {spec.source.commit[:7]}" if spec.source.commit else ""
    size = f"{count_parameters(get_base_model(spec.abstract)):,} "
    size += "random parameters" if spec.config.init == "random" else "parameters"
    size += ", without its vision tower" if spec.abstract.config.is_nested else ""
    return f"{spec.source.name}{commit} ({spec.hf_config['model_type']}, {size})"


def _describe_teacher_prompt(job: Job, teacher: ModelSpec) -> Iterator[str]:
    settings, role, data = teacher.teacher_config, teacher.role, job.config.data
    if role in job.datasets.teacher_prompts:
        yield "this teacher uses its own template or system prompt"
    template = job.models.chat.tokenizer.chat_template
    exported = add_default_variables(str(template), data.template_args)
    if not settings.chat_template and teacher.original_template not in (None, template, exported):
        yield f"this teacher has another template; set {role}.chat_template=own to use it"
    configured = data.system_prompt if settings.system_prompt is None else settings.system_prompt
    if (trained := teacher.hf_config.get(SYSTEM_PROMPT_KEY, configured)) != configured:
        text = f"this teacher was trained with the system prompt {reprlib.repr(trained)}"
        yield f"{text}; set {role}.system_prompt to use it"


def _describe_objective(job: Job) -> Entries:
    config, rollout, engines = job.config, job.config.rollout, job.engines
    options = config.objective.model_dump(exclude={"name"}, exclude_defaults=True)
    settings = [f"{key}={value}" for key, value in options.items()]
    yield "Objective", ", ".join([config.objective.name, *settings])
    if config.tools:
        usage = f"up to {rollout.max_turns} turns" if engines.train else "only listed in the prompt"
        yield "Tools", f"{', '.join(config.tools)}; {usage}"
    if engines.train:
        yield from _describe_rollouts(job)
    elif config.get_domain_settings("reward") or rollout != RolloutConfig():
        text = "none are sampled, so rewards and rollout settings are unused"
        uses_temperature = job.train_step.objective_spec.uses_rollout_temperature
        yield "Rollouts", f"{text}, except rollout.temperature" if uses_temperature else text
    for name, task in job.datasets.validation_tasks.items():
        yield "Benchmark", describe_task(name, task)


def _describe_rollouts(job: Job) -> Entries:
    rollout, models, splits = job.config.rollout, job.models, job.datasets.splits
    stops = " or ".join(models.chat.tokenizer.convert_ids_to_tokens(list(models.stop_token_ids)))
    engines = filter(None, [job.engines.train, job.engines.eval])
    cache_gib = max(engine.scheduler_config.cache_bytes for engine in engines) / GIB
    text = f"{rollout.samples_per_prompt} per prompt at temperature {rollout.temperature:g}, "
    text += f"up to {rollout.max_new_tokens:,} tokens or {stops}"
    yield "Rollouts", f"{text}; KV cache {cache_gib:.2g} GiB per device"
    if rewards := job.environment.rewards.items():
        names = ((f"{domain}: " if domain else "") + reward.name for domain, reward in rewards)
        is_trained = job.config.objective.alpha and job.train_step.objective_spec.uses_outcome
        yield "Reward", ", ".join(names) + ("" if is_trained else "; only logged")
    if splits.eval:
        source = "validation responses" if splits.scores_responses else "student's completions"
        yield "Evaluation", f"KL, entropy and NLL are measured on the {source}"


def _describe_devices(job: Job) -> Entries:
    chip, dtype, packer = job.hardware.chip, job.train_step.dtype, job.packer
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    devices = f"{job.hardware.device_count} x {chip.kind}{processes}"
    yield "Mesh", f"{devices} ({job.plan.shape}), {dtype}"
    head_dims = (spec.abstract.config.head_dim for spec in job.models.specs)
    backends = {select_backend(chip, dtype, head_dim).name for head_dim in head_dims}
    yield "Attention", " and ".join(sorted(backends))
    text, capacity = f"about {job.memory} per device, which", f"{chip.memory / GIB:.3g} GiB"
    if job.memory.fits(chip):
        yield "Memory", f"{text} fits in {capacity}"
    else:
        yield "Memory", f"{text} may NOT fit in {capacity}. {format_memory_advice(job)}"
    text = f"{job.datasets.step_count:,} of {job.config.train.batch_size:,} examples, "
    text += f"in microbatches of {packer.microbatch_size} x {packer.packed_lengths[-1]:,} tokens"
    yield "Steps", f"{text} with gradient checkpointing (remat)" if job.plan.remat else text


def _describe_data(job: Job) -> Entries:
    config, splits, models = job.config, job.datasets.splits, job.models
    if (version := job.datasets.data_version) < DATA_VERSION:
        advice = "For the later parsing fixes listed in docs/data.md, train in a new output_dir"
        yield "Data", f"parsed as when this run started (data_version {version}). {advice}"
    for split, epochs in zip(splits.train, count_epochs(splits.train, config.train), strict=True):
        yield "Train", f"{_describe_split(split, job)}; {epochs:.3g} epoch(s)"
    yield from (("Validation", _describe_split(split, job)) for split in splits.eval)
    for sources, name in (splits.train, "training"), (splits.eval, "validation"):
        missing = [d for d in config.domains if not any(s.filter_domain(d) for s in sources)]
        if sources and missing:
            yield "Domains", f"no {name} rows in {', '.join(missing)}"
    if count := splits.eval and splits.overlap_count:
        yield "Overlap", f"{count:,} validation row(s) have a prompt that is in the training split"
    for spec in models.specs:
        if (length := splits.max_sequence_length) > spec.context_length:
            limit = f"{spec.display_name}'s context length of {spec.context_length:,}"
            yield "Length", f"up to {length:,} tokens, which exceeds {limit}"
    end_token = models.chat.tokenizer.convert_ids_to_tokens(models.chat.end_of_turn)
    text = f"Responses end with {end_token}; [[loss tokens]] are marked below"
    yield "Template", f"{models.template_origin}. {text}"


def _describe_split(split: DatasetSplit, job: Job) -> str:
    corpus, dropped_count = split.corpus, split.too_long_count + split.empty_count
    text = f"{split.source.path}: {len(split):,} kept ({split.truncated_count:,} truncated), "
    text += f"{dropped_count:,} dropped"
    if dropped_count:
        text += f" ({split.too_long_count:,} whose prompt fills data.max_length, "
        text += f"{split.empty_count:,} with no prompt or response)"
    if count := corpus.is_chunk[split.row_indices].sum():
        text += f"; {count:,} are chunks of documents longer than data.max_length"
    counts = ((domain, len(split.filter_domain(domain))) for domain in job.config.domains)
    text += "".join(f"; {count:,} in {domain}" for domain, count in counts if count)
    if count := corpus.has_control_token[split.row_indices].sum():
        text += f"; {count:,} contain a special token, which is tokenized as plain text"
    text += f"; columns {corpus.used_columns}"
    domain_rewards = job.environment.rewards.items()
    rewards = [reward for domain, reward in domain_rewards if split.filter_domain(domain)]
    columns = (name for name in corpus.unused_columns if not name.endswith(IN_MESSAGES))
    if rewarded := [name for name in columns if any(reward.may_read(name) for reward in rewards)]:
        text += f", for the reward {rewarded}"
    if unused := [name for name in corpus.unused_columns if name not in rewarded]:
        text += f", unused {unused}"
    return text


def _format_example(job: Job) -> Text:
    row, example = job.datasets.splits.train[0][0], Text()
    is_on_policy = job.train_step.objective_spec.on_policy_fraction == 1
    ids, is_response = (row.prompt, [False] * len(row.prompt)) if is_on_policy else row.example[0]
    spans = itertools.groupby(zip(ids.tolist(), is_response, strict=True), lambda pair: pair[1])
    for is_target, pairs in itertools.islice(spans, _MAX_SPAN_COUNT):
        text = str(job.models.chat.tokenizer.decode([token for token, _ in pairs]))
        if len(text) > _MAX_SPAN_CHARACTERS:
            text = f"{text[: _MAX_SPAN_CHARACTERS // 2]} ... {text[-_MAX_SPAN_CHARACTERS // 2 :]}"
        # Escaping shows line breaks, and keeps the data's control codes from the terminal.
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
        example.append(f"[[{text}]]" if is_target else text, "green" if is_target else "dim")
    if is_on_policy:
        example.append("[[the student's completion]]", "green")
    return example
