"""The sizer's report, overrides and sweep for per-layer, shared, tied and latent caches."""

import pytest

from jaxkv import JaxkvError, cache_size, read_config
from jaxkv.sizer.sweep import list_sweep_variants


@pytest.mark.parametrize(
    ("preset", "formula"),
    [
        ("tiny-per-layer", "2 layers x 256 slots x 1 KV head x 16 channels x 2 (K, V) x 4 B"),
        ("tiny-shared", "Each group of 3 layers shares one cache"),
        ("tiny-tied", "3 layers x 256 slots x 4 KV heads x 16 channels (K tied to V) x 4 B"),
        ("tiny-mla", "3 layers x 256 slots x 64 latent channels x 4 B"),
    ],
)
def test_report_describes_the_cache(preset, formula):
    assert formula in str(cache_size(preset))


@pytest.mark.parametrize(
    ("preset", "overrides", "changes", "values_per_token"),
    [
        ("tiny-per-layer", {"head_dim": 8}, {"head_dim": 8}, (4 + 1 + 1) * 8 * 2),
        (
            "tiny-per-layer",
            {"kv_heads": 2, "layers": 5},
            {"num_kv_heads": 2, "num_layers": 5},
            5 * 2 * 16 * 2,
        ),
        ("tiny-shared", {"layers": 7, "window": 9}, {"num_layers": 7, "window": 9}, 3 * 4 * 16 * 2),
        ("tiny-shared", {"kv_heads": 1}, {"num_kv_heads": 1}, 16 * 2),
        ("tiny-tied", {"head_dim": 8, "kv_heads": 2}, {"head_dim": 8, "num_kv_heads": 2}, 3 * 2 * 8),
        ("tiny-mla", {"heads": 4, "layers": 2}, {"num_heads": 4, "num_kv_heads": 4, "num_layers": 2}, 2 * 64),
    ],
)
def test_overrides_equal_a_changed_config(preset, overrides, changes, values_per_token):
    size, expected = cache_size(preset, **overrides), cache_size(read_config(preset).replace(**changes))
    assert size.bytes_per_token == 4 * values_per_token
    assert (size.layout, size.parameters) == (expected.layout, expected.parameters)


def test_layer_override_extends_per_layer_ranks():
    config = read_config("tiny-mla").replace(num_layers=4, kv_lora_rank=(32, 8, 32, 8))
    assert cache_size(config, layers=5).bytes_per_token == 4 * (3 * 40 + 2 * 16)


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("tiny-mla", {"kv_heads": 2}, "caches latents"),
        ("tiny-mla", {"kv_dtype": "int8/int4"}, "kv_dtype must be one dtype"),
        ("tiny-tied", {"kv_dtype": "int8/int4"}, "kv_dtype must be one dtype"),
        ("tiny-per-layer", {"layers": 5}, "no repeating pattern"),
        ("tiny-per-layer", {"heads": 2}, r"kv_heads \(4\) must divide"),
    ],
)
def test_inapplicable_option_is_rejected(preset, options, message):
    with pytest.raises(JaxkvError, match=message):
        cache_size(preset, **options)


@pytest.mark.parametrize(
    ("preset", "values_by_label"),
    [
        ("tiny-per-layer", {"as configured": 192, "8 MHA": 768, "4 GQA": 384, "2 GQA": 192, "1 MQA": 96}),
        ("tiny-shared", {"8 MHA": 256, "4 GQA (current)": 128, "2 GQA": 64, "1 MQA": 32}),
        ("tiny-tied", {"8 MHA": 384, "4 GQA (current)": 192, "2 GQA": 96, "1 MQA": 48}),
        ("tiny-mla", {"as configured": 192}),
    ],
)
def test_sweep_varies_only_the_kv_heads(preset, values_by_label):
    variants = list_sweep_variants(cache_size(preset, context=1))
    assert {x.label: (x.allocated_bytes["float32"] - 4) // 4 for x in variants} == values_by_label
