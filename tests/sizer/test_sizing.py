import inspect
import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv import JaxkvError, ModelConfig, cache_size, device_fit, read_config
from jaxkv.cache import allocate
from jaxkv.config.cache_layout import cache_layout
from jaxkv.config.dtypes import BITS
from jaxkv.sizer import Device, SizingKwargs
from jaxkv.sizer.fit import MAX_CONTEXT
from jaxkv.sizer.sweep import list_sweep_variants, plot_sweep

DIMENSIONS_7B = {"layers": 32, "kv_heads": 32, "head_dim": 128, "context": 4096, "kv_dtype": "FP16"}
kv_dtypes = st.sampled_from([*BITS, "int8/int4", "float32/fp8"])


@st.composite
def configs(draw):
    kv_heads, layers = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    return ModelConfig(
        num_layers=layers,
        hidden_size=8,
        num_heads=2 * kv_heads,
        num_kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([5, 8, 64])),
        positions="learned",
        max_context=16,
        window=draw(st.sampled_from([None, 4])),
        global_layers=tuple(draw(st.sets(st.integers(0, layers - 1)))),
    )


@pytest.mark.parametrize(
    ("change", "kv_bytes"),
    [({}, 2_147_483_648), ({"batch": 4}, 2**33), ({"kv_dtype": "fp8"}, 2**30), ({"kv_heads": 8}, 2**29)],
)
def test_kv_bytes_of_7b_model(change, kv_bytes):
    assert cache_size(**DIMENSIONS_7B | change).kv_bytes == kv_bytes


def test_report_shows_formula():
    report = str(cache_size(**DIMENSIONS_7B))
    assert "2,147,483,648 bytes (2.15 GB, 2.00 GiB)" in report
    assert "1 sequence x 32 layers x 4,096 slots x 32 KV heads x 128 channels x 2 (K, V) x 2 B" in report
    assert re.search("Weights +unknown", report)


def test_repr_is_the_text_report():
    size = cache_size("gpt2")
    assert repr(size) == str(size) and repr(size).startswith("gpt2: 1 sequence of 1,024 tokens")


def test_sizing_kwargs_match_cache_size_parameters():
    parameters = inspect.signature(cache_size).parameters
    assert SizingKwargs.__optional_keys__ == parameters.keys() - {"config", "device"}


def test_microgpt_kv_value_count():
    assert cache_size("configs/microgpt.toml").kv_values == 512


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("smollm2-135m", 134_515_008),
        ("gpt2", 124_439_808),
        ("llama-2-7b", 6_738_415_616),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
        ("mistral-7b", 7_241_732_096),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3.5-0.8b", 752_393_024),
        ("gemma-3-1b", 999_885_952),
        ("pythia-160m", 162_322_944),
        ("opt-125m", 125_239_296 - 2 * 768),  # two position embeddings are never read
        ("olmo-1b", 1_176_764_416),
        ("olmo-2-1b", 1_484_916_736),
        ("olmo-3-7b", 7_298_011_136),
        ("smollm3-3b", 3_075_098_624),
        ("granite-3.3-2b", 2_533_539_840),
        ("ministral-8b", 8_019_808_256),
        ("ministral-3-3b", 3_429_006_336),
        ("phi-4-mini", 3_836_021_760),
        ("gemma-4-e2b", 4_628_569_379),
    ],
)
def test_presets_have_published_parameter_counts(preset, parameters):
    assert cache_size(preset, dtype="bf16").weight_bytes == 2 * parameters


@settings(max_examples=20, deadline=None, derandomize=True)
@given(configs(), st.integers(1, 2), st.sampled_from([3, 9]), kv_dtypes)
def test_allocated_bytes_match_allocation(config, batch, context, kv_dtype):
    cache = allocate(cache_layout(config, batch, context, kv_dtype))
    size = cache_size(config, batch=batch, context=context, kv_dtype=kv_dtype)
    assert size.allocated_bytes == sum(array.on_device_size_in_bytes() for array in jax.tree.leaves(cache))
    assert size.kv_bytes < size.allocated_bytes


@settings(max_examples=40, deadline=None, derandomize=True)
@given(configs(), st.integers(1, 5), st.integers(1, 50), kv_dtypes, st.integers(1, 400_000))
def test_longest_context_and_largest_batch_are_tight(config, batch, context, kv_dtype, memory):
    def fits(batch, context):
        size = cache_size(config, batch=batch, context=context, kv_dtype=kv_dtype)
        return size.allocated_bytes + size.weight_bytes <= memory

    fit = device_fit(config, memory, batch=batch, context=context, kv_dtype=kv_dtype)
    assert fit.fits == fits(batch, context)
    assert fit.longest_context == 0 or fits(batch, fit.longest_context)
    assert fit.longest_context == MAX_CONTEXT or not fits(batch, fit.longest_context + 1)
    assert fit.largest_batch == 0 or fits(fit.largest_batch, context)
    assert not fits(fit.largest_batch + 1, context)


