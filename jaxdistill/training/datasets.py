"""The tokenized training split, validation split and validation benchmarks of a run."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping

import grain

from jaxdistill.config.schema import Config
from jaxdistill.data.chat import ChatFormat
from jaxdistill.data.conversations import RowRequirements
from jaxdistill.data.splits import DatasetSplit, Row, Splits, load_splits
from jaxdistill.data.stream import build_training_rows, concatenate_splits
from jaxdistill.data.versions import use_data_version
from jaxdistill.evaluation.task import BenchmarkTask
from jaxdistill.models.model_set import ModelSet
from jaxdistill.rewards import Reward, RewardedRow
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.teachers.prompts import TeacherPrompts, build_teacher_prompts
from jaxdistill.training.plugins import Plugins
from jaxdistill.utils.errors import UserError, prefix_errors


@dataclasses.dataclass(frozen=True)
class Datasets:
    splits: Splits
    rows: grain.MapDataset[list[Row]]  # item i is for step i + 1
    eval_prompts: list[Row]  # sampled at each evaluation of an on-policy run
    samples_all_eval_prompts: bool  # if False, only those of `train.saved_samples`
    validation_tasks: Mapping[str, BenchmarkTask]
    teacher_prompts: Mapping[str, TeacherPrompts]  # by the role of each teacher that has its own
    data_version: int

    @property
    def step_count(self) -> int:
        return len(self.rows)


def load_datasets(
    config: Config,
    models: ModelSet,
    plugins: Plugins,
    inputs: ResolvedInputs,
    on_rows: Callable[[int], None],
) -> Datasets:
    data, chat, (objective, rewards, toolbox) = config.data, models.chat, plugins
    splits = load_splits(data, _get_requirements(config, plugins), chat, inputs, on_rows)
    _check_rewarded_rows(splits, rewards, chat)
    rows = build_training_rows(splits.train, config.train, data.shuffle, config.seed)

    teacher_prompts = {}
    distills_offline = objective.on_policy_fraction < 1 and objective.needs_teacher
    if not (objective.on_policy_fraction and config.rollout.max_turns > 1):
        toolbox = None
    for teacher in models.distinct_teachers:
        with prefix_errors(teacher.role):
            if prompts := build_teacher_prompts(
                teacher, data, splits, chat, inputs, distills_offline, toolbox, on_rows
            ):
                teacher_prompts[teacher.role] = prompts

    tasks, version, max_length = {}, inputs.data_version, models.student.context_length
    merges_duplicates = version > 1  # a resumed run must score all checkpoints alike
    for name, benchmark in config.validation.items():
        with prefix_errors(f"validation.{name}"), use_data_version(version):
            settings = benchmark.resolve(name)
            tasks[name] = BenchmarkTask(settings, chat, max_length, inputs, merges_duplicates)

    samples_all = bool(splits.eval and (rewards or not splits.scores_responses))
    eval_prompts = _list_eval_prompts(config, splits, samples_all)
    return Datasets(splits, rows, eval_prompts, samples_all, tasks, teacher_prompts, version)


def _list_eval_prompts(config: Config, splits: Splits, samples_all: bool) -> list[Row]:
    if samples_all:
        return list(concatenate_splits(splits.eval))
    prompts: list[Row] = []
    for domain in config.domains or [None]:
        domain_splits = (split.filter_domain(domain) for split in splits.eval or splits.train)
        rows = (split[index] for split in domain_splits for index in range(len(split)))
        prompts += itertools.islice(rows, config.train.saved_samples)
    return prompts


def _get_requirements(config: Config, plugins: Plugins) -> RowRequirements:
    objective, rewards, _ = plugins
    columns = {column for reward in rewards.values() for column in reward.columns}
    return RowRequirements(
        train_responses=objective.on_policy_fraction < 1,
        prompts=objective.on_policy_fraction > 0,
        max_new_tokens=config.rollout.max_new_tokens,
        domains=config.domains,
        pairs=objective.needs_pairs,
        answer_domains=tuple(domain for domain, reward in rewards.items() if reward.reads_answer),
        whole_rows=any(reward.reads_whole_row for reward in rewards.values()),
        reward_columns=tuple(sorted(columns)),
    )


def _check_rewarded_rows(
    splits: Splits, rewards: Mapping[str | None, Reward], chat: ChatFormat
) -> None:
    for split, (domain, reward) in itertools.product(splits.train + splits.eval, rewards.items()):
        domain_split = split.filter_domain(domain)
        rows = (domain_split[index] for index in range(len(domain_split)))
        reward.check_rows(RewardedRow(row.location, row.answer, row.columns) for row in rows)
        if reward.name == "choice":
            _check_prompts_list_options(domain_split, chat)


def _check_prompts_list_options(split: DatasetSplit, chat: ChatFormat) -> None:
    """Training does not add options to a prompt, and without them the reward would be random."""
    columns = sorted({"choices", "options", "b", "option_b"} & set(split.corpus.unused_columns))
    for index in range(len(split) if columns else 0):
        if not re.search(r"\b(?:[Bb][.):\]]|B\b)", chat.decode(split[index].prompt)):
            raise UserError(
                f"{split[index].location}: the prompt has no option B, and training does not read "
                f"column {columns[0]!r}; write the options and their letters into the prompt"
            )
