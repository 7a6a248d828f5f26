import csv
import json

import pytest

from jaxkv import JaxkvError, cache_size
from jaxkv.sizer.sweep import list_sweep_variants

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
UNBOUNDED_RANGE = [0.0, {"__float__": "Infinity"}]  # as transformers saves it


def test_published_configs_match_expected_sizes(shared_data):
    directory = shared_data / "hf-configs"
    with (directory / "expected.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert rows
    for row in rows:
        if row["kind"] == "refuse":
            with pytest.raises(JaxkvError, match="is an encoder"):
                cache_size(directory / row["file"])
            continue
        for context in (1024, 32768):
            size = cache_size(directory / row["file"], context=context, kv_dtype="bf16")
            assert size.kv_bytes == int(row[f"bytes_bf16_{context}"]), row["file"]
        windows = [str(layer.window) for layer in size.layout.layers if layer.window]
        assert windows == [row["window"]] * int(row["windowed_layers"]), row["file"]
        assert len(size.layout.layers) == int(row["cache_layers"]), row["file"]
        assert row["max_context_in_file"] in ("-", str(size.shape.max_context)), row["file"]
        assert ("recurrent state" in str(size)) == ("state not counted" in row["trap"]), row["file"]


@pytest.mark.parametrize(
    ("hf_config", "values_per_token"),
    [
        (LLAMA, 2 * 4 * 16 * 2),
        (LLAMA | {"num_key_value_heads": 2, "head_dim": 32}, 2 * 2 * 32 * 2),
        (LLAMA | {"model_type": "deepseek_v3", "kv_lora_rank": 24, "qk_rope_head_dim": 8}, 2 * 32),
        (LLAMA | {"model_type": "deepseek_v32", "index_head_dim": 16}, 2 * (512 + 64 + 16)),
        (
            LLAMA | {"model_type": "falcon_h1", "num_key_value_heads": 1, "time_step_limit": UNBOUNDED_RANGE},
            2 * 16 * 2,
        ),
        ({"model_type": "gpt_bigcode", "n_layer": 2, "n_embd": 64, "n_head": 4}, 2 * 16 * 2),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}, 24 * 128 * 2),
        (
            {"model_type": "RefinedWeb", "n_layer": 2, "hidden_size": 64, "n_head": 4, "n_head_kv": 2},
            2 * 2 * 16 * 2,
        ),
        ({"model_type": "gemma3n_text"}, (35 - 15) * 2 * 256 * 2),
        ({"model_type": "llava", "text_config": LLAMA}, 2 * 4 * 16 * 2),
        (LLAMA | {"model_type": "qwen2_vl", "num_key_value_heads": 2}, 2 * 2 * 16 * 2),
        (LLAMA | {"model_type": "gpt_neox", "auto_map": {}, "architectures": ["Gpt_NeoXForCausalLM"]}, 256),
    ],
)
def test_values_per_token_for_each_attention_variant(hf_config, values_per_token):
    size = cache_size(hf_config, context=10, kv_dtype="fp16")
    assert (size.kv_values, size.bytes_per_token) == (10 * values_per_token, 2 * values_per_token)
    assert list_sweep_variants(size)


def test_weight_bytes_are_known_only_for_supported_families():
    size = cache_size(LLAMA | {"intermediate_size": 100, "vocab_size": 10, "dtype": "float16"})
    assert size.weight_bytes == 2 * (2 * (4 * 64 * 64 + 3 * 64 * 100 + 2 * 64) + 2 * 10 * 64 + 64)
    assert "float32 is assumed" in str(cache_size(LLAMA))
    assert cache_size({"model_type": "deepseek_v3"}).weight_bytes is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("quantize_config.json", {"bits": 4}),
        ("quant_config.json", {"w_bit": 4}),
        ("config.json", LLAMA | {"quantization": {"bits": 4}}),
        ("config.json", LLAMA | {"compression_config": {"format": "pack-quantized"}}),
        ("config.json", {"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}),
    ],
)
def test_weight_bytes_of_quantized_checkpoint_are_unknown(tmp_path, name, content):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / name).write_text(json.dumps(content))
    for source in (tmp_path, tmp_path / "config.json"):
        size = cache_size(source)
        assert size.weight_bytes is None and "is quantized" in str(size)


