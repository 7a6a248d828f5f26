"""Continuous batching and prefix caching: every result must equal that of the same prompt run alone."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.engine import cache_planner
from jaxkv.errors import JaxkvError
from tests.helpers import (
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
    run_engine,
)

pytestmark = pytest.mark.slow

PLAIN, WINDOWED = create_tiny_config(), create_tiny_config(window=8, global_layers=[1])
ADDRESSING_OPTIONS = {"contiguous": {}, "paged": {"page_size": 4, "pages": 24}}


@functools.cache
def get_model(config, addressing):
    return create_tiny_lm(config, max_batch=3, **ADDRESSING_OPTIONS[addressing])


def create_workload(seed, count):
    """Prompts that are unrelated, share a prefix, or repeat one, each with its own `max_new_tokens`."""
    generator = np.random.default_rng(seed)
    prefixes = [[], create_random_tokens(20, seed), create_random_tokens(31, seed + 1)]
    prompts = [
        (
            prefixes[generator.integers(3)]
            + create_random_tokens(generator.integers(14), generator.integers(99))
        )
        or [1]
        for _ in range(count)
    ]
    return [{"prompt": prompt, "max_new_tokens": int(generator.integers(18))} for prompt in prompts]


@pytest.mark.parametrize("addressing", ADDRESSING_OPTIONS)
@pytest.mark.parametrize("config", [PLAIN, WINDOWED], ids=["plain", "windowed"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), count=st.integers(3, 12))
def test_each_result_equals_the_uncached_one(config, addressing, seed, count):
    lm, requests = get_model(config, addressing), create_workload(seed, count)
    engine, generator, results = lm.engine(), np.random.default_rng(seed), {}
    for request in requests:  # some arrive together, and some while others run
        engine.add_request(**request, temperature=0)
        if generator.random() < 0.4:
            results |= {output.request_id: output.completion for output in engine.step(max_seconds=0)}
    results |= run_engine(engine)
    for index, request in enumerate(requests):
        assert results[index].tokens == generate_uncached(lm, request["prompt"], request["max_new_tokens"])
    if pages := engine.runner.pages:
        used_pages = pages.page_table[pages.page_table >= 0]
        np.testing.assert_array_equal(pages.ref_counts, np.bincount(used_pages, minlength=24))
        for batch_index in range(3):
            pages.release(batch_index)
        assert not pages.ref_counts.any()


@pytest.mark.parametrize("addressing", ADDRESSING_OPTIONS)
def test_a_sample_does_not_depend_on_the_other_requests(addressing):
    lm = get_model(PLAIN, addressing)
    requests = [
        request | {"seed": index, "temperature": 1 + index / 10, "top_k": index, "top_p": 0.95}
        for index, request in enumerate(create_workload(5, 9))
    ]
    together = [completion.tokens for completion in lm.generate(requests)]
    assert [completion.tokens for completion in lm.generate(requests[::-1])] == together[::-1]
    assert [get_model(PLAIN, "contiguous").generate([request])[0].tokens for request in requests] == together


@pytest.mark.parametrize("addressing", ADDRESSING_OPTIONS)
@pytest.mark.parametrize("config", [PLAIN, WINDOWED], ids=["plain", "windowed"])
def test_a_shared_prefix_is_computed_once(config, addressing):
    lm, prefix_tokens = get_model(config, addressing), create_random_tokens(30)
    prompts = [[*prefix_tokens, index, 5, 6] for index in range(8)]
    results = lm.generate(prompts, temperature=0, max_new_tokens=12)
    assert (lm.stats.prefill_tokens, lm.stats.reused_tokens) == (30 + 8 * 2, 7 * 30)
    assert [result.tokens for result in results] == [generate_uncached(lm, prompt, 12) for prompt in prompts]


def test_sequences_with_one_prefix_share_its_pages():
    lm = get_model(PLAIN, "paged")
    engine = lm.engine()
    for _ in range(3):
        engine.add_request(create_random_tokens(41), max_new_tokens=7)
    engine.step()
    # Three sequences of 12 pages each are running, in a pool of 24.
    assert sorted(filter(None, engine.runner.pages.ref_counts)) == [1] * 6 + [3] * 10


@pytest.mark.parametrize("addressing", ADDRESSING_OPTIONS)
def test_a_saved_prefix_outlives_a_wrapped_window_and_donation(addressing):
    lm, prefix_tokens = get_model(WINDOWED, addressing), create_random_tokens(20)
    prefix = lm.prefix(prefix_tokens)
    for shared, reused in [(5, 0), (19, 19), (20, 20), (20, 20)]:
        prompt = [*prefix_tokens[:shared], (prefix_tokens[shared % 20] + 1) % 61, 7, 9]
        result = lm.generate(prompt, prefix=prefix, temperature=0, max_new_tokens=12)
        assert result.tokens == generate_uncached(lm, prompt, 12)
        assert result.stats.reused_tokens == reused


@pytest.mark.parametrize("addressing", ADDRESSING_OPTIONS)
def test_a_ring_is_never_truncated_twice(addressing):
    lm = get_model(WINDOWED, addressing)
    for seed in range(5):
        prefix_tokens = create_random_tokens(20, seed)
        prompts = [[*prefix_tokens[:shared], (prefix_tokens[shared] + 1) % 61, 3] for shared in (19, 18)]
        results = lm.generate(prompts, prefix=lm.prefix(prefix_tokens), temperature=0, max_new_tokens=12)
        assert [result.tokens for result in results] == [generate_uncached(lm, p, 12) for p in prompts]


def test_a_prefix_saved_from_a_truncated_ring_is_not_truncated_again():
    lm = create_tiny_lm(create_tiny_config(window=4), max_batch=1)
    for seed in range(3):
        tokens, engine = create_random_tokens(30, seed), lm.engine()
        engine.add_request([1], max_new_tokens=3)
        engine.add_request(tokens, max_new_tokens=1)
        engine.step(max_seconds=0)
        # The first of these truncates the cached `tokens` to 29, and is then saved for the second.
        for last_token in (5, 6):
            engine.add_request([*tokens[:29], last_token], max_new_tokens=3)
        run_engine(engine)
        assert len(engine.scheduler.allocator.saved_prefix.tokens) == 29
        prompt = [*tokens[:28], (tokens[28] + 1) % 61]
        request_id = engine.add_request(prompt, temperature=0, max_new_tokens=8)
        assert run_engine(engine)[request_id].tokens == generate_uncached(lm, prompt, 8)


def test_another_models_prefix_is_rejected():
    with pytest.raises(JaxkvError, match="this model's"):
        get_model(PLAIN, "contiguous").generate(
            [1], prefix=get_model(WINDOWED, "contiguous").prefix(create_random_tokens(20))
        )


def test_a_request_larger_than_the_pool_is_rejected_at_once():
    lm = create_tiny_lm(page_size=4, pages=8)
    with pytest.raises(JaxkvError, match="30 tokens and 10 new tokens exceed the cache's capacity of 32"):
        lm.generate([[1], create_random_tokens(30)], max_new_tokens=10)
    assert len(lm.generate(create_random_tokens(30)).tokens) == 2  # the default max_new_tokens shrinks to fit


def test_many_requests_compile_nothing_and_keep_no_arrays():
    lm = get_model(PLAIN, "paged")
    lm.generate(create_workload(0, 200))
    arrays = len(jax.live_arrays())
    requests = [request | {"max_new_tokens": 2} for request in create_workload(1, 1000)]
    assert len(lm.generate(requests)) == 1000
    assert lm.stats.compile_seconds == 0
    assert len(jax.live_arrays()) <= arrays


def test_a_cache_that_cannot_fit_is_rejected_with_the_sizes_that_fit(monkeypatch):
    lm = create_tiny_lm(context=64)
    device = dataclasses.replace(cache_planner.get_local_device(), memory=lm.weight_bytes + 40_000)
    monkeypatch.setattr(cache_planner, "get_local_device", lambda: device)
    with pytest.raises(JaxkvError, match=r"out of memory.*\b4 sequences of 39 tokens, or 2 sequences of 64"):
        create_tiny_lm(context=64, max_batch=4).generate([[1]] * 4)
    # Without max_batch, the batch shrinks to fit.
    assert len(lm.generate([[1]] * 4, max_new_tokens=2)) == 4
    assert lm.stats.cache_slots == 64
