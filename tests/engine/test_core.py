"""The engine's interface: arrivals, aborts, chunked prefill, failures and cache reuse."""

import jax
import numpy as np
import pytest

from jaxkv import JaxkvError
from jaxkv.engine import cache_pool
from tests.helpers import (
    create_random_tokens,
    create_scripted_lm,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
    interrupt_compiled_calls,
    run_engine,
)

GREEDY = {"temperature": 0, "max_new_tokens": 12}
NAN_TOKEN = 60


@pytest.fixture(scope="module")
def lm():
    return create_tiny_lm()


@pytest.mark.slow
def test_a_request_joins_the_running_ones_with_other_sampling_features(lm):
    sampling = {"seed": 3, "top_k": 5, "repetition_penalty": 1.2, "max_new_tokens": 12}
    engine = lm.engine(max_batch=2)
    first = engine.add_request([1, 2, 3], **GREEDY)
    engine.step(max_seconds=0)
    second = engine.add_request([4, 5], **sampling)
    assert [(x.request_id, len(x.completion.tokens)) for x in engine.step(0)] == [(first, 2), (second, 1)]
    completions = run_engine(engine)
    assert completions[first].tokens == generate_uncached(lm, [1, 2, 3], 12)
    assert completions[second] == lm.generate([4, 5], **sampling)
    assert engine.step() == []


def test_abort_frees_a_running_or_waiting_request(lm):
    engine = lm.engine(max_batch=1)
    running, waiting, last = (engine.add_request([token], **GREEDY) for token in (1, 2, 3))
    engine.step(max_seconds=0)
    aborted = engine.abort(running)
    assert (aborted.tokens, aborted.finish_reason) == (generate_uncached(lm, [1], 1), "abort")
    assert engine.abort(waiting).tokens == []
    assert engine.abort(running) is None
    assert {k: x.tokens for k, x in run_engine(engine).items()} == {last: generate_uncached(lm, [3], 12)}


def test_text_deltas_join_to_the_text():
    engine = create_scripted_lm(">é日 END!".encode()).engine(max_batch=1)
    engine.add_request(">", stop="END", max_new_tokens=20)
    outputs = [output for _ in range(20) for output in engine.step(max_seconds=0)]
    assert "".join(output.text_delta for output in outputs) == outputs[-1].completion.text == "é日 "


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("changes", [{}, {"window": 8, "global_layers": [1]}], ids=["contiguous", "ring"])
def test_a_long_prefill_does_not_stall_a_running_request(monkeypatch, platform, changes):
    if platform != "cpu":
        monkeypatch.setenv("JAXKV_EMULATE", platform)
    monkeypatch.setattr("jaxkv.runtime.backend.Backend.prefill_shape", (32, 64))
    lm, prompt = create_tiny_lm(create_tiny_config(max_context=256, **changes)), create_random_tokens(200)
    engine = lm.engine(max_batch=3)
    running = engine.add_request([1], temperature=0, max_new_tokens=40)
    engine.step(max_seconds=0)
    # The second prompt waits for the prefix that it shares with the first.
    prompts = {engine.add_request(x, **GREEDY): x for x in (prompt, [*prompt[:180], 1, 2])}
    for step_count in range(1, 6):
        (output,) = engine.step(max_seconds=10)
        assert (output.request_id, len(output.completion.tokens)) == (running, 1 + step_count)
        assert engine.stats.prefill_tokens == 32 * step_count
    completions = run_engine(engine)
    assert engine.stats.reused_tokens == 180
    assert completions.pop(running).tokens == generate_uncached(lm, [1], 40)
    assert {k: x.tokens for k, x in completions.items()} == {
        k: generate_uncached(lm, x, 12) for k, x in prompts.items()
    }


def create_damaged_model(**options):
    """A model whose activations are NaN from `NAN_TOKEN` on, which it never samples."""
    lm = create_tiny_lm(**options)
    params = lm.variables["params"]
    params["embedding"] = params["embedding"].at[NAN_TOKEN].set(np.nan)
    params["head"] = params["head"].at[NAN_TOKEN].set(0)
    return lm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "options", "use_cache"),
    [
        ("cpu", {}, True),
        ("cpu", {}, False),
        ("cpu", {"page_size": 4}, True),
        ("gpu", {"page_size": 4, "pages": 40}, True),
        ("tpu", {"page_size": 4, "pages": 400}, True),
    ],
)
def test_a_non_finite_sequence_fails_alone(monkeypatch, caplog, platform, options, use_cache):
    if platform != "cpu":
        monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm, prefix = create_damaged_model(max_batch=2, **options), create_random_tokens(20, vocab_size=NAN_TOKEN)
    # Valid prompts run beside a failing one, in the slots that it has filled, and from its cached prefix.
    prompts = [[*prefix, NAN_TOKEN, 1], [2], [*prefix, 3], [4, NAN_TOKEN, *prefix], [5], [6], [*prefix, 7]]
    for _ in range(2):  # the second call reuses the buffers
        completions = lm.generate(prompts, use_cache=use_cache, **GREEDY)
        assert [(x.finish_reason, x.tokens) for x in completions] == [
            ("error", []) if NAN_TOKEN in x else ("length", generate_uncached(lm, x, 12)) for x in prompts
        ]
    assert "prompt 4 failed: the model's logits are not finite" in caplog.text


def test_a_call_whose_requests_all_fail_raises():
    with pytest.raises(JaxkvError, match="not finite"):
        create_damaged_model().generate([[NAN_TOKEN], [1, NAN_TOKEN]])


def test_a_call_reuses_the_buffers_of_an_equal_layout_but_not_their_contents(monkeypatch):
    lm, prompt, batch_sizes = create_tiny_lm(), create_random_tokens(20), []
    allocate = cache_pool.allocate
    monkeypatch.setattr(cache_pool, "allocate", lambda *x: batch_sizes.append(x[0].batch) or allocate(*x))
    for prompts in ([create_random_tokens(40, 1)], [prompt], [prompt], [[1], prompt]):
        assert lm.generate(prompts, **GREEDY)[-1].tokens == generate_uncached(lm, prompts[-1], 12)
        assert lm.stats.reused_tokens == 0
    assert batch_sizes == [1, 2]


def test_a_large_cache_is_freed_after_the_call(monkeypatch):
    lm = create_tiny_lm()
    monkeypatch.setattr(cache_pool, "_MAX_IDLE_MEMORY_FRACTION", 0)
    lm.generate([1], **GREEDY)
    array_count = len(jax.live_arrays())
    monkeypatch.undo()
    lm.generate([1], **GREEDY)
    assert len(jax.live_arrays()) > array_count


def test_an_interrupted_engine_reports_that_it_is_unusable(lm, monkeypatch):
    engine = lm.engine(max_batch=1)
    engine.add_request([1, 2], **GREEDY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_compiled_calls(patch)
        engine.step()
    with pytest.raises(JaxkvError, match="interrupted"):
        engine.step()


def test_a_request_above_the_engines_context_is_rejected(lm):
    with pytest.raises(JaxkvError, match="exceed the cache's capacity of 20"):
        lm.engine(context=20).add_request([1], max_new_tokens=20)
    with pytest.raises(JaxkvError, match=r"context \(65\) exceeds"):
        lm.engine(context=65)
