"""`generate` with `logprobs` and `n`."""

import string

import jax
import numpy as np
import pytest

from jaxkv.config.generation import Settings
from jaxkv.data.tokenizers import CharTokenizer
from jaxkv.errors import JaxkvError
from tests.helpers import (
    compute_uncached_logits,
    create_bigram_lm,
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    run_engine,
)

TOKENIZER = CharTokenizer(string.ascii_letters + "123456789")


def assert_logprobs_match(lm, prompt, completion, top_count):
    logits = compute_uncached_logits(lm.config, lm.variables, [*prompt, *completion.tokens[:-1]])
    expected = np.asarray(jax.nn.log_softmax(logits))[len(prompt) - 1 :]
    assert [entry.token for entry in completion.logprobs] == completion.tokens
    for entry, logprobs in zip(completion.logprobs, expected, strict=True):
        assert list(entry.top) == np.argsort(-logprobs)[:top_count].tolist()
        actual = [entry.logprob, *entry.top.values()]
        np.testing.assert_allclose(actual, logprobs[[entry.token, *entry.top]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_speculative_logprobs_are_those_of_the_raw_logits(draft):
    lm, prompts = create_tiny_lm(create_tiny_config(max_context=256)), [[1, 2, 3] * 3, [4]]
    tables = [{"prompt": prompts[0], "logprobs": 0, "max_new_tokens": 9}, prompts[1]]
    # With three tokens to sample, prompt lookup finds matches. 150 tokens wrap the ring buffer.
    settings = {"temperature": 0.5, "suppress_tokens": [*range(3, 61)], "seed": 0, "max_new_tokens": 150}
    completions = lm.generate(tables, logprobs=3, draft=lm if draft == "model" else draft, **settings)
    assert lm.stats.accepted_draft_tokens > 0
    for prompt, completion, top_count in zip(prompts, completions, (0, 3), strict=True):
        assert_logprobs_match(lm, prompt, completion, top_count)


def test_logprobs_end_at_a_stop_string_and_change_no_token():
    lm, settings = create_tiny_lm(tokenizer=TOKENIZER), {"temperature": 0, "max_new_tokens": 20}
    plain = lm.generate("Hello", **settings)
    stopped = lm.generate("Hello", logprobs=2, stop=plain.text[4:7], **settings)
    assert plain.logprobs is None
    assert stopped.tokens == plain.tokens[:7]
    assert_logprobs_match(lm, TOKENIZER.encode("Hello"), stopped, 2)


def test_logprobs_survive_a_retry():
    lm = create_tiny_lm()
    engine = lm.engine(max_batch=1, context=64)
    request_id = engine.add_request([1, 2], logprobs=2, temperature=0, max_new_tokens=8)
    (output,) = engine.step()
    assert len(output.completion.tokens) == 1
    cache = engine.runner.cache
    engine.runner.cache = cache.replace(layers=jax.tree.map(lambda x: x * np.nan, cache.layers))
    completion = run_engine(engine)[request_id]
    assert (completion.finish_reason, len(completion.tokens)) == ("length", 8)
    assert_logprobs_match(lm, [1, 2], completion, 2)


@pytest.mark.slow
def test_requests_with_and_without_logprobs_share_an_engine():
    lm, top_counts = create_tiny_lm(), [None, 100, 1]
    engine = lm.engine(max_batch=4, context=64)
    for token, top_count in enumerate(top_counts):
        engine.add_request([token], logprobs=top_count, temperature=0, max_new_tokens=12)
        engine.step(max_seconds=0)
    completions = run_engine(engine)
    assert completions.pop(0).logprobs is None
    for token in (1, 2):
        assert_logprobs_match(lm, [token], completions[token], top_counts[token])


@pytest.mark.parametrize("changes", [{}, {"window": 8, "global_layers": [1]}], ids=["contiguous", "ring"])
@pytest.mark.slow
def test_samples_share_one_prefill_and_do_not_depend_on_n(changes):
    lm = create_tiny_lm(create_tiny_config(**changes), max_batch=2)
    prompts, settings = [create_random_tokens(25, seed) for seed in (1, 2)], {"seed": 3, "max_new_tokens": 12}
    samples = lm.generate([prompts[0], {"prompt": prompts[1], "n": 3}], n=5, **settings)
    assert lm.stats.prefill_tokens == 2 * 24
    assert [x.prompt_index for x in samples] == [0] * 5 + [1] * 3
    assert len({tuple(x.tokens) for x in samples}) == 8
    assert lm.generate(prompts, **settings) == [samples[0], samples[5]]
    assert lm.generate(prompts[0], n=4, **settings) == samples[:4]
    assert lm.generate({"prompt": prompts[0], "n": 2}, **settings) == samples[:2]


def test_samples_follow_the_distribution_independently():
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    lm = create_bigram_lm(np.tile(np.log(probabilities), (4, 1)))
    tokens = np.array([x.tokens for x in lm.generate([[0], [0]], n=40, seed=0, max_new_tokens=60)])
    np.testing.assert_allclose(np.bincount(tokens.ravel()) / tokens.size, probabilities, atol=0.03)
    for offset in (1, 40):  # the next sample of a prompt, and the same sample of the next prompt
        assert (tokens[offset:] == tokens[:-offset]).mean() == pytest.approx(
            probabilities @ probabilities, abs=0.04
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.stream("a", n=2), "n=2 needs generate"),
        (lambda lm: lm.stream("a", logprobs=0), "for logprobs, use generate"),
        (lambda lm: lm.conversation(n=2).send("a"), "n=2 needs generate"),
        (lambda lm: lm.engine(1).add_request("a", n=2), "n=2 needs generate"),
        (lambda lm: lm.generate("a", n=0), "n must be between 1 and 65,536"),
        (lambda lm: lm.generate("a", logprobs=True), "logprobs must be a whole number"),
        (lambda lm: lm.generate(["a", {"prompt": "b", "logprobs": 257}]), "prompt 2: logprobs must be"),
        (lambda lm: Settings().with_changes({"n": 2}), "unknown generation setting 'n'"),
    ],
)
def test_unsupported_uses_are_rejected_by_name(call, message):
    with pytest.raises(JaxkvError, match=message):
        call(create_tiny_lm(tokenizer=TOKENIZER))
