"""Compares the inference engine with forward passes over whole sequences."""

import dataclasses
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import strategies as st

from jaxdistill.config.common import ModelConfig
from jaxdistill.inference import DecodeWeights, InferenceEngine, Request, SamplingParams
from jaxdistill.inference.model_runner import ModelRunner
from jaxdistill.inference.scheduler_config import SchedulerConfig, round_up_to_bucket
from jaxdistill.kernels import paged_attention
from jaxdistill.kernels.attention import BLOCKWISE, FUSED
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.rope import RopeFrequencies
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.weights import get_named_weights, replace_weights
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.arithmetic import ceil_div
from jaxdistill.utils.errors import UserError
from tests.builders import compute_log_probs, make_mesh, make_tokenizer

KEY = jax.random.key(0)
VOCABULARY_SIZE, STOP_IDS = len(make_tokenizer()), (2, 0)
PARAMS = SamplingParams(VOCABULARY_SIZE, STOP_IDS)
CONFIG = SchedulerConfig(
    max_num_seqs=4, attention_group_size=2, page_size=4, max_prefill_tokens=64, num_decode_steps=3
)


def load_model(fixture_directory):
    mesh, config = (
        jax.sharding.get_mesh(),
        ModelConfig(model=str(fixture_directory / "rollout_model")),
    )
    return (
        ModelSpec.resolve("student", config, jnp.float32, ResolvedInputs())
        .with_mesh(mesh)
        .load(KEY)
    )


@pytest.fixture
def model(fixture_directory, mesh):
    return load_model(fixture_directory)


def create_engine(
    model, params=PARAMS, config=CONFIG, max_prompt_length=40, max_new_tokens=30, cache_gib=None
):
    mesh, workload = jax.sharding.get_mesh(), (999, max_prompt_length, max_new_tokens, cache_gib)
    config = config.fit_to_workload(model.config, mesh, jnp.float32, *workload)
    return InferenceEngine(params, config, jnp.float32)


def run_requests(requests, model, *arguments, **options):
    weights = DecodeWeights.from_model(model, jnp.float32)
    steps = create_engine(model, *arguments, **options).generate(weights, requests, KEY)
    return {completion[:2]: completion for completion in itertools.chain.from_iterable(steps)}


def get_tokens(completions):
    return {indices: list(completion.ids) for indices, completion in completions.items()}


def make_requests(count=12):
    """Prompts of 1 to 40 tokens, many with a shared prefix, with 1 to 6 samples."""
    rng = np.random.default_rng(0)
    prefix = rng.integers(3, VOCABULARY_SIZE, 40, np.int32)
    requests = [Request(0, prefix[:1], 30), Request(1, prefix, 1), Request(2, prefix, 30, range(6))]
    for index in range(3, count):
        ids = np.concatenate(
            [prefix[: rng.integers(20)], rng.permutation(prefix)[: index % 20 + 1]]
        )
        requests.append(Request(index, ids, int(rng.integers(1, 31)), range(rng.integers(1, 4))))
    return requests


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_log_probabilities_match_a_forward_pass(model, temperature):
    requests = make_requests()
    completions = run_requests(
        requests, model, dataclasses.replace(PARAMS, temperature=temperature)
    )
    assert_matches_forward_pass(model, requests, completions, temperature)
    assert {completion.ids[-1] for completion in completions.values()} > set(STOP_IDS)


@pytest.mark.parametrize(
    ("backend", "group_size"), [(BLOCKWISE, 2), (FUSED, 0)], ids=["blockwise", "fused"]
)
def test_local_layers_apply_the_sliding_window_to_the_cache(
    model, monkeypatch, backend, group_size
):
    window = {"window": 6, "local_layers": frozenset([0, 1])}
    window["local_rope_frequencies"] = RopeFrequencies((1, 0.3))
    model = replace_weights(
        Decoder(dataclasses.replace(model.config, **window)), get_named_weights(model)
    )
    monkeypatch.setattr(paged_attention, "select_backend", lambda *_: backend)
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 2)
    config = dataclasses.replace(
        CONFIG, max_num_seqs=2, attention_group_size=group_size, max_prefill_tokens=16 * 96
    )
    requests = make_requests(6)
    completions = run_requests(requests, model, PARAMS, config)
    assert_matches_forward_pass(model, requests, completions, 1.0)
    assert max(len(completion.ids) for completion in completions.values()) > 6 + CONFIG.page_size


