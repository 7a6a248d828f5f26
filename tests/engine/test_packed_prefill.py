import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.engine import model_runner
from jaxkv.engine.packed_prefill import ROW_SIZE, pack_rows, plan_row_count
from jaxkv.runtime.backend import Backend
from tests.helpers import compute_uncached_logits, create_random_tokens, create_tiny_config, create_tiny_lm

CONFIG = create_tiny_config(max_context=320)
# One prompt has a whole chunk, two share a prefix, and the last joins a running batch.
PROMPTS = [create_random_tokens(n, seed) for seed, n in enumerate((300, 70, 2, 35))]
PROMPTS += [PROMPTS[1][:50] + PROMPTS[3], create_random_tokens(17, 9)]


def generate_logprobs(lm):
    completions = lm.generate(PROMPTS, temperature=0, max_new_tokens=3, logprobs=0)
    return [x.tokens for x in completions], [[entry.logprob for entry in x.logprobs] for x in completions]


@pytest.fixture
def packed_steps(monkeypatch):
    steps = []
    monkeypatch.setattr(model_runner, "pack_rows", lambda *x: steps.append(pack_rows(*x)) or steps[-1])
    return steps


@pytest.mark.parametrize(
    ("config", "options"),
    [(CONFIG, {}), pytest.param(CONFIG.replace(kv_share=2), {"page_size": 8}, marks=pytest.mark.slow)],
    ids=["contiguous", "paged"],
)
def test_packed_prompts_give_the_logprobs_of_the_uncached_model(packed_steps, config, options):
    lm = create_tiny_lm(config, max_batch=5, **options)
    for prompt, tokens, logprobs in zip(PROMPTS, *generate_logprobs(lm), strict=True):
        logits = compute_uncached_logits(config, lm.variables, prompt + tokens)[len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == tokens
        np.testing.assert_allclose(logprobs, logits.max(-1) - np.logaddexp.reduce(logits, -1), atol=1e-4)
    assert any(len(set(indices[starts < ends])) > 1 for indices, starts, ends, _ in packed_steps)


@pytest.mark.slow
def test_packing_does_not_change_a_quantized_cache(packed_steps, monkeypatch):
    lm = create_tiny_lm(CONFIG, kv_dtype="int8")
    tokens, logprobs = generate_logprobs(lm)
    assert packed_steps
    monkeypatch.setattr(model_runner, "can_pack", lambda *_: False)
    expected_tokens, expected_logprobs = generate_logprobs(lm)
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=2e-3)  # a few values may round differently


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 255), min_size=1, max_size=40), st.integers(1, 32))
def test_steps_cover_every_position_once_and_in_order(lengths, row_count):
    cached = [0] * len(lengths)
    while cached != lengths:
        spans = dict(enumerate(map(range, cached, lengths)))
        rows = [row for row in zip(*pack_rows(spans, row_count)[:3], strict=True) if row[1] < row[2]]
        assert rows
        for index, start, end in rows:
            assert start == cached[index]
            cached[index] = min(start + ROW_SIZE, end)


@pytest.mark.parametrize(
    ("lengths", "chunk_size", "expected"),
    [
        ([89] * 6, 128, 36),
        ([89] * 12, 128, 36),
        ([69], 128, 5),
        ([127] * 8, 128, 0),
        ([1499], 256, 0),
        ([512], 256, 0),
    ],
)
def test_only_prompts_that_would_be_padded_are_packed(lengths, chunk_size, expected):
    assert plan_row_count(Backend("cpu"), lengths, chunk_size, len(lengths)) == expected


def test_a_short_first_prompt_does_not_set_the_step_size_for_a_longer_queue():
    assert plan_row_count(Backend("cpu"), [10, 150, 150], 256, batch_size=1) == 10
