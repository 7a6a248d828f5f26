import jax
import numpy as np
import pytest

from jaxkv import LM, JaxkvError, Settings
from jaxkv.data.tokenizers import CharTokenizer
from tests.helpers import (
    compute_uncached_logits,
    create_bigram_lm,
    create_random_tokens,
    create_random_variables,
    create_scripted_lm,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
    interrupt_compiled_calls,
)

TOKENIZER = CharTokenizer("".join(map(chr, range(62, 123))))
PROMPTS = [create_random_tokens(length, length) for length in (1, 5, 17)]
GREEDY = {"temperature": 0, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def lm():
    return create_tiny_lm(tokenizer=TOKENIZER)


def get_tokens(completions):
    return [completion.tokens for completion in completions]


def test_logits_equal_the_uncached_pass(lm):
    expected = compute_uncached_logits(lm.config, lm.variables, PROMPTS[2])
    np.testing.assert_allclose(lm.logits(PROMPTS[2]), expected, atol=1e-5)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0, 0), (0,), (2,)])
def test_prompts_of_different_lengths_equal_the_uncached_model(lm, order):
    prompts = [PROMPTS[index] for index in order]
    assert get_tokens(lm.generate(prompts, **GREEDY)) == [generate_uncached(lm, p, 12) for p in prompts]


def test_continuous_batching_and_chunked_prefill_equal_the_uncached_model():
    lm = create_tiny_lm(max_batch=4)
    jobs = [
        (create_random_tokens(length, length), 1 + length % 11)
        for length in (3, 50, 1, 9, 34, 2, 17, 5, 1, 8)
    ]
    prompts = [{"prompt": prompt, "max_new_tokens": count} for prompt, count in jobs]
    assert get_tokens(lm.generate(prompts, temperature=0)) == [generate_uncached(lm, *job) for job in jobs]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.slow
def test_the_accelerators_paths_stay_exact_as_a_sequence_outgrows_max_kv_length(monkeypatch, platform):
    monkeypatch.setenv("JAXKV_EMULATE", platform)
    lm, prompts = create_tiny_lm(create_tiny_config(max_context=600)), [create_random_tokens(508), PROMPTS[1]]
    assert lm.model.backend.has_static_kv_length
    assert get_tokens(lm.generate(prompts, **GREEDY)) == [generate_uncached(lm, p, 12) for p in prompts]


def test_uncached_generation_samples_the_same_tokens(lm):
    settings = {"max_new_tokens": 12, "seed": 3, "top_p": 0.9, "repetition_penalty": 1.5}
    assert lm.generate(PROMPTS[2], use_cache=False, **settings) == lm.generate(PROMPTS[2], **settings)


def test_an_eos_inside_a_prompt_is_attended_to(lm):
    prompt = [5, 0, 0, 9]  # 0 pads, too
    completion = lm.generate([prompt] * 3, eos_ids=0, **GREEDY)[0]
    assert completion.tokens == generate_uncached(lm, prompt, len(completion.tokens))
    assert completion.tokens != generate_uncached(lm, [5, 9], len(completion.tokens))


def test_a_request_may_fill_the_cache_but_not_exceed_it():
    lm, prompt = create_tiny_lm(context=16), create_random_tokens(12)
    with pytest.raises(JaxkvError, match=r"12 tokens and 10 new tokens exceed the cache's capacity of 16"):
        lm.generate(prompt, max_new_tokens=10)
    assert lm.functions.compile_seconds == 0
    assert lm.generate(prompt, temperature=0, max_new_tokens=4).tokens == generate_uncached(lm, prompt, 4)


def test_without_max_new_tokens_generation_ends_at_the_models_limit(lm):
    completion = lm.generate(PROMPTS[1], temperature=0)
    assert (completion.tokens, completion.finish_reason) == (generate_uncached(lm, PROMPTS[1], 59), "length")


def test_no_new_tokens_is_a_valid_request(lm):
    completion = lm.generate("abc", max_new_tokens=0)
    assert (completion.text, completion.tokens, completion.finish_reason) == ("", [], "length")
    assert lm.generate([]) == []


def test_a_seed_repeats_a_run_and_each_prompt_has_its_own_random_stream(lm):
    first = lm.generate(["abc"] * 3, max_new_tokens=12)
    assert len({completion.text for completion in first}) == 3
    assert lm.generate(["abc"] * 3, max_new_tokens=12, seed=first[0].seed) == first
    assert lm.generate("abc", max_new_tokens=12, seed=first[0].seed) == first[0]
    assert lm.generate(["x", "abc", "longer"], max_new_tokens=12, seed=first[0].seed)[1] == first[1]
    assert lm.generate("abc", max_new_tokens=1).seed != first[0].seed


