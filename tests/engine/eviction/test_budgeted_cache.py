"""A budgeted cache against an uncached pass that masks the evicted tokens."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import JaxkvError
from jaxkv.cache import allocate
from jaxkv.decode import step
from jaxkv.engine import cache_planner
from jaxkv.engine.engine_config import EngineConfig
from jaxkv.engine.prefix_cache import insert_prefix
from jaxkv.evaluation.api import compute_sequence_losses
from jaxkv.runtime.backend import Backend
from tests.engine.eviction.reference import compute_masked_logits, generate_masked
from tests.engine.test_conversation import TOKENIZER
from tests.helpers import (
    GPT2_KIND,
    create_random_tokens,
    create_tiny_config,
    create_tiny_lm,
    generate_uncached,
)

BUDGET = {"kv_budget": 16, "eviction": "random"}
GREEDY = {"temperature": 0, "max_new_tokens": 20}
KINDS = {
    "gqa": {},
    "learned-positions": GPT2_KIND | {"num_kv_heads": 4, "attention_softcap": 3},
    "ring-and-global": {"window": 8, "global_layers": (1,)},
    "long-window": {"window": 24},
    "shared": {"num_layers": 4, "kv_share": 2},
    "tied": {"tie_kv": True, "qk_norm": True},
    "mla": {"kv_lora_rank": 10, "rope_head_dim": 6, "num_kv_heads": 4},
    "latent": {"kv_lora_rank": 12, "latent_norm": False},
}


def mark_slow_except(names, *quick_names):
    return [pytest.param(name, marks=[] if name in quick_names else pytest.mark.slow) for name in names]


def compute_logits_after_prefix(lm, tokens, prompt_length, counts):
    """Feeds the tokens after a compressed prefix to sequence 1 of 2, `counts` at a time."""
    prefix, logits = lm.prefix(tokens[:prompt_length]), []
    lengths = np.array([prompt_length], np.int32)
    cache = allocate(lm.get_cache_layout(2, 64), lm.model.backend)
    cache = cache.replace(batch_indices=np.array([1], np.int32), lengths=lengths, prompt_lengths=lengths)
    cache = lm.functions(insert_prefix, cache, prefix.updates, lengths)
    for start, count in zip(np.cumsum([prompt_length, *counts]), counts, strict=False):
        chunk = np.array([[*tokens, *[0] * 20][start : start + 20]], np.int32)
        chunk_logits, cache = lm.functions(step, cache, chunk, np.array([count], np.int32))
        logits.extend(np.asarray(chunk_logits)[0, :count])
    return np.array(logits)


@pytest.mark.parametrize("kind", mark_slow_except(KINDS, "gqa"))
def test_logits_equal_a_pass_that_masks_evicted_tokens(kind):
    lm, tokens = create_tiny_lm(create_tiny_config(**KINDS[kind]), **BUDGET), create_random_tokens(60)
    expected = compute_masked_logits(lm, tokens, 30)[30:]
    np.testing.assert_allclose(
        compute_logits_after_prefix(lm, tokens, 30, [1, 20, 0, 9]), expected, atol=1e-4
    )
    assert np.abs(expected - lm.logits(tokens, use_cache=False)[30:]).max() > 0.1


@pytest.mark.slow
def test_blocks_of_queries_and_an_empty_prompt(monkeypatch):
    monkeypatch.setattr(Backend, "max_block_scores", 2000)
    lm, tokens = create_tiny_lm(create_tiny_config(mlp_size=40), **BUDGET), create_random_tokens(50)
    assert len({capacity for layer in lm.compressor.layers for capacity in layer.capacities}) > 1
    np.testing.assert_allclose(lm.logits(tokens), compute_masked_logits(lm, tokens, 0), atol=1e-4)


CASES = {
    "plain": ({}, {}),
    "lookup": ({}, {"draft": "lookup"}),
    "mla": ({}, {}),
    "gpu": ({}, {}),
    "tpu": ({"attention": "xla"}, {}),
    "mesh": ({"mesh": "data=2,model=4", "kv_budget": 32}, {}),
}


@pytest.mark.parametrize("case", mark_slow_except(CASES, "plain"))
def test_a_ragged_batch_generates_past_the_budget(case, monkeypatch):
    if case in ("gpu", "tpu"):
        monkeypatch.setenv("JAXKV_EMULATE", case)
    config = create_tiny_config(**KINDS.get(case, KINDS["ring-and-global"] if case == "tpu" else {}))
    options, settings = CASES[case]
    lm = create_tiny_lm(config, max_batch=2, **BUDGET | options)
    long_prompt = create_random_tokens(40)
    prompts = [long_prompt, long_prompt[:25], [7] * 14, [3], [5, 6] * 3, long_prompt]
    completions = lm.generate(prompts, **GREEDY | {"max_new_tokens": None, "max_length": 52}, **settings)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = compute_masked_logits(lm, prompt + completion.tokens, len(prompt) - 1)
        assert completion.tokens == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
    size = jaxkv.cache_size(config, batch=2, context=64, kv_budget=lm.options.kv_budget, mesh=lm.options.mesh)
    buffers = jax.tree.leaves(allocate(lm.get_cache_layout(2, 64), Backend(mesh=lm.model.backend.mesh)))
    assert sum(x.addressable_shards[0].data.nbytes for x in buffers) == size.device_bytes
    assert lm.stats.cache_bytes == size.allocated_bytes


@pytest.mark.slow
def test_quantization_is_that_of_the_full_cache():
    """With equal capacities, the queries before the first eviction see what they would in a full cache."""
    config, tokens = create_tiny_config(head_dim=16, qkv_bias=True), create_random_tokens(40)
    kv_dtype = "int4/int8"
    full = create_tiny_lm(config, kv_dtype=kv_dtype).logits(tokens)
    recent = create_tiny_lm(config, kv_dtype=kv_dtype, kv_budget=32, eviction="recent")
    np.testing.assert_allclose(recent.logits(tokens)[:32], full[:32], atol=1e-4)
    lm = recent.with_options(**BUDGET)
    errors = compute_logits_after_prefix(lm, tokens, 30, [10]) - compute_masked_logits(lm, tokens, 30)[30:]
    assert errors.std() < 2 * (full - lm.logits(tokens, use_cache=False)).std()


def test_a_request_within_the_budget_loses_nothing_in_any_batch():
    lm, short, long = create_tiny_lm(**BUDGET), create_random_tokens(6), create_random_tokens(30)
    first, second = lm.generate([short, long], temperature=0, max_new_tokens=10)
    assert first.tokens == generate_uncached(lm, short, 10)
    assert second.tokens == generate_masked(lm, long, 10) != generate_uncached(lm, long, 10)


def test_a_compressed_prefix_serves_many_questions():
    lm, context = create_tiny_lm(max_batch=2, **BUDGET), create_random_tokens(30)
    prefix, questions = lm.prefix(context), [[1, 2, 3], [4] * 12, []]
    completions = lm.generate([context + question for question in questions[:2]], prefix=prefix, **GREEDY)
    assert lm.stats.reused_tokens == 60
    for question, completion in zip(questions, completions, strict=False):
        assert completion.tokens == generate_masked(lm, context + question, 20, 30)
    for layer, heads in zip(lm.compressor.layers, prefix.kept_positions, strict=True):
        assert [len(positions) for positions in heads] == [min(30, x) for x in layer.capacities]
        assert all({0, 1, 2, 3, 29} <= set(positions) for positions in heads)
    # A prompt that differs earlier than at the prefix's last token is compressed on its own.
    other = [*context[:20], 9, 9]
    assert lm.generate(other, prefix=prefix, **GREEDY).tokens == generate_masked(lm, other, 20)


def test_a_compressed_chat_prefix_omits_the_generation_prompt():
    lm, messages = (
        create_tiny_lm(tokenizer=TOKENIZER, **BUDGET),
        [{"role": "user", "content": "Hello my dear"}],
    )
    assert TOKENIZER.decode(lm.prefix(messages * 2).tokens) == "uHello my dea." * 2


def test_scores_share_one_compressed_context():
    lm, contexts = create_tiny_lm(max_batch=2, **BUDGET), [create_random_tokens(30), [1, 2] * 9]
    pairs = [(contexts[index % 2], create_random_tokens(17 - index, index)) for index in range(5)]
    for (context, continuation), score in zip(pairs, lm.score(*zip(*pairs, strict=True)), strict=True):
        logits = compute_masked_logits(lm, context + continuation, len(context) - 1)[len(context) - 1 : -1]
        expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(logits)), continuation]
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
    assert lm.stats.reused_tokens == 2 * 29 + 17


@pytest.mark.slow
def test_a_conversation_equals_generate_before_and_after_the_budget():
    lm = create_tiny_lm(tokenizer=TOKENIZER, kv_budget=16, eviction="random")
    conversation = lm.conversation(temperature=0, max_new_tokens=6)
    for text in ("a", "b c d e", "d", "e"):
        reply = conversation.send(text)
        assert reply.tokens == lm.generate(conversation.messages[:-1], temperature=0, max_new_tokens=6).tokens
    assert len(lm.encode(conversation.messages[:1])) + 6 <= 16 < len(lm.encode(conversation.messages[:-3]))


def test_memory_follows_the_prompt_and_not_the_output(monkeypatch):
    device = dataclasses.replace(cache_planner.get_local_device(), memory=10**7)
    monkeypatch.setattr(cache_planner, "get_local_device", lambda: device)
    lm = create_tiny_lm(create_tiny_config(max_context=2**17), kv_budget=16, eviction="recent")
    assert EngineConfig(lm).plan_cache([100_000], max_prompt_length=3).context >= 100_000
    with pytest.raises(JaxkvError, match="out of memory"):
        lm.generate([[1], [1] * 100_000], max_new_tokens=1)


@pytest.mark.slow
def test_a_short_line_has_the_loss_of_a_full_cache():
    lm, tokens = create_tiny_lm(**BUDGET), np.array([create_random_tokens(40, seed) for seed in (0, 1)])
    short_loss, long_loss = compute_sequence_losses(lm, tokens, np.array([17, 40]))
    full_losses = compute_sequence_losses(lm.with_options(kv_budget=None), tokens, np.array([17, 40]))
    assert short_loss == pytest.approx(full_losses[0], abs=1e-3)
    assert long_loss != pytest.approx(full_losses[1], abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_budget": 7}, "kv_budget must be between 8"),
        ({"eviction": "recent"}, "eviction needs a kv_budget"),
        ({"kv_budget": 16, "eviction": "snapvk"}, "snapkv"),
        ({"kv_budget": 16, "page_size": 4}, "takes no page_size"),
        ({"kv_budget": 16, "mesh": "model=4"}, "at least 32 with 4 devices"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.random_model(create_tiny_config(), **options)


def test_a_draft_model_is_rejected():
    with pytest.raises(JaxkvError, match="draft model cannot be combined"):
        create_tiny_lm(**BUDGET).generate([1], draft=create_tiny_lm())