def assert_matches_forward_pass(model, requests, completions, temperature):
    assert set(completions) == {
        (request.prompt_index, sample) for request in requests for sample in request.sample_indices
    }
    for index, _, ids, log_mu, _, finish_reason in completions.values():
        _, prompt, max_new_tokens, _ = requests[index]
        table = compute_log_probs(
            model, np.concatenate([prompt, ids]), VOCABULARY_SIZE, temperature
        )
        table[:, STOP_IDS] = scipy.special.logsumexp(table[:, STOP_IDS], axis=1, keepdims=True)
        expected = table[len(prompt) - 1 + np.arange(len(ids)), ids]
        np.testing.assert_allclose(log_mu, expected, atol=1e-4)
        assert not set(ids[:-1]) & set(STOP_IDS)
        assert len(ids) == max_new_tokens or (len(ids) < max_new_tokens and ids[-1] in STOP_IDS)
        assert finish_reason == ("stop" if ids[-1] in STOP_IDS else "length")


def test_completions_are_independent_of_batch_cache_size_and_mesh(
    model, fixture_directory, eight_devices
):
    requests = make_requests()
    batched = get_tokens(run_requests(requests, model))
    assert len({tuple(batched[2, sample]) for sample in range(6)}) == 6
    for request in requests:
        single = request._replace(sample_indices=request.sample_indices[-1:])
        assert get_tokens(run_requests([single], model)).items() < batched.items()
    gib_per_sequence = (
        create_engine(model).scheduler_config.cache_bytes / CONFIG.max_num_seqs / 2**30
    )
    assert get_tokens(run_requests(requests[::-1], model, cache_gib=gib_per_sequence)) == batched
    with pytest.raises(UserError, match="GiB of KV cache"):
        create_engine(model, cache_gib=0.9 * gib_per_sequence)
    eight_devices()
    with jax.set_mesh(make_mesh(data=2, fsdp=2, tensor=2)):
        assert get_tokens(run_requests(requests, load_model(fixture_directory))) == batched


def test_fused_paged_attention_gives_the_same_completions(model, monkeypatch):
    expected = run_requests(make_requests(5), model)
    monkeypatch.setattr(paged_attention, "select_backend", lambda *_: FUSED)
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 3)
    # A different attention_group_size forces a retrace.
    completions = run_requests(
        make_requests(5), model, PARAMS, dataclasses.replace(CONFIG, attention_group_size=0)
    )
    assert get_tokens(completions) == get_tokens(expected)
    for indices, completion in completions.items():
        np.testing.assert_allclose(completion.log_mu, expected[indices].log_mu, atol=1e-4)


