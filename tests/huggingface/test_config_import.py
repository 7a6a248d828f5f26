import copy
import json

import pytest

from jaxkv import JaxkvError, RopeConfig, cache_layout, read_config
from jaxkv.huggingface.config_import import import_config
from tests.checkpoints.fakes import LLAMA

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


def import_llama_config(**changes):
    return import_config(LLAMA | changes)[1]


def test_legacy_and_current_rope_keys_agree():
    old = LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}}
    original = copy.deepcopy(old)
    new = import_llama_config(rope_parameters={"rope_theta": 5e5, "rope_type": "llama3", **LLAMA3})
    assert import_config(old)[1].rope == new.rope == RopeConfig(5e5, "llama3", 32, 64, 1, 4)
    assert old == original


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_disabled_sliding_window_is_ignored(family):
    windowed = {"model_type": family, "num_hidden_layers": 3, "sliding_window": 8, "max_window_layers": 1}
    assert import_llama_config(**windowed, use_sliding_window=False).window is None
    config = import_llama_config(**windowed, use_sliding_window=True)
    assert [config.get_layer_spec(layer).window for layer in range(3)] == [None, 8, 8]


def test_explicit_head_dim_is_used():
    shape = {"num_hidden_layers": 36, "hidden_size": 2560, "num_attention_heads": 32}
    config = import_llama_config(model_type="qwen3", num_key_value_heads=8, head_dim=128, **shape)
    two, one = (cache_layout(config, 1, tokens, "bfloat16").nbytes for tokens in (2, 1))
    assert two - one == 147_456


def test_gemma_gelu_maps_to_tanh_approximation():
    assert import_llama_config(model_type="gemma", hidden_act="gelu").activation == "gelu_tanh"
    assert import_llama_config(hidden_act="gelu").activation == "gelu"


LONGROPE = {"short_factor": [1, 1], "long_factor": [2, 2], "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "cannot run the architecture 'mixtral'; it runs llama, mistral"),
        ({"model_type": "deepseek_v2"}, r"mixture of experts: first_k_dense_replace \(0\)"),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 4}, "mixture of experts"),
        ({"model_type": "youtu"}, "num_key_value_heads"),
        ({"model_type": "deepseek_v3", "attention_bias": True}, "attention_bias"),
        ({"model_type": None}, "cannot run the architecture"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic' is not implemented"),
        ({"rope_scaling": {"rope_type": "novel"}}, "'novel'"),
        ({"rope_scaling": {"type": "longrope", **LONGROPE}}, "'longrope' is not implemented for llama"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 2}, "mixture of experts"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0, "mamba_n_heads": 2}, "Mamba layers"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        (
            {"model_type": "smollm3", "no_rope_layers": [], "layer_types": ["full_attention"]},
            "no_rope_layers",
        ),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text"}, "vocab_size_per_layer_input"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"0": {"intermediate_size": 3}}},
            "sets intermediate_size",
        ),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "factor"),
        ({"rope_theta": "big"}, "theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "gemma3", "num_hidden_layers": 2}, "has no text_config"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"model_type": "gemma2", "layer_types": ["linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "16"}, "hidden_size"),
    ],
)
def test_unsupported_config_is_rejected(changes, message):
    with pytest.raises(JaxkvError, match=message):
        import_llama_config(**changes)


@pytest.mark.parametrize(
    ("file", "preset"),
    [
        ("gemma-3-1b-it", "gemma-3-1b"),
        ("llama-3.2-1b-instruct", "llama-3.2-1b"),
        ("mistral-7b-v0.1", "mistral-7b"),
        *((name, name) for name in ("gpt2", "llama-2-7b", "llama-3.1-8b", "qwen3-0.6b")),
    ],
)
def test_published_configs_match_presets(shared_data, file, preset):
    _, config = import_config(json.loads((shared_data / "hf-configs" / f"{file}.json").read_text()))
    if config.attention_scale == config.head_dim**-0.5:  # the default, stated explicitly
        config = config.replace(attention_scale=None)
    assert config == read_config(preset).replace(dtype="float32")


def test_multimodal_gemma_3_imports_text_decoder(shared_data):
    _, config = import_config(json.loads((shared_data / "hf-configs" / "gemma-3-27b-it.json").read_text()))
    assert round(config.parameters / 1e9) == 27
    assert (config.rope, config.window_rope) == (RopeConfig(1e6, "linear", 8), RopeConfig())
    assert (config.window, config.global_layers) == (1024, tuple(range(5, 62, 6)))


def test_flat_olmo3_rope_parameters_equal_the_legacy_keys():
    olmo3, yarn = {"model_type": "olmo3", "num_hidden_layers": 4}, {"rope_type": "yarn", "factor": 8.0}
    yarn |= {"original_max_position_embeddings": 8}
    flat = import_llama_config(**olmo3, rope_theta=None, rope_parameters=yarn | {"rope_theta": 5e5})
    assert flat == import_llama_config(**olmo3, rope_theta=5e5, rope_scaling=yarn)
    assert [spec.rope.scaling for spec in flat.layer_specs] == ["none", "none", "none", "yarn"]