def test_gpt_neo_local_layers_have_window():
    hf_config = {"model_type": "gpt_neo", "num_layers": 4, "attention_types": [[["global", "local"], 2]]}
    size = cache_size(hf_config | {"window_size": 8, "hidden_size": 64, "num_heads": 4}, context=20)
    assert size.kv_values == 2 * (20 + 8) * 2 * 64


def test_disabled_sliding_window_is_ignored():
    hf_config = LLAMA | {
        "model_type": "qwen2",
        "num_key_value_heads": 4,
        "sliding_window": 8,
        "max_window_layers": 0,
    }
    assert cache_size(hf_config | {"use_sliding_window": False}, context=20).kv_values == 20 * 256
    assert cache_size(hf_config | {"use_sliding_window": True}, context=20).kv_values == 8 * 256


@pytest.mark.parametrize(
    ("hf_config", "message"),
    [
        ({"hidden_size": 64}, "model_type is missing"),
        (LLAMA | {"model_type": "novel"}, "'novel' is unknown to transformers"),
        (LLAMA | {"model_type": "gemma3"}, "top-level num_hidden_layers.*'gemma3_text'"),
        (LLAMA | {"model_type": "llava", "text_config": None}, "does not read a top-level"),
        ({"model_type": "bert"}, "is an encoder:"),
        ({"model_type": "bart", "is_encoder_decoder": False}, "is an encoder-decoder"),
        ({"model_type": "vit"}, "not a language model"),
        ({"model_type": "mamba"}, "no attention layers"),
        ({"model_type": "deepseek_v4"}, "compressed"),
        ({"model_type": "chatglm", "num_layers": 28}, "lacks num_attention_heads"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "num_key_value_heads": 1}, "does not read num_key_value_heads"),
        ({"model_type": "gpt2", "auto_map": {}, "architectures": ["CustomGPT"]}, "repository's custom code"),
        (LLAMA | {"num_key_value_head": 2}, "did you mean 'num_key_value_heads'"),
        ({"model_type": "falcon", "n_layer": 60}, "does not read n_layer"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads .3. must divide"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads must be between"),
        (LLAMA | {"num_hidden_layers": "2"}, "num_hidden_layers must be a whole number"),
        (LLAMA | {"head_dim": -2}, "head_dim must be between"),
        (
            {"model_type": "llama", "sliding_window": 128},
            "has no sliding window, but its config sets sliding_window",
        ),
        ({"model_type": "mistral", "sliding_window": -5}, "sliding_window must be between"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers must be"),
    ],
)
def test_invalid_config_error_names_cause(hf_config, message):
    with pytest.raises(JaxkvError, match=message):
        cache_size(hf_config)


def test_inapplicable_overrides_are_rejected():
    with pytest.raises(JaxkvError, match="caches latents"):
        cache_size({"model_type": "deepseek_v3"}, kv_heads=8)
    with pytest.raises(JaxkvError, match="no repeating pattern"):
        cache_size({"model_type": "gemma3n_text"}, layers=10)


def test_config_with_bom_and_crlf_is_read(tmp_path):
    text = json.dumps(LLAMA | {"torch_dtype": "float32"}, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert cache_size(tmp_path, context=1).kv_bytes == 256 * 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"model_type": "llama",\n}', "not valid JSON.*line"),
        ("config.json", "[]", "JSON object"),
        ("model.toml", "[model\n", "not valid TOML.*line 1"),
        ("model.toml", "[model]\nnum_layer = 2", "did you mean 'num_layers'"),
        ("absent.json", None, "does not exist"),
        ("", None, "neither jaxkv.toml nor config.json"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(JaxkvError, match=message):
        cache_size(tmp_path / name)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("hub_id", "preset"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m"), ("openai-community/gpt2", "gpt2")],
)
def test_hub_id_matches_preset(hub_id, preset):
    from_hub, from_preset = cache_size(hub_id), cache_size(preset)
    assert (from_hub.layout, from_hub.weight_bytes) == (from_preset.layout, from_preset.weight_bytes)
