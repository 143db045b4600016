"""Resolves and cross-checks a config's objective, rewards and tools, without models or data."""

from typing import NamedTuple

from jaxdistill.config.schema import Config, ObjectiveConfig
from jaxdistill.objectives.registry import ObjectiveSpec, build_objective_spec
from jaxdistill.rewards import Reward
from jaxdistill.tools.toolbox import Toolbox
from jaxdistill.utils.errors import UserError, prefix_errors


class Plugins(NamedTuple):
    objective: ObjectiveSpec
    rewards: dict[str | None, Reward]  # by domain; empty in an offline run
    toolbox: Toolbox | None


def resolve_plugins(config: Config, accepts_invalid_rows: bool = False) -> Plugins:
    objective, name = build_objective_spec(config.objective), config.objective.name
    if objective.needs_teacher and not config.get_domain_settings("teacher"):
        raise UserError(f"objective {name} needs a teacher", key="teacher.model")
    rewards = _build_rewards(config, objective, accepts_invalid_rows)
    is_logged = {
        "eval/score": bool(config.validation),
        "eval/reward": bool(rewards),
        "eval/pair/accuracy": objective.needs_pairs,
    }
    if not is_logged.get(config.best_metric, True):
        raise UserError(f"this run does not log {config.best_metric}", key="checkpoint.best_metric")
    with prefix_errors(key="tools"):
        if config.tools and objective.needs_future_gap:
            raise UserError(f"objective {name} sums over future tokens, so it supports no tools")
        toolbox = Toolbox(config.tools, config.rollout.tool_seconds) if config.tools else None
    return Plugins(objective, rewards, toolbox)


def _build_rewards(
    config: Config, objective: ObjectiveSpec, accepts_invalid_rows: bool
) -> dict[str | None, Reward]:
    rewards, alpha, rollout = {}, config.objective.alpha, config.rollout
    for domain, (key, settings) in config.get_domain_settings("reward").items():
        with prefix_errors(key):
            rewards[domain] = Reward(settings, accepts_invalid_rows)
    if not rewards and alpha not in (0, ObjectiveConfig().alpha):
        raise UserError(f"objective.alpha={alpha} weights an outcome reward, but reward is unset")
    if objective.needs_reward:
        if missing := [domain for domain in config.domains or [None] if domain not in rewards]:
            key = f"rewards.{missing[0]}" if missing[0] else "reward.name"
            raise UserError(f"objective {config.objective.name} needs a reward", key=key)
        if (buffer := config.objective.overlong_buffer) > rollout.max_new_tokens:
            limit = f"rollout.max_new_tokens={rollout.max_new_tokens}"
            raise UserError(f"objective.overlong_buffer={buffer} must be at most {limit}")
    if rewards and alpha and objective.uses_outcome and rollout.samples_per_prompt < 2:
        setting = f"rollout.samples_per_prompt={rollout.samples_per_prompt}"
        raise UserError(f"{setting} must be at least 2 to compute advantages within a group")
    return rewards if objective.on_policy_fraction else {}