def test_a_list_of_seeds_equals_separate_calls(lm):
    seeds = [7, 2**64 - 1, 7]
    alone = [lm.generate("abc", max_new_tokens=12, seed=seed) for seed in seeds]
    assert lm.generate(["abc"] * 3, max_new_tokens=12, seed=seeds) == alone


def test_setting_values_and_lengths_within_a_bucket_compile_nothing(lm):
    compilations = []

    def record_compilation(event, seconds, **_):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    lm.generate("abc", **GREEDY)
    lm.generate("abc", max_new_tokens=2, top_k=3)
    lm.generate("abc", max_new_tokens=2, top_p=0.9, repetition_penalty=1.1)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        lm.generate("abcdefghi", max_new_tokens=30, seed=1, temperature=0.5, top_k=7)
        lm.generate("a", max_new_tokens=3, top_p=0.5, min_p=0.1, repetition_penalty=2, eos_ids=[1, 2, 3])
        "".join(lm.stream("ab", stop="x", temperature=0))
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def test_the_model_works_after_an_abandoned_stream_and_beside_a_live_one(lm):
    expected = TOKENIZER.decode(generate_uncached(lm, TOKENIZER.encode("abc"), 12))
    abandoned, live = lm.stream("xyz", **GREEDY), lm.stream("abc", **GREEDY)
    next(abandoned)
    first = next(live)
    assert lm.generate("abc", **GREEDY).text == expected
    assert first + "".join(live) == expected


def test_the_model_works_after_ctrl_c_with_its_cache_donated(lm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_compiled_calls(patch)
        lm.generate(PROMPTS[1], **GREEDY)
    assert lm.generate(PROMPTS[1], **GREEDY).tokens == generate_uncached(lm, PROMPTS[1], 12)


def test_float16_overflow_is_an_error_and_never_a_token():
    config = create_tiny_config(dtype="float16", num_layers=1)
    variables = create_random_variables(config)
    for name in ("value", "attention_norm"):
        variables["params"]["layer_0"][name] *= 1000
    with pytest.raises(JaxkvError, match="float16 overflowed"):
        LM(config, variables).generate([1], **GREEDY)


def test_weights_that_hold_nan_are_an_error(lm):
    damaged = create_tiny_lm()
    damaged.variables["params"]["head"] = damaged.variables["params"]["head"].at[60, 0].set(np.nan)
    for call in (damaged.logits, damaged.generate):
        with pytest.raises(JaxkvError, match="not finite"):
            call([1, 2])


def test_a_sequence_stops_on_any_eos_id():
    lm = create_scripted_lm(b"ab\1z", b"cde\10z", b"f\11z", b"zz", defaults=Settings(eos_ids=(1, 8, 9)))
    completions = [lm.generate(prompt, max_new_tokens=3) for prompt in "acfz"]
    assert [(c.text, bytes(c.tokens), c.finish_reason) for c in completions] == [
        ("b", b"b\1", "stop"),
        ("de", b"de\10", "stop"),
        ("", b"\11", "stop"),
        ("zzz", b"zzz", "length"),
    ]
    assert lm.generate("f", max_new_tokens=3, ignore_eos=True).text == "\tzz"


@pytest.mark.parametrize(
    ("script", "text"), [(b">ok END!", "ok "), (b">ok EN\0", "ok EN"), (">é日🙂\0".encode(), "é日🙂")]
)
def test_streamed_text_equals_generated_text(script, text):
    lm = create_scripted_lm(script, defaults=Settings(eos_ids=0, stop="END"))
    completion = lm.generate(">")
    assert (completion.text, completion.finish_reason) == (text, "stop")
    assert bytes(completion.tokens) == script[1:].removesuffix(b"!")
    assert "".join(lm.stream(">")) == text


def test_the_checkpoints_defaults_apply_until_overridden():
    lm = create_bigram_lm(np.tile(np.linspace(0, 1, 256), (256, 1)), defaults=Settings(top_k=2))
    assert set(lm.generate([0], seed=0).tokens) == {254, 255}
    assert len(set(lm.generate([0], seed=0, top_k=0).tokens)) > 40


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "the prompt is empty, and this model has no BOS token"),
        (["a", ""], {}, "prompt 2: the prompt is empty"),
        ([3, 61], {}, "token id 61 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        (np.int64([2**32 + 1]), {}, "out of range"),
        ([1.5], {}, "must be integers"),
        ([1, [2]], {}, "flat list"),
        *((prompt, {}, "a prompt is text") for prompt in (None, 5, b"abc", {"abc"}, {"text": "abc"})),
        ("a1", {}, "tokenizer lacks '1'"),
        ("\ud800", {}, "not valid UTF-8"),
        ("a", {"chat": True}, "no chat template"),
        ([{"role": "user"}], {}, "a chat message needs"),
        ("a" * 64, {}, "64 tokens and even one new token exceed the model's context limit of 64"),
        ("a", {"max_new_tokens": 64}, "exceed the model's context limit"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens must be between"),
        ("a", {"temperature": float("nan")}, "temperature must be between"),
        ("a", {"max_length": 1}, "max_length is 1"),
        ("a", {"suppress_tokens": [61]}, "suppress_tokens has id 61"),
        ("a", {"suppress_tokens": list(range(61))}, "no token to sample"),
        ("a", {"tools": [{}]}, "need chat messages"),
        ("a", {"top_p": 1.5}, "top_p must be between"),
        ("a", {"top_k": 0.5}, "top_k must be a whole number"),
        ("a", {"max_tokens": 5}, "did you mean 'max_new_tokens'"),
        (["a", "b"], {"seed": [1]}, "1 seeds were given for 2 prompts"),
    ],
)
def test_invalid_request_error_names_the_cause(lm, prompt, settings, message):
    with pytest.raises(JaxkvError, match=message):
        lm.generate(prompt, **settings)