def test_token_pairs_follow_the_model_distribution(model):
    prompt, count, vocabulary_size = np.array([5, 4, 3], np.int32), 6000, 6
    params = SamplingParams(vocabulary_size, stop_token_ids=(), temperature=3.0)
    config = dataclasses.replace(CONFIG, max_num_seqs=256, attention_group_size=256)
    completions = run_requests([Request(0, prompt, 2, range(count))], model, params, config, 3, 2)
    counts = np.bincount(
        [a * vocabulary_size + b for a, b in get_tokens(completions).values()], minlength=36
    )
    tables = [
        compute_log_probs(model, [*prompt, first], vocabulary_size, 3.0)
        for first in range(vocabulary_size)
    ]
    expected = np.exp([table[-2, first] + table[-1] for first, table in enumerate(tables)]).ravel()
    assert scipy.stats.chisquare(counts, count * expected / expected.sum()).pvalue > 0.01


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (None, 0.7), (12, 0.5), (900, 1e-9)])
def test_top_k_and_top_p_match_a_sort_based_reference(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 600).astype(np.float32)
    order = np.argsort(-logits)[:top_k]
    mass = scipy.special.softmax(np.float64(logits[order]) / 1.3)
    kept = order[mass.cumsum() - mass < top_p]
    expected = np.zeros(600)
    expected[kept] = mass[: len(kept)] / mass[: len(kept)].sum()
    sample_tokens, count = jax.jit(SamplingParams(600, (), 1.3, top_k, top_p).sample_tokens), 8000
    tokens, log_mu = sample_tokens(np.tile(logits, (count, 1)), jax.random.split(KEY, count))
    np.testing.assert_allclose(np.exp(log_mu), expected[tokens], rtol=1e-4)
    assert set(tokens.tolist()) == set(kept)
    counts = np.bincount(tokens, minlength=600)[kept]
    assert len(kept) == 1 or scipy.stats.chisquare(counts, count * expected[kept]).pvalue > 0.01


def record_calls(monkeypatch, name):
    calls, original = [], getattr(ModelRunner, name)

    def record_call(self, weights, cache, inputs, *rest):
        calls.append(inputs)
        return original(self, weights, cache, inputs, *rest)

    monkeypatch.setattr(ModelRunner, name, record_call)
    return calls


def test_batches_stay_full_with_one_prefill_per_prompt_and_few_shapes(model, monkeypatch):
    decode_batches, prefills = (
        record_calls(monkeypatch, "decode"),
        record_calls(monkeypatch, "prefill"),
    )
    requests = make_requests(100)[3:]
    completions = run_requests(requests, model)
    lengths = [len(completion.ids) for completion in completions.values()]
    min_calls = sum(ceil_div(n, CONFIG.num_decode_steps) for n in lengths) / CONFIG.max_num_seqs
    assert len(decode_batches) < min_calls + 30 / CONFIG.num_decode_steps
    slot_count = create_engine(model).scheduler_config.page_count * CONFIG.page_size
    write_count = sum((prefill.slot_mapping.slot_BW < slot_count).sum() for prefill in prefills)
    assert write_count == sum(len(request.ids) - 1 for request in requests)
    assert {batch.token_BT.size for batch in decode_batches} <= {1, 2, 4}
    assert {prefill.token_BT.size for prefill in prefills} <= {4, 8, 16, 32, 48, 64}


@pytest.mark.slow
def test_memory_is_bounded_with_2000_prompts_and_a_10000_token_completion(model):
    consumed = []

    def iterate_requests():
        for index in range(2000):
            consumed.append(index)
            yield Request(index, np.arange(3, 6 + index % 9), 4 if index else 10_000)

    config = SchedulerConfig(
        max_num_seqs=4,
        attention_group_size=1,
        page_size=256,
        max_prefill_tokens=256,
        num_decode_steps=16,
    )
    max_bytes, weights = 6 * 2**20, DecodeWeights.from_model(model, jnp.float32)
    engine = create_engine(
        model, SamplingParams(VOCABULARY_SIZE, ()), config, 12, 10_000, max_bytes / 2**30
    )
    initial_bytes, lengths = sum(array.nbytes for array in jax.live_arrays()), []
    for step, completions in enumerate(engine.generate(weights, iterate_requests(), KEY)):
        lengths += [len(completion.ids) for completion in completions]
        assert len(consumed) <= len(lengths) + config.max_num_seqs + 1
        if step % 100 == 0:
            assert sum(array.nbytes for array in jax.live_arrays()) - initial_bytes <= max_bytes
    assert sorted(lengths) == [4] * 1999 + [10_000]


@hypothesis.given(st.integers(1, 10**6))
def test_sizes_round_up_to_few_buckets(size):
    assert size <= round_up_to_bucket(size) < 2 * size
    assert round_up_to_bucket(size).bit_count() <= 2