def test_fit_message_lists_shapes_that_fit():
    fit = device_fit("llama-2-7b", "16GB", batch=2)
    assert str(fit) == (
        "the cache for 2 sequences of 4,096 tokens takes 4.29 GB and the weights 13.5 GB, and the device has "
        "16.0 GB; it can hold 2 sequences of 2,406 tokens, or 1 sequence of 4,096 tokens"
    )


def test_fits_is_none_for_unknown_weights():
    assert device_fit(None, "16GB", **DIMENSIONS_7B).fits is None
    assert device_fit(None, "2GB", **DIMENSIONS_7B).fits is False
    assert device_fit(None, "16GB", **DIMENSIONS_7B, parameters="6.7B").fits is True
    assert device_fit(None, "16GB", **DIMENSIONS_7B, weight_bytes="14GB").fits is False


def test_roofline_excludes_embedding_table():
    bytes_per_step = 2 * (6_738_415_616 - 32_000 * 4096) + 2 * 2**31
    assert device_fit("llama-2-7b", "h100", batch=2).tokens_per_second == pytest.approx(
        2 * 3350e9 / bytes_per_step
    )


def test_crossover_context_and_score_bytes():
    size = cache_size("llama-2-7b", batch=2, context=1000)
    assert size.crossover_context == 2 * 6_738_415_616 // (2 * 524_288) + 1
    assert size.score_bytes == 2 * 32 * 1000 * 1000 * 4
    assert cache_size("mistral-7b").crossover_context is None


def test_tpu_estimate_pads_channels_and_slots_to_tiles():
    tpu = Device("TPU", 2**40, platform="tpu")
    aligned_bytes = device_fit("llama-3.2-1b", tpu, context=1024).cache_bytes
    assert aligned_bytes == cache_size("llama-3.2-1b", context=1024).allocated_bytes
    assert device_fit("llama-3.2-1b", tpu, context=1010).cache_bytes == aligned_bytes
    multi_query = read_config("llama-3.2-1b").replace(num_kv_heads=1)  # 64 channels in tiles of 128
    assert device_fit(multi_query, tpu, context=1024).cache_bytes - 4 == (aligned_bytes - 4) // 4
    assert "estimated" in str(cache_size("llama-3.2-1b", device="v5e"))


@pytest.mark.parametrize(
    ("mesh", "kv_heads", "shard_batch_size", "shard_kv_heads"),
    [({"data": 2, "model": 4}, 8, 3, 2), ("model=8", 1, 6, 1), ("model=8", 8, 6, 1), ("data=4", 8, 2, 8)],
)
def test_device_bytes_follow_mesh(mesh, kv_heads, shard_batch_size, shard_kv_heads):
    size = cache_size("llama-3.1-8b", context=100, batch=6, kv_heads=kv_heads, mesh=mesh, device="h100")
    assert (
        size.device_bytes
        == shard_batch_size * (32 * 100 * shard_kv_heads * 128 * 2 * 2 + 4)
        == size.fit.cache_bytes
    )
    assert size.fit.weight_bytes == size.weight_bytes // size.mesh.model


def test_overrides_update_weights_and_extend_layer_pattern():
    size = cache_size("gemma-3-1b", layers=36, kv_heads=2, window=100, context=1000)
    assert size.kv_bytes == (30 * 100 + 6 * 1000) * 2 * 256 * 2 * 2
    assert size.parameters == read_config("gemma-3-1b").replace(num_layers=36, num_kv_heads=2).parameters


def test_context_above_maximum_adds_note():
    size = cache_size("gpt2", context="32k", kv_dtype="bf16")
    assert size.kv_bytes == 1_207_959_552
    assert "exceeds the model's maximum of 1,024 tokens" in str(size)
    assert "context exceeds" not in str(cache_size("gpt2"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 0}, "layers must be between"),
        ({"batch": "-1"}, "batch must be between"),
        ({"context": 0}, "context must be between"),
        ({"head_dim": 10**12}, "head_dim must be between"),
        ({"kv_heads": 5}, r"kv_heads \(5\) must divide"),
        ({"kv_dtype": "int3"}, "unknown kv_dtype"),
        ({"device": "h10"}, "did you mean 'h100'"),
        ({"device": "0GB"}, "device must be between"),
        ({"mesh": "model=3"}, "must divide the 32 query heads"),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises(JaxkvError, match=message):
        cache_size("llama-2-7b", **options)


def test_explicit_dimensions_must_be_complete():
    with pytest.raises(JaxkvError, match="missing: head_dim"):
        cache_size(layers=2, heads=2)


def test_sweep_and_plot_match_cache_size():
    size = cache_size("smollm2-135m", kv_dtype="int8/int4", device="t4")
    variants = list_sweep_variants(size)
    assert [variant.label for variant in variants] == ["9 MHA", "3 GQA (current)", "1 MQA"]
    expected = [
        cache_size("smollm2-135m", kv_heads=kv_heads, kv_dtype=kv_dtype).allocated_bytes
        for kv_dtype in ("float32", "bfloat16", "int8", "int8/int4", "int4")
        for kv_heads in (9, 3, 1)
    ]
    assert [
        variant.allocated_bytes[name] for name in variants[0].allocated_bytes for variant in variants
    ] == expected
    assert [bar.get_height() for bar in plot_sweep(size).axes[0].patches] == expected
