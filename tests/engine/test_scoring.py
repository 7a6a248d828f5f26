"""`LM.score` against the log-softmax of one uncached pass."""

import jax
import numpy as np
import pytest

from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.engine.prompts import encode_pair
from jaxkv.errors import JaxkvError
from tests.helpers import (
    compute_uncached_logits,
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)


def assert_scores_match(lm, contexts, continuations, scores):
    for context, continuation, score in zip(contexts, continuations, scores, strict=True):
        logits = compute_uncached_logits(lm.config, lm.variables, [*context, *continuation[:-1]])
        logprobs = np.asarray(jax.nn.log_softmax(logits))[len(context) - 1 :]
        expected = logprobs[np.arange(len(continuation)), continuation]
        assert score.tokens == continuation
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
        assert score.logprob == pytest.approx(expected.sum(), abs=1e-3)
        assert score.token_is_greedy == (logprobs.argmax(-1) == continuation).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"mesh": {"data": 2, "model": 2}}],
    ids=["one_device", "mesh"],
)
def test_scores_equal_the_uncached_pass(options):
    lm = create_tiny_lm(**options)
    lengths = [(1, 1), (30, 5), (2, 40), (17, 1), (64, 1), (20, 45), (3, 2)]  # 65 tokens fill the cache
    contexts = [create_random_tokens(length, seed) for seed, (length, _) in enumerate(lengths)]
    continuations = [create_random_tokens(length, 9 + seed) for seed, (_, length) in enumerate(lengths)]
    assert_scores_match(lm, contexts, continuations, lm.score(contexts, continuations))


def test_a_pair_that_fills_the_page_pool_has_its_last_token_scored():
    lm, context, continuation = create_tiny_lm(page_size=4, pages=8), create_random_tokens(30), [1, 2, 3]
    assert_scores_match(lm, [context], [continuation], [lm.score(context, continuation)])


def test_only_the_greedy_continuation_is_greedy():
    lm, context = create_tiny_lm(), create_random_tokens(9)
    greedy = generate_uncached(lm, context, 4)
    scores = lm.score(context, [greedy, [*greedy[:3], (greedy[3] + 1) % 61]])
    assert [score.is_greedy for score in scores] == [True, False]
    assert scores[1].token_is_greedy == [True, True, True, False]


@pytest.mark.parametrize(
    ("window", "options", "platform"),
    # A GPU reads shared pages differently in a step of so few tokens.
    [(None, {}, "cpu"), (8, {}, "cpu"), (None, {"page_size": 8}, "gpu")],
    ids=["contiguous", "ring", "paged"],
)
@pytest.mark.slow
def test_interleaved_contexts_and_their_common_prefix_are_computed_once(
    monkeypatch, window, options, platform
):
    if platform != "cpu":
        monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm = create_tiny_lm(
        create_tiny_config(window=window, global_layers=[1] if window else []), max_batch=2, **options
    )
    common = create_random_tokens(20)
    contexts = [[*common, seed, *create_random_tokens(20, seed)] for seed in (1, 2, 3)] * 5
    continuations = [create_random_tokens(4, seed) for seed in range(15)]
    assert_scores_match(lm, contexts, continuations, lm.score(contexts, continuations))
    assert lm.stats.prefill_tokens == 20 + 3 * 20 + 15 * 4


def test_prefix_skips_its_prefill():
    lm, context, continuation = create_tiny_lm(), create_random_tokens(30), create_random_tokens(4, 1)
    score = lm.score(context, continuation, prefix=lm.prefix(context[:25]))
    assert_scores_match(lm, [context], [continuation], [score])
    assert (lm.stats.reused_tokens, lm.stats.prefill_tokens) == (25, 4 + 4)


@pytest.mark.slow
def test_a_quantized_cache_has_its_effect():
    tokens, lm = create_random_tokens(24), create_tiny_lm(kv_dtype="int4")
    quantized, exact = (
        np.asarray(jax.nn.log_softmax(logits))[np.arange(16, 23), tokens[17:]]
        for logits in (lm.logits(tokens), compute_uncached_logits(lm.config, lm.variables, tokens))
    )
    np.testing.assert_allclose(lm.score(tokens[:17], tokens[17:]).token_logprobs, quantized, atol=1e-4)
    assert np.abs(quantized - exact).max() > 0.01


def test_non_finite_logits_raise_and_do_not_affect_the_next_call():
    lm = create_tiny_lm()
    params = lm.variables["params"]
    params["embedding"] = params["embedding"].at[60].set(np.nan)
    with pytest.raises(JaxkvError, match="not finite"):
        lm.score([1] * 10 + [60] * 10, [1, 2, 3, 4])
    # This call reuses the buffers, in which NaN follows its tokens.
    assert_scores_match(lm, [[5, 6]], [[1, 2, 3, 4]], [lm.score([5, 6], [1, 2, 3, 4])])


class MergingTokenizer(CharTokenizer):
    """Encodes "ab" as the one token of "."."""

    def encode(self, text, special=True):
        return super().encode(text.replace("ab", "."), special)


@pytest.mark.parametrize(
    ("context", "continuation", "expected"),
    [
        ("a", " b", ([4, 0], [2, 1])),
        ("a  ", "b", ([4, 0], [2, 2, 1])),
        ("", "ba", ([4], [1, 0])),
        (" ", "b", ([4], [2, 1])),
        ("ba", "b a", ([4, 1, 0], [2, 0])),
        ([0], "b", ([0], [1])),
        ("a ", [1], ([4, 0, 2], [1])),
    ],
)
def test_pairs_are_split_as_in_lm_eval(context, continuation, expected):
    ids = encode_pair(context, continuation, MergingTokenizer("ab .", boundary=True), 5, 64)
    assert tuple(x.tolist() for x in ids) == expected


@pytest.mark.parametrize(
    ("contexts", "continuations", "options", "message"),
    [
        ("a", "", {}, "the continuation is empty"),
        ("a", "b", {}, "'b' adds no token"),
        ("a", None, {}, "a continuation is text or token ids"),
        ("a", [[1], [61]], {}, "pair 2: token id 61 is out of range"),
        ("a", [1.5], {}, "must be integers"),
        (["a", "b"], "a", {}, "needs a list of continuations"),
        (["a", "b"], ["a"], {}, "1 continuations were given for 2 contexts"),
        ([1] * 60, [1] * 6, {}, "60 tokens and a continuation of 6 exceed the model's context limit of 64"),
        ("a", "a", {"temperature": 0}, "unknown score option 'temperature'"),
        ("a", "a", {"prefix": "a"}, "prefix must come from"),
    ],
)
def test_invalid_input_is_rejected_before_any_work(contexts, continuations, options, message):
    lm = create_tiny_lm(tokenizer=MergingTokenizer("ab .", boundary=True))
    with pytest.raises(JaxkvError, match=message):
        lm.score(contexts, continuations, **options)
    assert lm.stats is None
