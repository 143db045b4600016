"""The LM head fused with the loss and its gradient, over one chunk of target tokens at a time.

Logits exist for one chunk only, never for prompts or padding, and are computed once. Each device
loops over its own targets with a replica of the head, so the head is gathered, and its gradient
reduced, once per microbatch. M is the number of positions on one device.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxdistill.data.packing import Microbatch
from jaxdistill.distributed.hardware import Chip
from jaxdistill.distributed.sharding import MESH_AXES, ROW_AXES, derive_sampling_keys
from jaxdistill.objectives.preference import compute_pair_metrics
from jaxdistill.objectives.targets import Distribution, Objective, Rollout, Targets
from jaxdistill.utils.arithmetic import ceil_div

# The tensor axis splits a row's positions here, so that no device repeats another's work.
_BY_POSITION: Any = PartitionSpec(ROW_AXES, "tensor")
_REPLICATED: Any = PartitionSpec()

PyTree = Any
Gather = Callable[[jax.Array], jax.Array]  # selects a chunk's N targets from a [B, T] array


class TeacherStates(NamedTuple):
    """The teacher's inputs to the loss. Only the values at targets are read."""

    hidden_BTD: jax.Array
    log_normalizer_BT: jax.Array | None  # gives single tokens' log-probabilities without logits
    head_VD: jax.Array


class LossOutputs(NamedTuple):
    sums: dict[str, jax.Array]  # the loss times `weight_BT`, and each metric, over the targets
    d_hidden_BTD: jax.Array
    d_head_VD: jax.Array
    token_weight_BT: jax.Array  # the w of -w log q(a), for the sequence's own token a


class LossInputs(NamedTuple):
    hidden_BTD: jax.Array
    head_VD: jax.Array
    batch: Microbatch
    teacher: TeacherStates | None
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class _TeacherDistribution(Distribution):
    """A distribution whose normalizer is known, so that one token costs one dot product."""

    hidden_ND: jax.Array  # in float32, and divided by any temperature
    head_VD: jax.Array
    log_normalizer_N: jax.Array

    def _gather_log_probs(self, tokens_NS: jax.Array) -> jax.Array:
        products_NSD = self.hidden_ND[:, None] * self.head_VD[tokens_NS]
        return products_NSD.sum(axis=2) - self.log_normalizer_N[:, None]


@dataclasses.dataclass(frozen=True)
class _PerturbedDistribution(Distribution):
    """Adds `perturbation_N` to log q of `token_N`. Its gradient at 0 is minus the token weight."""

    token_N: jax.Array
    perturbation_N: jax.Array

    def log_probs(self, temperature: float = 1.0) -> jax.Array:
        token_N = self.token_N
        if self.stop_token_ids:
            is_stop_N = jnp.isin(token_N, jnp.array(self.stop_token_ids, jnp.int32))
            token_N = jnp.where(is_stop_N, self.stop_token_ids[0], token_N)
        is_target_NV = token_N[:, None] == jnp.arange(self.logits_NV.shape[1])
        log_probs_NV = super().log_probs(temperature)
        return log_probs_NV + jnp.where(is_target_NV, self.perturbation_N[:, None], 0)

    def log_prob(self, token_N: jax.Array) -> jax.Array:
        log_prob_N = super().log_prob(token_N)
        return log_prob_N + jnp.where(token_N == self.token_N, self.perturbation_N, 0)


