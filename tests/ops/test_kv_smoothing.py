"""Quantized caches through a whole model."""

import dataclasses

import numpy as np
import pytest

from jaxkv.cache import allocate
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.decode import step
from jaxkv.lm import LM
from jaxkv.ops.kv_smoothing import HeadStatistics, KVSmoother
from jaxkv.ops.rope import apply_rope
from tests.helpers import (
    GPT2_KIND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
    create_tiny_lm,
)

TOKENS = np.int32([create_random_tokens(40)])


def compute_cached_logits(lm, chunk):
    cache, parts = allocate(lm.get_cache_layout(1, 40)), []
    for start in range(0, 40, chunk):
        logits, cache = lm.functions(step, cache, TOKENS[:, start : start + chunk], np.int32([chunk]))
        parts.append(logits[0])
    return np.concatenate(parts)


def compute_rms(x):
    return np.sqrt(np.square(x).mean())


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("int8", 0.02), ("fp8", 0.1), ("int4", 0.25)])
@pytest.mark.slow
def test_a_large_key_bias_keeps_the_error_small(kv_dtype, tolerance):
    config = create_tiny_config(head_dim=32, qkv_bias=True, window=16, global_layers=[1])
    variables = create_random_variables(config)
    for layer in ("layer_0", "layer_1"):
        weights = variables["params"][layer]
        # One channel that RoPE rotates quickly, and one that it rotates slowly.
        weights["key_bias"] = weights["key_bias"].at[np.array([1, 32 + 15])].set(200)
    exact = compute_uncached_logits(config, variables, TOKENS[0])
    assert compute_rms(
        compute_cached_logits(LM(config, variables, kv_dtype=kv_dtype), 10) - exact
    ) < tolerance * compute_rms(exact)


@pytest.mark.parametrize(
    "changes",
    [GPT2_KIND, {"window": 16, "attention_softcap": 5.0, "rope": {"fraction": 0.5, "amplitude": 1.3}}],
    ids=["learned", "rope"],
)
@pytest.mark.slow
def test_smoothed_int8_is_close_with_every_kind_of_position(changes, monkeypatch):
    monkeypatch.setattr("jaxkv.engine.calibration._MAX_UNSMOOTHED_ERROR", 0)
    lm = create_tiny_lm(create_tiny_config(head_dim=24, **changes), kv_dtype="int8")
    exact = compute_uncached_logits(lm.config, lm.variables, TOKENS[0])
    assert 0 < compute_rms(compute_cached_logits(lm, 10) - exact) < 0.02 * compute_rms(exact)


@pytest.mark.slow
def test_chunking_does_not_change_a_quantized_result():
    lm = create_tiny_lm(create_tiny_config(window=16, global_layers=[1]), kv_dtype="int4")
    np.testing.assert_allclose(compute_cached_logits(lm, 1), compute_cached_logits(lm, 40), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16", "float16", "fp8", "int8/int4"])
def test_every_format_gives_the_same_tokens_with_every_addressing(kv_dtype):
    """One layer is a ring buffer and the other contiguous or paged, for prompts with a shared prefix."""
    config = create_tiny_config(window=8, global_layers=[1])
    prompts = [create_random_tokens(20), [*create_random_tokens(18), 1, 2, 3], [5]]
    lm = create_tiny_lm(config, kv_dtype=kv_dtype, max_batch=2)
    outputs = [out.tokens for out in lm.generate(prompts, temperature=0, max_new_tokens=12)]
    # The reference has no ring either: every position has a slot, and only the mask makes the window.
    layout = lm.get_cache_layout(1, 40)
    layout = dataclasses.replace(layout, layers=(layout.layers[1],) * 2)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = np.int32([np.pad(prompt + output, (0, 28 - len(prompt)))])
        logits, _ = lm.functions(step, allocate(layout), tokens, np.int32([40]))
        assert logits[0, len(prompt) - 1 :][:12].argmax(-1).tolist() == output
    mesh = {"model": 4} if kv_dtype in ("bfloat16", "int8/int4") else None
    paged = create_tiny_lm(config, kv_dtype=kv_dtype, max_batch=2, page_size=4, mesh=mesh)
    assert [out.tokens for out in paged.generate(prompts, temperature=0, max_new_tokens=12)] == outputs


@pytest.mark.parametrize("context", [20, 10**9], ids=["table", "direct"])
def test_mean_scores_at_any_positions_equal_those_of_rotated_means(context):
    generator, rope = np.random.default_rng(0), RopeConfig()
    statistics = HeadStatistics(*generator.normal(size=(3, 2, 8)).astype(np.float32))
    queries, positions = generator.normal(size=(2, 2, 3, 1, 8)), generator.integers(20, size=(2, 2, 6))
    scores = KVSmoother.create(statistics, rope, 2).gather_mean_scores(queries, positions, context)
    mean_keys = apply_rope(statistics.key_mean[:, None], positions, rope)
    np.testing.assert_allclose(scores, np.einsum("bhgnd,bhsd->bhgns", queries, mean_keys), atol=1e-4)
