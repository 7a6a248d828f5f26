import functools

import jax
import numpy as np
import pytest

from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.engine.requests import create_requests
from jaxkv.engine.speculative import LOOKUP_DRAFT_LENGTH, look_up_draft, verify_draft
from jaxkv.errors import JaxkvError
from tests.helpers import (
    create_random_tokens,
    create_scripted_lm,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)

CONFIG = create_tiny_config(window=8, global_layers=[1])
PROMPTS = [create_random_tokens(6) * 3, create_random_tokens(5, 1)]


@functools.cache
def get_model(seed=0):
    return create_tiny_lm(CONFIG, seed=seed)


@pytest.mark.parametrize("is_correct", [True, False])
def test_draft_tokens_change_the_step_count_and_not_the_output(is_correct):
    lm, prompt = get_model(), create_random_tokens(6)
    expected = generate_uncached(lm, prompt, 30)
    # An EOS token in the middle of a draft, after the ring buffer has wrapped.
    end = next(i for i in range(10, 25) if expected[i] not in expected[:i] and i % 5 in (1, 2, 3))
    runner = lm.engine(max_batch=1).runner
    runner.load_request(0, *create_requests(lm, [prompt], {"temperature": 0, "eos_ids": expected[end]}))
    runner.prefill_chunk({0: 5}, runner.plan_prefill([5]))
    runner.start_decoding(0)
    cache, state, step_count = runner.cache, runner.state, 0
    while state.is_running[0]:
        draft = np.int32([expected[state.lengths[0] - 6 :][:4]])
        cache, state = lm.functions(verify_draft, cache, state, draft if is_correct else (draft + 1) % 61)
        step_count += 1
    assert state.tokens[0, 6 : state.lengths[0]].tolist() == expected[: end + 1]
    assert step_count == (end // 5 + 1 if is_correct else end + 1)


@pytest.mark.parametrize("draft", ["lookup", "same model", "other model"])
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 0.3}]
)
@pytest.mark.slow
def test_speculative_decoding_equals_plain_decoding(draft, sampling):
    lm, draft = get_model(), {"same model": get_model(), "other model": get_model(1)}.get(draft, draft)
    plain = lm.generate(PROMPTS, seed=3, max_new_tokens=40, **sampling)
    assert lm.generate(PROMPTS, seed=3, max_new_tokens=40, draft=draft, **sampling) == plain
    if draft is lm:  # every step accepts 4 draft tokens, and adds a fifth
        assert (lm.stats.accepted_draft_tokens, lm.stats.acceptance_rate) == (2 * 32, 1)


def test_lookup_accepts_every_draft_token_of_a_periodic_sequence():
    lm = create_scripted_lm(b"abcda")
    assert lm.generate("abcdabcd", max_new_tokens=24, draft="lookup").text == "abcd" * 6
    assert lm.stats.accepted_draft_tokens == 3 * LOOKUP_DRAFT_LENGTH
    assert "21 from drafts" in str(lm.stats)


@pytest.mark.slow
def test_speculative_samples_follow_the_models_distribution():
    lm, count = create_tiny_lm(CONFIG, max_batch=2), 600
    prompt = create_random_tokens(3) * 4
    sampled = [
        out.tokens[0] for out in lm.generate([prompt] * count, draft="lookup", seed=0, max_new_tokens=2)
    ]
    expected = count * np.asarray(jax.nn.softmax(lm.logits(prompt)[-1]))
    observed, common = np.bincount(sampled, minlength=61), expected >= 5
    chi_square = ((observed - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


def test_lookup_prefers_the_longest_repeat_and_continues_a_cycle():
    tokens = jax.numpy.array([1, 2, 3, 4, 50, 51, 9, 2, 3, 4, 60, 1, 2, 3, 4, 0, 0])
    draft, has_match = look_up_draft(tokens, 15)
    assert has_match
    assert draft[:3].tolist() == [50, 51, 9]
    assert not look_up_draft(tokens, 11)[1]
    assert look_up_draft(jax.numpy.array([7, 8] * 4), 7)[0].tolist() == ([8, 7] * 8)[:LOOKUP_DRAFT_LENGTH]


@pytest.mark.slow
@pytest.mark.parametrize("draft_vocab_size", [50, 70])
def test_a_draft_may_pad_the_vocabulary_differently(draft_vocab_size):
    tokenizer = CharTokenizer("".join(map(chr, range(65, 115))))
    lm, draft = (
        create_tiny_lm(CONFIG.replace(vocab_size=size), tokenizer) for size in (61, draft_vocab_size)
    )
    assert lm.generate("ABC", draft=draft, seed=0, max_new_tokens=40) == lm.generate(
        "ABC", seed=0, max_new_tokens=40
    )


def test_a_draft_with_another_vocabulary_is_rejected():
    with pytest.raises(JaxkvError, match="share a vocabulary"):
        get_model().generate([1], draft=create_tiny_lm(create_tiny_config(vocab_size=60)))