def test_a_huge_prompt_is_rejected_without_tokenizing_all_of_it(lm, monkeypatch):
    lengths, encode = [], CharTokenizer.encode
    monkeypatch.setattr(
        CharTokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    for call in (lm.generate, lm.logits, lm.prefix):
        with pytest.raises(JaxkvError, match="50,000,000 characters exceeds the maximum length of 64"):
            call("a" * 50_000_000)
    assert max(lengths) < 10**6


def test_uncached_generation_needs_no_memory_for_a_cache():
    lm = create_tiny_lm(create_tiny_config(max_context=2**30), context=2**30)
    assert lm.generate([1], use_cache=False, **GREEDY).tokens == generate_uncached(create_tiny_lm(), [1], 12)


def test_logits_include_the_error_of_a_quantized_cache(lm, monkeypatch):
    monkeypatch.setattr("jaxkv.runtime.backend.Backend.prefill_shape", (16, 32))
    tokens = create_random_tokens(40)
    exact, quantized = lm.logits(tokens), lm.with_options(kv_dtype="int4")
    np.testing.assert_allclose(lm.logits(tokens, use_cache=True), exact, atol=1e-5)
    np.testing.assert_allclose(quantized.logits(tokens, use_cache=False), exact, atol=1e-5)
    assert 0.01 < np.abs(quantized.logits(tokens) - exact).mean() < 0.3


def test_min_new_tokens_and_suppress_tokens_exclude_tokens():
    lm = create_bigram_lm(
        np.tile(np.arange(256.0), (256, 1)), defaults=Settings(4, temperature=0, eos_ids=255)
    )
    prompts = [{"min_new_tokens": 2}, {"suppress_tokens": list(range(245, 256))}, {}]
    completions = lm.generate([{"prompt": [0], **settings} for settings in prompts])
    assert get_tokens(completions) == [[254, 254, 255], [244] * 4, [255]]


def test_a_default_length_shrinks_to_fit_and_an_explicit_one_overrides_it():
    lm = create_tiny_lm(defaults=Settings(max_new_tokens=2048))
    assert len(lm.generate([1]).tokens) == 63 and lm.stats.context_full
    assert len(lm.generate([1], max_length=5).tokens) == 4 and not lm.stats.context_full
    assert len(lm.generate([1], max_length=5, max_new_tokens=7).tokens) == 7
    assert len(lm.generate([{"prompt": [1], "max_length": 5}], max_new_tokens=7)[0].tokens) == 4


def test_a_checkpoints_max_length_only_shortens_the_default_length():
    lm = create_tiny_lm(defaults=Settings(max_length=5))
    assert [len(x.tokens) for x in lm.generate([[1], [1] * 5])] == [4, 59]


def test_a_text_is_rejected_as_a_list_of_prompts(lm):
    with pytest.raises(JaxkvError, match="takes a list"):
        lm.completions("hello")


def test_int8_weights_cannot_be_dequantized():
    with pytest.raises(JaxkvError, match="quantized while loading"):
        create_tiny_lm(weights="int8").with_options(weights=None)


def test_text_needs_a_tokenizer():
    lm = create_tiny_lm()
    for call in (lambda: lm.generate("a"), lambda: lm.stream([1]), lambda: lm.generate([1], stop="a")):
        with pytest.raises(JaxkvError, match="tokenizer"):
            call()
