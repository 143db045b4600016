"""The train step: one compiled call for each microbatch, and one to update the weights.

The host loops over the microbatches, so their number can vary without recompilation or padding.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxdistill.data.packing import Microbatch
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.lora import get_trainable_weights
from jaxdistill.models.weights import get_shardings, replace_weights
from jaxdistill.objectives.chunked_loss import ChunkedLossHead, LossInputs, TeacherStates
from jaxdistill.objectives.divergences import compute_eval_metrics
from jaxdistill.objectives.on_policy import average_future_values, compute_log_prob_gap
from jaxdistill.objectives.preference import PER_PAIR, find_pairs
from jaxdistill.objectives.registry import ObjectiveSpec
from jaxdistill.storage.metrics import format_metric_name
from jaxdistill.teachers import TeacherBatch, Teachers, attach_teacher_states

Sums = dict[str, jax.Array]
Weights = dict[str, jax.Array]  # the trainable ones, by name
type Optimizer = optax.GradientTransformation
Trained = tuple[Any, optax.OptState, jax.Array]
WeightsCallback = Callable[[jax.Array], None]  # receives each microbatch's token weights

compute_global_norm = jax.jit(optax.tree.norm)


class TrainState(NamedTuple):
    student: Decoder  # its trainable weights are float32
    optimizer: optax.OptState
    updates: jax.Array  # the step count, excluding steps skipped as not finite

    @property
    def trained(self) -> Trained:
        """The arrays that a step donates. A frozen base is excluded, as a teacher may share it."""
        return get_trainable_weights(self.student), self.optimizer, self.updates


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """The static settings of a run's steps, and the pure functions that compute them."""

    student: Decoder  # abstract: shapes and shardings
    objective_spec: ObjectiveSpec
    optimizer: Optimizer
    schedule: optax.Schedule
    clip_norm: float | None
    head: ChunkedLossHead
    dtype: jnp.dtype
    remat: bool

    @property
    def forward_equivalents(self) -> int:
        """A step's FLOPs in forward passes. LoRA needs no gradient of the base's weights."""
        return 2 if self.student.config.lora else 3

    @functools.cached_property
    def _jit_key(self) -> tuple[Any, ...]:
        """Equal instances share compiled functions, so the optimizer is a separate argument."""
        student = self.student.config, *jax.tree.leaves(self.student)
        return student, self.objective_spec, self.head, self.dtype, self.remat

    def __hash__(self) -> int:
        return hash(self._jit_key[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainStep) and self._jit_key == other._jit_key

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """Optimizer state with a weight's shape has its sharding; the rest is replicated."""
        weights = get_trainable_weights(self.student)
        replicated = NamedSharding(next(iter(weights.values())).sharding.mesh, PartitionSpec())

        def add_sharding(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight: Any = weights.get(getattr(path[-1], "key", ""))
            matches = weight is not None and weight.shape == leaf.shape
            return leaf.update(sharding=weight.sharding if matches else replicated)

        shapes = jax.eval_shape(self.optimizer.init, weights)
        updates: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated)
        return TrainState(self.student, jax.tree.map_with_path(add_sharding, shapes), updates)

    def create_state(self, student: Decoder) -> TrainState:
        initialize = jax.jit(
            lambda weights: (self.optimizer.init(weights), jnp.zeros((), jnp.int32)),
            out_shardings=get_shardings(self.abstract_state[1:]),
        )
        return TrainState(student, *initialize(get_trainable_weights(student)))

    def run_step(
        self,
        state: TrainState,
        teachers: Teachers,
        microbatches: Iterable[Microbatch],
        key: jax.Array,
        on_weights: WeightsCallback = lambda _: None,
    ) -> tuple[TrainState, dict[str, float]]:
        """Run one optimizer step, unless its loss or gradient is not finite.

        `state` is donated only after the last microbatch, so a step can be interrupted.
        """
        student = state.student
        gradient, metrics = self.compute_gradient(student, teachers, microbatches, key, on_weights)
        metrics["grad_norm"] = norm = float(compute_global_norm(gradient))
        if math.isfinite(metrics["loss"] + norm):
            scale = self.clip_norm / max(norm, self.clip_norm) if self.clip_norm else 1.0
            trained = self.apply_update(self.optimizer, state.trained, gradient, scale)
            weights, *rest = jax.block_until_ready(trained)
            state = TrainState(replace_weights(student, weights), *rest)
        return state, metrics

    def compute_gradient(
        self,
        student: Decoder,
        teachers: Teachers,
        microbatches: Iterable[Microbatch],
        key: jax.Array,
        on_weights: WeightsCallback = lambda _: None,
    ) -> tuple[Weights, dict[str, float]]:
        gradient = self._create_zero_gradient()

        def accumulate(batch: Microbatch, states: TeacherStates | None) -> Sums:
            nonlocal gradient
            gradient, sums, weight_BT = self.accumulate_gradient(
                gradient, student, batch, states, key
            )
            on_weights(weight_BT)
            return sums

        normalize = self.objective_spec.needs_teacher_normalizer
        batches = attach_teacher_states(microbatches, teachers, self.head, normalize)
        metrics = _average_metrics(accumulate, batches)  # also updates `gradient`
        return gradient, metrics

    def evaluate(
        self, student: Decoder, teachers: Teachers, microbatches: Iterable[Microbatch]
    ) -> dict[str, float]:
        """Return the mean entropy, NLL and, with a teacher, KL over the loss tokens."""
        batches = attach_teacher_states(microbatches, teachers, self._eval_head, normalize=False)
        means = _average_metrics(functools.partial(self._sum_eval_metrics, student), batches)
        return {name: mean for name, mean in means.items() if name != "loss"}

    @property
    def _eval_head(self) -> ChunkedLossHead:
        """Without the rollout temperature, so that metrics are comparable across objectives."""
        return ChunkedLossHead(self.head.vocab_size, self.head.chunk_size)

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="gradient")
    def accumulate_gradient(
        self,
        gradient: Weights,
        student: Decoder,
        batch: Microbatch,
        teacher: TeacherStates | None,
        key: jax.Array,
    ) -> tuple[Weights, Sums, jax.Array]:
        def forward(weights: Weights) -> tuple[jax.Array, jax.Array]:
            model = replace_weights(student, weights)
            return model(batch.tokens_BT, batch.positions_BT, self.dtype, self.remat), model.head_VD

        (hidden_BTD, head_VD), backward = jax.vjp(forward, get_trainable_weights(student))
        inputs = LossInputs(hidden_BTD, head_VD, batch, teacher, key)
        if self.objective_spec.needs_future_gap:
            gap_BT = self.head.map_targets(compute_log_prob_gap, inputs)
            future_BT = average_future_values(gap_BT, batch.positions_BT)
            inputs = inputs._replace(batch=batch._replace(later_gap_BT=future_BT))
        outputs = self.head.compute_loss(self.objective_spec.objective, self._add_pairs(inputs))
        # Accumulating into refs, layer by layer, avoids a second gradient of the entire model.
        gradient_refs = jax.tree.map(jax.new_ref, gradient)
        cotangents = outputs.d_hidden_BTD, outputs.d_head_VD.astype(head_VD.dtype)
        backward.with_refs(gradient_refs)(cotangents)  # type: ignore[attr-defined]
        gradient = jax.tree.map(jax.freeze, gradient_refs)
        gradient = _shard_like(get_trainable_weights(self.student), gradient)
        return gradient, outputs.sums, outputs.token_weight_BT

    def _add_pairs(self, inputs: LossInputs) -> LossInputs:
        if not self.objective_spec.needs_pairs:
            return inputs
        batch, gap_BT = inputs.batch, self.head.map_targets(compute_log_prob_gap, inputs)
        pair_BT = find_pairs(gap_BT, batch.sequence_BT, batch.weight_BT)
        return inputs._replace(batch=batch._replace(pair_BT=pair_BT))

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="trained")
    def apply_update(
        self, optimizer: Optimizer, trained: Trained, gradient: Weights, scale: float
    ) -> Trained:
        weights, state, updates = trained
        deltas, state = optimizer.update(optax.tree.scale(scale, gradient), state, weights)
        trained = optax.apply_updates(weights, deltas), state, updates + 1
        return _shard_like(self.abstract_state.trained, trained)

    @functools.partial(jax.jit, static_argnums=0)
    def _create_zero_gradient(self) -> Weights:
        weights = get_trainable_weights(self.student)
        return _shard_like(weights, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), weights))

    @functools.partial(jax.jit, static_argnums=0)
    def _sum_eval_metrics(
        self, student: Decoder, batch: Microbatch, teacher: TeacherStates | None
    ) -> Sums:
        hidden_BTD = student(batch.tokens_BT, batch.positions_BT, self.dtype)
        inputs = LossInputs(hidden_BTD, student.head_VD, batch, teacher, key=jax.random.key(0))
        return self._eval_head.compute_loss(compute_eval_metrics, self._add_pairs(inputs)).sums


def _average_metrics(
    run: Callable[[Microbatch, TeacherStates | None], Sums], batches: Iterable[TeacherBatch]
) -> dict[str, float]:
    """Return the loss, and each metric's mean over the loss tokens: overall and by domain."""
    domains, results = [], []
    for domain, batch, states in batches:
        domains.append(domain)
        results.append(run(batch, states))
        # Dispatching only one microbatch ahead keeps the devices busy, bounds the memory of
        # teacher states, and lets a stop request take effect quickly.
        jax.block_until_ready(results[-2:-1])
    totals: dict[str | None, Any] = collections.defaultdict(collections.Counter)
    for domain, sums in zip(domains, jax.device_get(results), strict=True):
        for group in dict.fromkeys([None, domain]):
            totals[group].update({name: float(value) for name, value in sums.items()})
    means = {"loss": totals[None]["loss"]}
    for domain, sums in totals.items():
        for name, total in sums.items():
            if name not in ("loss", "targets", "pairs"):
                count = sums["pairs" if name.startswith(PER_PAIR) else "targets"]
                means[format_metric_name(name, domain)] = total / count
    return means


def _shard_like(abstract: Any, tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, get_shardings(abstract))
