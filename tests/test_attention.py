"""Logits through the cache equal those of one uncached pass, however the tokens arrive."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv import Decoder, ModelConfig, RopeConfig, allocate, cache_layout
from jaxkv.attention import Queries, attend, attend_block, attend_cache
from jaxkv.cache import KVBlock
from jaxkv.decode import step
from jaxkv.ops.kv_addressing import to_buffer_order
from jaxkv.ops.kv_quantization import quantize
from jaxkv.runtime.backend import Backend
from tests.helpers import (
    GPT2_KIND,
    LONGROPE,
    STREAMING_BACKEND,
    compute_uncached_logits,
    create_random_tokens,
    create_random_variables,
    create_tiny_config,
)

step = jax.jit(step, static_argnums=0, donate_argnums=2)
BATCH_SIZE = 2  # as many as GQA's KV heads, where a wrong mask would broadcast without an error
CONFIGS = {
    "mha": create_tiny_config(**GPT2_KIND, num_kv_heads=4),
    "gqa": create_tiny_config(num_heads=6, head_dim=8),
    "mqa": create_tiny_config(num_kv_heads=1),
    "window": create_tiny_config(window=8, global_layers=[1], attention_softcap=3),
}


@functools.cache
def get_variables(config, seed):
    return create_random_variables(config, seed)


def compute_cached_logits(
    config, variables, texts, schedule, backend=STREAMING_BACKEND, max_kv_length=None, kv_dtype=None
):
    """Each sequence's logits. `schedule` has each step's width, and each sequence's committed count."""
    model = Decoder(config, backend)
    layout = cache_layout(config, len(texts), config.max_context, kv_dtype)
    cache = allocate(layout, model.backend).replace(max_kv_length=max_kv_length)
    logits = [[] for _ in texts]
    for width, counts in schedule:
        tokens = np.full((len(texts), width), 7, np.int32)  # padding, or a rejected draft
        for batch_index, count in enumerate(counts):
            tokens[batch_index, :count] = texts[batch_index][len(logits[batch_index]) :][:count]
        new, cache = step(model, variables, cache, tokens, np.int32(counts))
        assert np.isfinite(new).all()
        for batch_index, count in enumerate(counts):
            logits[batch_index].extend(np.asarray(new)[batch_index, :count])
    np.testing.assert_array_equal(cache.lengths, [len(sequence) for sequence in logits])
    return [np.reshape(sequence, (-1, config.vocab_size)) for sequence in logits]


def assert_cached_equals_uncached(config, schedule, seed=0, **options):
    variables, lengths = get_variables(config, seed), np.sum([counts for _, counts in schedule], 0)
    texts = [create_random_tokens(length, seed + batch_index) for batch_index, length in enumerate(lengths)]
    for text, logits in zip(
        texts, compute_cached_logits(config, variables, texts, schedule, **options), strict=True
    ):
        np.testing.assert_allclose(
            logits, compute_uncached_logits(config, variables, text), atol=1e-4, rtol=0
        )


@st.composite
def schedules(draw, capacity):
    """Steps of width 1 and 12, in which each sequence commits any part of its tokens, up to `capacity`."""
    schedule, free_slots = [], np.full(BATCH_SIZE, capacity)
    for width in draw(st.lists(st.sampled_from([12, 1]), min_size=3, max_size=24)):
        counts = np.minimum(free_slots, [width - draw(st.integers(0, width)) for _ in range(BATCH_SIZE)])
        schedule.append((width, counts.tolist()))
        free_slots -= counts
    return schedule


@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(schedule=schedules(64), seed=st.integers(0, 3))
def test_cached_equals_uncached(name, schedule, seed):
    assert_cached_equals_uncached(CONFIGS[name], schedule, seed)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(schedule=schedules(40), seed=st.integers(0, 3))
def test_each_platforms_default_backend_equals_uncached(platform, schedule, seed):
    assert_cached_equals_uncached(
        CONFIGS["window"], schedule, seed, backend=Backend(platform), max_kv_length=40
    )


@pytest.mark.parametrize("prompt", [6, 7, 8, 9, 20])
def test_a_ring_equals_a_banded_mask(prompt):
    chunks = [(12, [min(12, prompt - start), 1]) for start in range(0, prompt, 12)]
    assert_cached_equals_uncached(CONFIGS["window"], chunks + [(1, [1, 1])] * 20)


@pytest.mark.parametrize("whole", [False, True], ids=["in blocks", "whole when half full"])
@pytest.mark.slow
def test_long_sequences_equal_uncached_when_blocks_do_not_divide_the_capacity(whole, monkeypatch):
    if not whole:  # as for a paged or a quantized cache
        monkeypatch.setattr("jaxkv.config.cache_layout.CacheLayout.has_dtypes", lambda *_: False)
    config = create_tiny_config(
        max_context=1100, window=600 + whole, global_layers=[0]
    )  # each is traced anew
    assert_cached_equals_uncached(
        config, [(50, [50, 23])] * 10 + [(1, [1, 1])] * 100 + [(50, [50, 23])] * 9 + [(1, [1, 1])] * 50
    )


