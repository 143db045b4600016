"""Resolves the `objective` section of a config, and finds what the objective needs by tracing."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdistill.config.plugins import bind_options, find_function
from jaxdistill.config.schema import ObjectiveConfig
from jaxdistill.objectives.divergences import kd
from jaxdistill.objectives.on_policy import gkd, grpo, minillm, mopd
from jaxdistill.objectives.preference import dpo
from jaxdistill.objectives.targets import Distribution, Loss, Objective, Pair, Rollout, Targets
from jaxdistill.objectives.weighted import hpd, jsd, rkld, seqkd, sft
from jaxdistill.utils.errors import UserError, prefix_errors

BUILT_IN: dict[str, Callable[..., Loss]] = {
    function.__name__: function
    for function in (hpd, sft, seqkd, rkld, jsd, kd, mopd, gkd, minillm, grpo, dpo)
} | {"opd": mopd}
# Equal settings give the same object, so the runs of a sweep share a compiled train step.
_bind_built_in = functools.cache(functools.partial)
_OPTION_HINTS = {
    "options": "; it is for a user-defined function, so set objective.<key>",
    "temperature": "; for on-policy objectives, set rollout.temperature",
}


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    """An objective, and the inputs that a train step must compute for it."""

    objective: Objective
    needs_teacher: bool
    needs_teacher_normalizer: bool  # for the log-probabilities of single tokens
    needs_teacher_logits: bool  # over the whole vocabulary
    needs_pairs: bool
    needs_future_gap: bool  # `rollout.later_gap_N`
    needs_reward: bool  # in every domain
    uses_outcome: bool  # the advantage from a reward, if there is one
    uses_rollout_temperature: bool
    on_policy_fraction: float  # the fraction of steps that train on rollouts
    per_sequence: bool  # whether the loss is a mean over responses, not over tokens

    def is_on_policy(self, step: int) -> bool:
        """On-policy steps are spread evenly. `step` starts at 0."""
        before, after = (round(count * self.on_policy_fraction, 6) for count in (step, step + 1))
        return math.ceil(after) > math.ceil(before)


def build_objective_spec(config: ObjectiveConfig) -> ObjectiveSpec:
    with prefix_errors(key="objective.name"):
        function = find_function(config.name, BUILT_IN)
    is_user_defined = config.name not in BUILT_IN
    if is_user_defined:
        accepted_keys = {"options"}
        with prefix_errors(key="objective.options"):
            objective = bind_options(function, "targets", **config.options)
    else:
        accepted_keys = set(inspect.signature(function).parameters)
        settings = config.model_dump(include=accepted_keys, exclude_none=True)
        objective = _bind_built_in(function, **settings)
    if function is grpo:
        accepted_keys |= {"skip_equal_rewards", "overlong_buffer"}
    accessed = _trace_attributes(objective)
    needs_pairs, needs_rollouts = "pair" in accessed, bool(accessed & {"rollout", "ratio_N"})
    fraction = float(needs_rollouts or function is gkd)
    if (is_user_defined or function is gkd) and not needs_rollouts and not needs_pairs:
        accepted_keys.add("on_policy_fraction")
        fraction = fraction if config.on_policy_fraction is None else config.on_policy_fraction
    if unused := config.model_dump(exclude={"name", *accepted_keys}, exclude_defaults=True):
        key = min(unused)
        hint = _OPTION_HINTS.get(key, "")
        raise UserError(f"objective.{key} does not apply to {config.name}{hint}")
    return ObjectiveSpec(
        objective,
        needs_teacher=needs_pairs or "teacher" in accessed,  # margins are relative to the teacher
        needs_teacher_normalizer=needs_pairs or "teacher.log_prob" in accessed,
        needs_teacher_logits="teacher.log_probs" in accessed,
        needs_pairs=needs_pairs,
        needs_future_gap="rollout.later_gap_N" in accessed,
        needs_reward=config.name == "grpo",
        uses_outcome="rollout.outcome_N" in accessed,
        uses_rollout_temperature=bool(fraction) or config.name == "gkd",
        on_policy_fraction=fraction,
        per_sequence=function is mopd,
    )


class _AccessRecorder:
    """A proxy for `Targets`, or one of its fields, that records each attribute that is read."""

    def __init__(self, original: Any, accessed: set[str], prefix: str = ""):
        self._original, self._accessed, self._prefix = original, accessed, prefix

    def __getattr__(self, name: str) -> Any:
        self._accessed.add(self._prefix + name)
        value = getattr(self._original, name)
        is_nested = isinstance(value, Distribution | Rollout)
        return _AccessRecorder(value, self._accessed, f"{name}.") if is_nested else value


def _trace_attributes(objective: Callable[[Any], Loss]) -> set[str]:
    """Evaluate `objective` on shapes, check its result, and return the attributes that it reads."""
    count, accessed = 3, set[str]()

    def run_objective() -> Loss:
        model, zeros_N = Distribution(jnp.zeros((count, 1024))), jnp.zeros(count)
        tokens, keys = jnp.zeros(count, jnp.int32), jax.random.split(jax.random.key(0), count)
        targets = Targets(tokens, keys, model, model, Rollout(*[zeros_N] * 3), Pair(*[zeros_N] * 3))
        return objective(_AccessRecorder(targets, accessed))

    result = jax.eval_shape(run_objective)
    if not isinstance(result, Loss) or any(x.shape != (count,) for x in jax.tree.leaves(result)):
        expected = "a jaxdistill.objectives.Loss whose arrays hold one value for each target"
        raise UserError(f"the function must return {expected}", key="objective.name")
    return accessed
