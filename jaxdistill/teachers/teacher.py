"""A teacher model, which computes in the dtype that its weights are loaded in."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from jaxdistill.data.packing import Microbatch
from jaxdistill.distributed import hosts
from jaxdistill.distributed.sharding import get_activation_spec, to_devices
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.flops import count_forward_flops
from jaxdistill.objectives.chunked_loss import ChunkedLossHead, TeacherStates
from jaxdistill.teachers.cache_lookup import CacheLookup
from jaxdistill.teachers.cache_store import CacheStore
from jaxdistill.teachers.prompt_substitution import PromptSubstitution, SubstitutedBatch


class _LazyWeights[T]:
    """Weights that load on first use. With `offload`, they stay in host memory between uses."""

    def __init__(self, load: Callable[[], T], offload: bool):
        self.load = functools.cache(
            lambda: _move_weights(load(), "pinned_host") if offload else load()
        )
        self.on_devices: T | None = None

    def fetch_to_devices(self) -> T:
        if self.on_devices is None:
            self.on_devices = _move_weights(self.load(), "device")
        return self.on_devices

    def unload(self) -> None:
        self.on_devices = None
        self.load.cache_clear()


def _move_weights[T](weights: T, memory_kind: str) -> T:
    shardings = jax.tree.map(lambda weight: weight.sharding.with_memory_kind(memory_kind), weights)
    return jax.device_put(weights, shardings)


class Teacher:
    """If `store` exists already, only the LM head is loaded until the first cache miss."""

    def __init__(
        self,
        load_model: Callable[[], Decoder],
        store: CacheStore | None = None,
        substitution: PromptSubstitution | None = None,
        load_head: Callable[[], jax.Array] | None = None,
        offload: bool = False,
    ):
        self.flops = 0.0  # of all forward passes so far
        self._store, self._substitution, self._offload = store, substitution, offload
        self._model = _LazyWeights(load_model, offload)
        self._lm_head = _LazyWeights(load_head or (lambda: load_model().head_VD), offload)
        if not (store and hosts.all_reduce_and(store.exists())):
            jax.block_until_ready(self._model.load())

    def offload_weights(self) -> None:
        if self._offload:
            self._model.on_devices = self._lm_head.on_devices = None

    @contextlib.contextmanager
    def provide_states(
        self, host_batch: Microbatch, batch: Microbatch, head: ChunkedLossHead, normalize: bool
    ) -> Iterator[TeacherStates]:
        """New states are cached after the block, so that the devices do not wait for the write."""
        if self._store is None or host_batch.log_mu_BT is not None:  # rollouts never repeat
            yield self._compute_states(host_batch, batch, head, normalize)
            return
        lookup = CacheLookup(self._store, host_batch)
        if lookup.is_hit_on_all_hosts():
            model = self._model.on_devices
            head_VD = self._lm_head.fetch_to_devices() if model is None else model.head_VD
            states = lookup.assemble_states(head_VD)
        else:
            self._lm_head.unload()
            default_head = dataclasses.replace(head, temperature=1.0, stop_token_ids=())
            states = lookup.fill_misses(self._compute_states(host_batch, batch, default_head, True))
        has_normalizer = normalize and head.temperature == 1
        yield states if has_normalizer else states._replace(log_normalizer_BT=None)
        lookup.write_misses()

    def _compute_states(
        self, host_batch: Microbatch, batch: Microbatch, head: ChunkedLossHead, normalize: bool
    ) -> TeacherStates:
        model = self._model.fetch_to_devices()
        inputs = to_devices(self._substitution(host_batch), "B") if self._substitution else None
        self.flops += count_forward_flops(model, host_batch.positions_BT, host_batch.weight_BT)
        outputs = _run_forward(model, head, batch, normalize, inputs)
        # JAX may label an output with another, equivalent spec, which would be compiled separately.
        hidden_BTD, log_normalizer_BT = jax.device_put(outputs, get_activation_spec("B"))
        # The LM head bypasses the jitted function, which would return a copy of it.
        return TeacherStates(hidden_BTD, log_normalizer_BT, model.head_VD)


@functools.partial(jax.jit, static_argnames=("head", "normalize"))
def _run_forward(
    teacher: Decoder,
    head: ChunkedLossHead,
    batch: Microbatch,
    normalize: bool,
    substituted: SubstitutedBatch | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    head_VD, log_normalizer_BT = teacher.head_VD, None
    if substituted is None:
        hidden_BTD = teacher(batch.tokens_BT, batch.positions_BT, head_VD.dtype)
    else:
        hidden_BUD = teacher(substituted.tokens_BU, substituted.positions_BU, head_VD.dtype)
        hidden_BTD = jnp.take_along_axis(hidden_BUD, substituted.slot_BT[..., None], axis=1)
    if normalize:
        log_normalizer_BT = head.compute_log_normalizers(hidden_BTD, head_VD, batch.weight_BT)
    # With the sharding of cached states, hits and misses share one compiled train step.
    sharding = get_activation_spec("B")
    return jax.lax.with_sharding_constraint((hidden_BTD, log_normalizer_BT), sharding)