@pytest.mark.parametrize("second_row", [[3, 0], [2, 0]], ids=["page-major", "a shared page"])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("backend", [Backend("cpu"), STREAMING_BACKEND], ids=["default", "streaming"])
def test_a_cpu_attends_over_a_full_page_pool_as_numpy_does(backend, kv_dtype, second_row):
    rng, config = np.random.default_rng(0), create_tiny_config()
    layout = dataclasses.replace(cache_layout(config, 2, 32, kv_dtype), page_size=16, pages=5)
    table, lengths = np.int32([[2, 1], second_row]), np.int32([32, 20])
    layer = allocate(layout, backend).replace(page_table=table, lengths=lengths).get_layer(0)
    pool = rng.normal(size=(2, 5, config.num_kv_heads, 16, config.head_dim)).astype(np.float32)
    pool[:, 4] = np.nan  # a free page
    update = layer.create_update(*pool)
    layer = layer.replace(buffers={k: to_buffer_order(update[k], x) for k, x in layer.specs.items()})
    queries = rng.normal(size=(2, config.num_kv_heads, 2, 1, config.head_dim)).astype(np.float32)
    actual = jax.jit(lambda x: attend_cache(Queries(queries, lengths[:, None]), x, backend).normalize())(
        layer
    )
    keys, values = (np.array(quantize(x, kv_dtype).dequantize(np.float32)) for x in pool)
    for index, length in enumerate(lengths):
        k, v = (np.concatenate(x[table[index]], 1)[:, None, :length] for x in (keys, values))
        weights = np.exp(queries[index] @ k.mT)
        np.testing.assert_allclose(actual[index], weights / weights.sum(-1, keepdims=True) @ v, atol=1e-4)


@pytest.mark.parametrize("slot_count", [96, 100])
@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize("streams_matmuls", [False, True])
def test_a_bfloat16_cache_keeps_the_precision_of_float32_queries(streams_matmuls, kv_heads, slot_count):
    rng, backend = np.random.default_rng(0), Backend(streams_matmuls=streams_matmuls)
    queries = rng.normal(size=(2, kv_heads, 4 // kv_heads, 1, 32)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, kv_heads, slot_count, 32)).astype(jax.numpy.bfloat16)
    positions = np.tile(np.arange(slot_count), (2, 1))
    attended = jax.jit(
        lambda block: attend_block(Queries(queries, positions[:, -1:]), block, backend).normalize(),
        compiler_options=backend.compiler_options,
    )(KVBlock(quantize(keys, "bfloat16"), quantize(values, "bfloat16"), positions))
    weights = np.exp(np.einsum("bhgnd,bhsd->bhgns", queries, keys.astype(float)))
    expected = np.einsum("bhgns,bhsd->bhgnd", weights / weights.sum(-1, keepdims=True), values.astype(float))
    np.testing.assert_allclose(attended, expected, atol=1e-4)  # rounding to bfloat16 would err by 0.01


def test_a_quantized_cache_gives_the_same_logits_however_the_prompt_is_chunked():
    config, texts = CONFIGS["window"], [create_random_tokens(36, seed) for seed in range(BATCH_SIZE)]
    variables = get_variables(config, 0)
    chunked, singly = (
        np.array(compute_cached_logits(config, variables, texts, [(n, [n, n])] * (36 // n), kv_dtype="int8"))
        for n in (12, 1)
    )
    exact = np.array([compute_uncached_logits(config, variables, text) for text in texts])
    assert 1e-3 < np.abs(chunked - exact).mean() < 0.03
    assert np.abs(chunked - singly).mean() < 1e-4


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_blocked_causal_attention_has_the_outputs_and_gradients_of_unblocked(platform, monkeypatch):
    generator, positions = np.random.default_rng(0), np.arange(37)[None]
    arrays = [generator.normal(size=(2, 2, *shape, 37, 8)).astype(np.float32) for shape in ([3], [], [])]

    def attend_blocked(q, k, v):
        block = KVBlock(quantize(k, "float32"), quantize(v, "float32"), positions)
        return attend(Queries(q, positions, window=20), block, None, Backend(platform)).normalize()

    def attend_unblocked(q, k, v):
        distance = positions.T - positions
        weights = jax.nn.softmax(q @ k[:, :, None].mT, where=(distance >= 0) & (distance < 20))
        return weights @ v[:, :, None]

    monkeypatch.setattr(Backend, "max_block_scores", 12 * 37 * 10)
    (actual, backward), (expected, expected_backward) = (
        jax.vjp(f, *arrays) for f in (attend_blocked, attend_unblocked)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for gradient, expected_gradient in zip(backward(arrays[0]), expected_backward(arrays[0]), strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)
    assert not [x.shape for x in jax.tree.leaves(backward) if x.size >= 12 * 37 * 37]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_prefill_reads_a_long_cache_in_blocks(platform, monkeypatch):
    monkeypatch.setattr(Backend, "max_block_scores", 1)
    config = create_tiny_config(max_context=300, window=200, global_layers=[0])
    assert_cached_equals_uncached(config, [(50, [50, 23])] * 6, backend=Backend(platform))


def test_a_rotary_key_with_longrope_equals_uncached():
    config = create_tiny_config(
        num_kv_heads=4, kv_lora_rank=8, head_dim=16, rope_head_dim=8, rope=RopeConfig(**LONGROPE)
    )
    assert_cached_equals_uncached(config, [(1, [1])] * 3)


def test_a_change_to_one_layers_spec_reaches_the_cached_path():
    @dataclasses.dataclass(frozen=True)
    class ConfigWithoutRopeInLastLayer(ModelConfig):
        def get_layer_spec(self, index):
            spec = super().get_layer_spec(index)
            return dataclasses.replace(spec, rope=None) if index == 1 else spec

    original, tokens = create_tiny_config(), create_random_tokens(12)
    config, variables = ConfigWithoutRopeInLastLayer(**vars(original)), get_variables(original, 0)
    (logits,) = compute_cached_logits(config, variables, [tokens], [(12, [12])])
    np.testing.assert_allclose(logits, compute_uncached_logits(config, variables, tokens), atol=1e-4)
    assert np.abs(logits - compute_uncached_logits(original, variables, tokens)).max() > 0.1
