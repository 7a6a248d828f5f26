import json
import re

import pytest

import jaxkv
from jaxkv.config.sources import list_presets
from jaxkv.ui.form import LABELS, evaluate_form, get_dimensions, read_model_shape, replace_parameter_names

LLAMA = {"config": "llama-3.1-8b"}


def fill_form(source):
    dimensions = get_dimensions(read_model_shape(source))
    return {"config": source} | {name: str(value or "") for name, value in dimensions.items()}


@pytest.mark.parametrize("preset", list_presets())
def test_filled_dimensions_do_not_modify_a_preset(preset):
    size, modifications = evaluate_form(fill_form(preset))
    assert modifications == []
    assert repr(size) == repr(jaxkv.cache_size(preset))


@pytest.mark.slow
def test_latent_cache_leaves_head_fields_empty_and_accepts_a_weight_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))
    fields = fill_form(str(tmp_path))
    assert (fields["layers"], fields["kv_heads"], fields["head_dim"]) == ("61", "", "")
    size, modifications = evaluate_form(fields | {"weight_bytes": "700GB"})
    assert (size.bytes_per_token, size.weight_bytes, modifications) == (61 * 576 * 2, 700 * 10**9, [])


def test_only_changed_values_are_modifications():
    size, modifications = evaluate_form(fill_form("mistral-7b") | {"window": "4k", "layers": "16"})
    assert modifications == ["Layers 16 instead of 32"]
    assert size.shape.name == "mistral-7b (modified)"
    assert size.bytes_per_token == 16 * 8 * 128 * 2 * 2


def test_kv_budget_limits_the_slots_without_modifying_the_model():
    size, modifications = evaluate_form(LLAMA | {"context": "32k", "kv_budget": "1k"})
    assert (size.kv_bytes, modifications) == (1024 * 32 * 8 * 128 * 2 * 2, [])


@pytest.mark.parametrize(("dtype", "expected_bytes"), [("default", 2000), ("fp32", 4000), ("int8", 1000)])
def test_weight_dtype_sets_bytes_per_parameter(dtype, expected_bytes):
    assert evaluate_form(LLAMA | {"parameters": "1000", "dtype": dtype})[0].weight_bytes == expected_bytes


@pytest.mark.parametrize("name", sorted(LABELS.keys() - {"config"}))
def test_error_names_the_label_and_quotes_the_input_unchanged(name):
    with pytest.raises(jaxkv.JaxkvError, match=f"{LABELS[name]} .*'head_dim'"):
        evaluate_form(LLAMA | {name: "head_dim"})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"head_dim": "8"}, "a Model, or Layers, KV heads and Head dimension; missing: Layers, KV heads"),
        (LLAMA | {"heads": "12"}, "KV heads (8) must divide the query heads (12)"),
        ({"config": "/missing/kv_heads"}, "/missing/kv_heads"),
    ],
)
def test_error_about_several_fields_uses_labels(fields, expected):
    with pytest.raises(jaxkv.JaxkvError, match=re.escape(expected)):
        evaluate_form(fields)


def test_report_advice_uses_labels():
    size, _ = evaluate_form({"layers": "2", "kv_heads": "2", "head_dim": "8"})
    assert "give Parameters or Weight size" in replace_parameter_names(repr(size), size.shape)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("tiny-per-layer", (3, None, 16)),
        ("tiny-shared", (3, 4, 16)),
        ("tiny-tied", (3, 4, 16)),
        ("tiny-mla", (3, None, None)),
    ],
)
def test_dimensions_are_those_of_the_model(preset, expected):
    dimensions = get_dimensions(read_model_shape(preset))
    assert (dimensions["layers"], dimensions["kv_heads"], dimensions["head_dim"]) == expected
