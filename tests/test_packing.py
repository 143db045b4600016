import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxdistill.data.packing import Packer, TokenSequence, select_packed_lengths


@st.composite
def step_examples(draw):
    """Examples with a shared prefix, each of sequences with a longer shared prefix."""
    token_lists = st.lists(st.integers(1, 3), max_size=8)
    shared_prefix = draw(token_lists)

    @st.composite
    def sequence(draw, prompt):
        ids = shared_prefix + prompt + draw(st.lists(st.integers(1, 3), min_size=2, max_size=17))
        middle = draw(st.lists(st.booleans(), min_size=len(ids) - 2, max_size=len(ids) - 2))
        is_response = np.array([False, *middle, True])
        is_response[: draw(st.integers(0, len(ids) - 1))] = False
        return TokenSequence(np.array(ids), is_response)

    examples = token_lists.flatmap(
        lambda prompt: st.lists(sequence(prompt), min_size=1, max_size=4)
    )
    return draw(st.lists(examples, min_size=1, max_size=8))


def list_visible_slots(positions, slot):
    """Return the slots that `slot` attends to: the nearest earlier one at each lower position."""
    visible = [slot]
    for earlier in range(slot - 1, -1, -1):
        if positions[earlier] == positions[visible[-1]] - 1:
            visible.append(earlier)
    return visible[::-1]


@hypothesis.given(step_examples(), st.integers(1, 3), st.integers(1, 2))
def test_every_loss_token_is_packed_once_with_exactly_its_own_context(examples, size, domain_count):
    domains = [str(index % domain_count) for index in range(len(examples))]
    batch = Packer(size, (8, 16, 32)).pack(examples, domains)
    sequences = [sequence for example in examples for sequence in example]
    sequence_domains = [
        domain for domain, example in zip(domains, examples, strict=True) for _ in example
    ]
    expected = [
        (index, list(ids[:position]), ids[position], sequence_domains[index])
        for index, (ids, is_response) in enumerate(sequences)
        for position in np.flatnonzero(is_response)
    ]
    actual = []
    for tokens, positions, next_tokens, weights, indices, *_, domain, _ in batch.microbatches:
        assert weights.any()
        assert tokens.shape in [(size, 8), (size, 16), (size, 32)]
        for packed_index, slot in np.argwhere(weights):
            assert weights[packed_index, slot] == pytest.approx(1 / len(expected))
            context = tokens[packed_index, list_visible_slots(positions[packed_index], slot)]
            actual.append(
                (
                    indices[packed_index, slot],
                    list(context),
                    next_tokens[packed_index, slot],
                    domain,
                )
            )
    assert sorted(actual) == sorted(expected)
    assert batch[1:4] == (len(examples), sum(len(ids) for ids, _ in sequences), len(expected))


def make_example(length, first=0, prompt=1):
    ids = np.concatenate([np.ones(prompt - 1, int), np.full(length - prompt + 1, first)])
    return [TokenSequence(ids, np.arange(length) >= prompt)]


def list_shapes(packer, examples):
    return [microbatch.tokens_BT.shape for microbatch in packer.pack(examples).microbatches]


def test_packing_needs_fewer_sequences_than_greedy_packing():
    examples = [make_example(size + 1) for size in (5, 4, 3, 3, 3, 2)]
    assert list_shapes(Packer(1, (10,)), examples) == [(1, 10), (1, 10)]


def test_last_microbatch_uses_the_shortest_sufficient_length():
    assert list_shapes(Packer(2, (8, 16, 32)), [make_example(9)] * 11) == [(2, 32), (2, 16)]


def test_shared_system_prompt_is_stored_once_per_packed_sequence():
    examples = [make_example(24, first, prompt=21) for first in range(2, 6)]
    assert list_shapes(Packer(1, (32,)), examples) == [(1, 32)]


def test_prompt_is_stored_once_per_packed_sequence_for_all_rollouts():
    def make_rollouts(token, count):
        return [TokenSequence(np.full(14, token), np.arange(14) >= 11)] * count

    assert list_shapes(Packer(1, (44,)), [make_rollouts(1, 4), make_rollouts(2, 4)]) == [(1, 44)]
    assert list_shapes(Packer(1, (22,)), [make_rollouts(1, 8)]) == [(1, 22), (1, 22)]


def test_large_steps_compile_one_shape_and_small_ones_several():
    assert select_packed_lengths(1_000_000, 4, 1000, unit=128) == (1024,)
    assert select_packed_lengths(np.inf, 4, 1000, unit=128) == (1024,)
    assert select_packed_lengths(3000, 1, 1024, unit=32) == tuple(range(128, 1025, 128))
