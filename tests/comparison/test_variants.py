import jax
import pytest

import jaxkv
from jaxkv.comparison import matching
from jaxkv.comparison.experiments import Experiment
from jaxkv.comparison.labels import assign_names, find_baseline
from jaxkv.comparison.variants import create_variant, expand_axes, list_kv_head_counts
from jaxkv.errors import JaxkvError


def create_variants(base, all_overrides, equal_parameters, equal_cache=False):
    experiment = Experiment(name="test", config=base, context=256)
    return matching.create_variants(experiment, all_overrides, equal_cache, equal_parameters)


def count_allocated_bytes(config, **options):
    return sum(
        x.nbytes for x in jax.tree.leaves(jaxkv.allocate(jaxkv.cache_layout(config, 1, 256, **options)))
    )


def test_axes_and_overrides_expand_to_cartesian_product():
    assert expand_axes({"kv_heads": [2, 1], "window": (), "kv_dtype": "int8"}, [{"steps": 5}, {}]) == [
        {"steps": 5, "kv_heads": 2, "kv_dtype": "int8"},
        {"steps": 5, "kv_heads": 1, "kv_dtype": "int8"},
        {"kv_heads": 2, "kv_dtype": "int8"},
        {"kv_heads": 1, "kv_dtype": "int8"},
    ]
    assert [list_kv_head_counts(heads) for heads in (8, 12, 9)] == [[8, 4, 2, 1], [12, 6, 3, 1], [9, 3, 1]]


@pytest.mark.parametrize(("preset", "alignment"), [("tiny-mha", 16), ("gpt2", 128), ("llama-2-7b", 128)])
def test_equal_parameters_selects_nearest_aligned_mlp_size(preset, alignment):
    base = jaxkv.read_config(preset)
    overrides = [{"kv_heads": count} for count in list_kv_head_counts(base.num_heads)]
    baseline, *others = (
        variant.config for variant in create_variants(base, overrides, equal_parameters=True)
    )
    assert baseline == base
    for config in others:
        widths = range(alignment, 2 * base.mlp_size, alignment)
        mismatches = {
            width: abs(config.replace(mlp_size=width).parameters - base.parameters) for width in widths
        }
        assert mismatches[config.mlp_size] == min(mismatches.values()) < 0.01 * base.parameters
    assert {variant.config.mlp_size for variant in create_variants(base, overrides, False)} == {base.mlp_size}


def test_removing_window_preserves_per_layer_rope():
    base = jaxkv.read_config("gemma-3-1b")
    (variant,) = create_variants(base, [{"window": 0}], False)
    assert variant.config.get_layer_spec(0).rope == base.get_layer_spec(0).rope != base.rope
    assert variant.config.window == base.max_context


@pytest.mark.parametrize("value", [None, 0])
def test_variant_removes_an_attention_setting(value):
    overrides = [{"kv_lora_rank": value, "kv_heads": 2}]
    (variant,) = create_variants(jaxkv.read_config("tiny-mla"), overrides, False)
    assert variant.config == jaxkv.read_config("tiny-gqa")


def test_equal_cache_gives_each_architecture_the_first_variants_allocation():
    overrides = [
        {},
        {"kv_heads": 8},
        {"kv_heads": 1},
        {"kv_share": 3},
        {"kv_lora_rank": 1, "rope_head_dim": 8},
    ]
    variants = create_variants(jaxkv.read_config("tiny-gqa"), overrides, True, equal_cache=True)
    assert [x.config.head_dim for x in variants] == [16, 4, 32, 48, 16]
    assert variants[-1].config.kv_lora_rank == 56
    assert {count_allocated_bytes(x.config) for x in variants} == {256 * 3 * 64 * 4 + 4}
    assert [x.config.parameters for x in variants] == pytest.approx(
        [variants[0].config.parameters] * 5, rel=0.02
    )


def test_parameters_rise_to_those_of_a_variant_whose_heads_exceed_the_first_variant():
    mha, mqa = create_variants(jaxkv.read_config("tiny-mha"), [{}, {"kv_heads": 1}], True, equal_cache=True)
    assert mqa.config.head_dim == 128 and mha.config.parameters == pytest.approx(
        mqa.config.parameters, rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("head_dim", {"kv_dtype": "int8"}),
        ("window", {"window": "auto"}),
        ("kv_budget", {"eviction": "recent"}),
    ],
)
def test_matched_size_is_the_largest_within_the_budget(name, overrides):
    base = jaxkv.read_config("tiny-gqa")
    (matched,) = create_variants(base, [overrides | {"cache_bytes": "70kB"}], False)
    step = {"head_dim": 2, "window": 1, "kv_budget": 8}[name]
    (larger,) = create_variants(base, [overrides | {name: matched.overrides[name] + step}], False)
    assert matched.get_cache_size(256).allocated_bytes <= 70_000 < larger.get_cache_size(256).allocated_bytes


def test_labels_use_the_fields_terms_and_are_distinct():
    expected = {
        "MHA": {"kv_heads": 8},
        "GQA-4 int8": {"kv_heads": 4, "kv_dtype": "i8"},
        "MQA window=64 steps=5": {"kv_heads": 1, "window": 64, "steps": 5},
        "GQA-2 CLA-3": {"kv_share": 3, "window": 0},
        "GQA-2 snapkv-32": {"kv_budget": 32, "eviction": "snapkv"},
        "MLA kv_lora_rank=8": {"kv_lora_rank": 8},
        "MLA kv_lora_rank=16": {"kv_lora_rank": 16},
        "Ours": {"name": "Ours"},
    }
    base = jaxkv.read_config("tiny-gqa")
    variants = assign_names([create_variant(base, overrides) for overrides in expected.values()], None)
    assert [variant.name for variant in variants] == list(expected)
    assert [find_baseline(variants, key) for key in ("Ours", "kv_heads=8", 2)] == [7, 0, 2]
    assert [variant.name for variant in assign_names(variants[:2], ["a", "b"])] == ["a", "b"]
    with pytest.raises(JaxkvError, match="given twice"):
        assign_names(variants[:2], ["a", "a"])