@dataclasses.dataclass(frozen=True)
class ChunkedLossHead:
    vocab_size: int  # the tokenizer's size; a head's rows past it are left out of every softmax
    chunk_size: int
    temperature: float = 1.0  # divides both models' logits
    stop_token_ids: tuple[int, ...] = ()  # treated as one token

    @classmethod
    def for_chip(cls, vocab_size: int, chip: Chip) -> "ChunkedLossHead":
        return cls(vocab_size, chunk_size=chip.platform_config.loss_chunk_size)

    def compute_log_normalizers(
        self, hidden_BTD: jax.Array, head_VD: jax.Array, weight_BT: jax.Array
    ) -> jax.Array:
        """Return the log of the softmax's denominator at each target."""

        def run_shard(hidden_BTD: jax.Array, head_VD: jax.Array, weight_BT: jax.Array) -> jax.Array:
            def normalize(gather: Gather, _: jax.Array) -> tuple[jax.Array, None]:
                logits_NV = self._scale_logits(_compute_logits(gather(hidden_BTD), head_VD))
                return jax.nn.logsumexp(logits_NV, axis=1), None

            return self._scan_chunks(normalize, weight_BT)[0]

        specs = _BY_POSITION, _REPLICATED, _BY_POSITION
        sharded = jax.shard_map(run_shard, in_specs=specs, out_specs=_BY_POSITION, check_vma=False)
        return sharded(hidden_BTD, head_VD, weight_BT)

    def map_targets(self, function: Callable[[Targets], PyTree], inputs: LossInputs) -> PyTree:
        """Return `function`'s value at each target, by position, with no gradient."""

        def run_shard(inputs: LossInputs) -> PyTree:
            def map_chunk(gather: Gather, _: jax.Array) -> tuple[PyTree, None]:
                logits_NV = _compute_logits(gather(inputs.hidden_BTD), inputs.head_VD)
                return function(self._gather_targets(gather, inputs, logits_NV)), None

            return self._scan_chunks(map_chunk, inputs.batch.weight_BT)[0]

        return _shard_by_position(run_shard, inputs, _BY_POSITION)

    def compute_loss(self, objective: Objective, inputs: LossInputs) -> LossOutputs:
        """Return the weighted sum of `objective` over the targets, and its gradients.

        Under `jax.jit`, a caller that ignores the gradients does not compute them.
        """

        def run_shard(inputs: LossInputs) -> LossOutputs:
            chunk_loss = functools.partial(self._compute_chunk_loss, objective, inputs)
            outputs, totals = self._scan_chunks(chunk_loss, inputs.batch.weight_BT)
            d_hidden_BTD, token_weight_BT = outputs
            sums, d_head_DV = jax.lax.psum(totals, MESH_AXES)
            return LossOutputs(sums, d_hidden_BTD, d_head_DV.T, token_weight_BT)

        specs = LossOutputs(_REPLICATED, _BY_POSITION, _REPLICATED, _BY_POSITION)
        return _shard_by_position(run_shard, inputs, specs)

    def _compute_chunk_loss(
        self, objective: Objective, inputs: LossInputs, gather: Gather, weight_N: jax.Array
    ) -> tuple[PyTree, PyTree]:
        def compute_sums(logits_NV: jax.Array, perturbation_N: jax.Array) -> tuple[PyTree, PyTree]:
            targets = self._gather_targets(gather, inputs, logits_NV)
            fields: dict[str, Any] = vars(targets.student) | {"token_N": targets.token_N}
            student = _PerturbedDistribution(**fields, perturbation_N=perturbation_N)
            loss_N, metrics = objective(dataclasses.replace(targets, student=student))
            values = _compute_common_metrics(targets) | (metrics or {}) | {"targets": 1.0}
            sums = {name: (jnp.sign(weight_N) * value_N).sum() for name, value_N in values.items()}
            loss = (weight_N * loss_N).sum()
            return loss, sums | {"loss": loss}

        hidden_ND, head_VD = gather(inputs.hidden_BTD), inputs.head_VD
        (d_logits_NV, d_perturbation_N), sums = jax.grad(compute_sums, (0, 1), has_aux=True)(
            _compute_logits(hidden_ND, head_VD), jnp.zeros_like(weight_N)
        )
        d_logits_NV = d_logits_NV.astype(hidden_ND.dtype)
        hidden_DN = jax.lax.optimization_barrier(hidden_ND.T)  # if fused, 40% slower on CPU
        d_head_DV = jnp.matmul(hidden_DN, d_logits_NV, preferred_element_type=jnp.float32)
        return (d_logits_NV @ head_VD, -d_perturbation_N / weight_N), (sums, d_head_DV)

    def _gather_targets(self, gather: Gather, inputs: LossInputs, logits_NV: jax.Array) -> Targets:
        batch, rollout = inputs.batch, None
        if batch.log_mu_BT is not None:
            values_BT = batch.log_mu_BT, batch.outcome_BT, batch.later_gap_BT
            rollout = Rollout(*jax.tree.map(gather, values_BT))
        return Targets(
            gather(batch.next_token_BT),
            derive_sampling_keys(inputs.key, gather(batch.sequence_BT), gather(batch.positions_BT)),
            Distribution(self._scale_logits(logits_NV), stop_token_ids=self.stop_token_ids),
            self._gather_teacher(gather, inputs.teacher) if inputs.teacher else None,
            rollout,
            jax.tree.map(gather, batch.pair_BT),
        )

    def _gather_teacher(self, gather: Gather, teacher: TeacherStates) -> Distribution:
        hidden_ND, head_VD = gather(teacher.hidden_BTD), teacher.head_VD
        logits_NV = self._scale_logits(_compute_logits(hidden_ND, head_VD))
        if teacher.log_normalizer_BT is None:
            return Distribution(logits_NV, stop_token_ids=self.stop_token_ids)
        hidden_ND = hidden_ND.astype(jnp.float32) / self.temperature
        log_normalizer_N = gather(teacher.log_normalizer_BT)
        return _TeacherDistribution(
            logits_NV, hidden_ND, head_VD, log_normalizer_N, stop_token_ids=self.stop_token_ids
        )

    def _scale_logits(self, logits_NV: jax.Array) -> jax.Array:
        return logits_NV[:, : self.vocab_size] / self.temperature

    def _scan_chunks(
        self, function: Callable[[Gather, jax.Array], tuple[PyTree, PyTree]], weight_BT: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """Call `function(gather, weights)` on as many chunks as the targets fill.

        Its first result, values for each target, is laid out by position (0 where there is no
        target). Its second is summed over the chunks.
        """
        weight_M, position_count = weight_BT.ravel(), weight_BT.size
        size = min(self.chunk_size, position_count)
        chunk_count = ceil_div(position_count, size)
        order = jnp.flatnonzero(weight_M, size=chunk_count * size, fill_value=position_count)
        order = order.reshape(chunk_count, size)

        def run_chunk(index_N: jax.Array) -> tuple[PyTree, PyTree]:
            # Padding repeats a real target at weight 0, since arbitrary inputs could give NaN.
            is_real_N = index_N < position_count
            source_N = jnp.where(is_real_N, index_N, index_N[0])
            weight_N = jnp.where(is_real_N, weight_M[source_N], 0)
            return function(lambda x_BT: jax.lax.collapse(x_BT, 0, 2)[source_N], weight_N)

        def add_chunk(chunk_index: jax.Array, carry: PyTree) -> PyTree:
            outputs, totals = carry
            index_N = order[chunk_index]
            output, sums = run_chunk(index_N)
            outputs = jax.tree.map(lambda x, y: x.at[index_N].set(y, mode="drop"), outputs, output)
            return outputs, jax.tree.map(jnp.add, totals, sums)

        output, sums = jax.eval_shape(run_chunk, order[0])
        initial_carry = (
            jax.tree.map(lambda x: jnp.zeros((position_count, *x.shape[1:]), x.dtype), output),
            jax.tree.map(jnp.zeros_like, sums),
        )
        used_chunk_count = ceil_div(jnp.count_nonzero(weight_M), size)
        outputs, totals = jax.lax.fori_loop(0, used_chunk_count, add_chunk, initial_carry)
        return jax.tree.map(lambda x: x.reshape(*weight_BT.shape, *x.shape[1:]), outputs), totals


def _compute_logits(hidden_ND: jax.Array, head_VD: jax.Array) -> jax.Array:
    return jnp.einsum("nd,vd->nv", hidden_ND, head_VD, preferred_element_type=jnp.float32)


def _shard_by_position(
    function: Callable[[LossInputs], PyTree], inputs: LossInputs, out_specs: Any
) -> PyTree:
    teacher = TeacherStates(_BY_POSITION, _BY_POSITION, _REPLICATED) if inputs.teacher else None
    specs = LossInputs(_BY_POSITION, _REPLICATED, _BY_POSITION, teacher, _REPLICATED)
    inputs = inputs._replace(head_VD=inputs.head_VD.astype(inputs.hidden_BTD.dtype))
    return jax.shard_map(function, in_specs=(specs,), out_specs=out_specs, check_vma=False)(inputs)


def _compute_common_metrics(targets: Targets) -> dict[str, Any]:
    metrics: dict[str, Any] = {"nll": -targets.student.log_prob(targets.token_N)}
    if targets.optional_rollout:
        ratio_N = targets.ratio_N
        metrics |= {"ratio_mean": ratio_N, "ratio_spread": abs(ratio_N - 1), "dropped_fraction": 0}
    return metrics | (compute_pair_metrics(targets.pair) if targets.optional_pair else {})
