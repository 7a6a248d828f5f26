"""The sampler against sorting in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.ops.sampling import Sampler, find_top_k_threshold, is_in_nucleus

SAMPLE_COUNT, VOCABULARY = 2000, 300
FOUR_IDS = [299, 0, 256, 17]  # in both blocks, and at their edges
FOUR = np.full(VOCABULARY, -np.inf)
FOUR[FOUR_IDS] = np.log([0.5, 0.3, 0.15, 0.05])
sample = jax.jit(Sampler.__call__)


def sample_tokens(logits, count=SAMPLE_COUNT, history=(1,), seed=0, position=None, **changes):
    """One token for each of `count` streams. A setting is one value, or one for each stream."""
    given = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1} | changes
    arrays = {k: np.full(count, v, np.int32 if k == "top_k" else np.float32) for k, v in given.items()}
    streams = np.uint32([[*divmod(seed, 2**32), index] for index in range(count)])
    tokens = np.tile(np.int32([*history, *[0] * (8 - len(history))]), (count, 1))
    lengths = np.full(count, position or len(history), np.int32)
    batch_logits = np.tile(np.float32(logits), (count, 1))
    return np.asarray(sample(Sampler(**arrays, stream=streams), batch_logits, tokens, lengths))


def compute_probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    result = np.zeros(len(logits))
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


def assert_sampled_from(tokens, expected):
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    standard_deviation = np.sqrt(len(tokens) * expected * (1 - expected))
    assert (np.abs(counts - len(tokens) * expected) <= 4.5 * standard_deviation + 3).all()


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        *(({"top_k": k}, 4) for k in (0, 4, 99, 2**31 - 1)),
        ({"top_k": 3}, 3),
        ({"top_p": 0.7}, 2),
        ({"min_p": 0.2}, 3),
        ({"top_k": 2, "top_p": 0.6}, 1),  # top-p counts within what top-k kept
        *(({name: value}, 1) for name, value in [("top_p", 1e-6), ("top_p", 0), ("top_k", 1), ("min_p", 1)]),
        *(({"temperature": value}, 1) for value in (0, 1e-6, 2e-38, 1e-42)),
    ],
    ids=str,
)
def test_filters_keep_the_right_tokens_in_proportion(changes, kept):
    tokens = sample_tokens(FOUR, **changes)
    assert set(tokens) == set(FOUR_IDS[:kept])
    assert_sampled_from(tokens, compute_probabilities(FOUR, top_k=kept))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 99),
    temperature=st.floats(0.3, 2),
    top_k=st.sampled_from([0, 2, 10, 299]),
    top_p=st.sampled_from([0.3, 0.9, 1]),
    min_p=st.sampled_from([0, 0.1]),
)
def test_any_mix_of_filters_equals_sorting(seed, **changes):
    logits = np.random.default_rng(seed).normal(0, 3, VOCABULARY)
    assert_sampled_from(sample_tokens(logits, seed=seed, **changes), compute_probabilities(logits, **changes))


def test_large_nearly_flat_vocabularies_are_filtered_exactly():
    logits = np.random.default_rng(0).permutation(np.linspace(-0.1, 0, 50_000))
    weights, ranked = np.exp(logits).astype(np.float32)[None], np.argsort(-logits)
    threshold = np.asarray(jax.jit(find_top_k_threshold)(weights, np.int32([5000])))
    np.testing.assert_array_equal(weights[0] >= threshold, compute_probabilities(logits, top_k=5000) > 0)
    size = np.count_nonzero(compute_probabilities(logits, top_p=0.95))
    edge = weights[0, ranked[[0, size - 1, size, -1]]]
    inside = jax.jit(is_in_nucleus)(weights, edge, np.float32([0.95 * np.exp(logits).sum()]))
    assert inside.tolist() == [True, True, False, False]

    ranks = np.argsort(ranked)[sample_tokens(logits, 128, top_k=[5000, 0] * 64, top_p=[1, 0.5] * 64)]
    assert 4500 < ranks[::2].max() < 5000
    assert 22_000 < ranks[1::2].max() < np.count_nonzero(compute_probabilities(logits, top_p=0.5))


@pytest.mark.parametrize("shift", [0, 5])  # negative logits are multiplied, and positive ones divided
def test_the_penalty_applies_once_to_each_token_seen(shift):
    logits, penalized = FOUR + shift, FOUR + shift
    penalized[[299, 256]] *= 1 / 1.3 if shift else 1.3
    # Token 0 pads the history, and has not been seen.
    assert_sampled_from(
        sample_tokens(logits, history=[299, 256, 299], repetition_penalty=1.3),
        compute_probabilities(penalized),
    )


def test_a_sequences_sample_ignores_the_other_sequences_settings():
    mixed = sample_tokens(FOUR, temperature=[1, 0] * 1000, top_p=[0.9, 0.1] * 1000, top_k=[0, 2] * 1000)
    np.testing.assert_array_equal(mixed[::2], sample_tokens(FOUR, top_p=0.9)[::2])
    assert set(mixed[1::2]) == {299}


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 2**32}, {"position": 2}], ids=str)
def test_seeds_and_positions_sample_independently(change):
    flat = np.zeros(VOCABULARY)
    assert (sample_tokens(flat) == sample_tokens(flat, **change)).mean() < 0.02


def test_the_sampler_ends_on_logits_that_are_not_finite():
    assert sample_tokens(np.full(VOCABULARY, np.nan), top_k=5, top_p=0.5).shape == (SAMPLE_COUNT,)


@pytest.mark.parametrize("unused", ["uses_penalty", "uses_truncation", "uses_sampling"])
def test_omitting_an_unused_feature_changes_no_token(unused):
    logits, ones = (
        np.random.default_rng(0).normal(size=(50, VOCABULARY)).astype(np.float32),
        np.ones(50, np.float32),
    )
    streams, lengths = np.uint32([[0, 7, index] for index in range(50)]), np.ones(50, np.int32)
    sampler = Sampler(ones * (unused != "uses_sampling"), 0 * lengths, ones, ones / 10, ones, streams)
    arguments = logits, np.ones((50, 4), np.int32), lengths
    np.testing.assert_array_equal(
        sample(sampler.replace(**{unused: False}), *arguments), sample(sampler, *arguments)
    )
