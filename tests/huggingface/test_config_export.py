"""Exported configs and tokenizers, in the keys that transformers 4 reads."""

import json

import pytest

from jaxkv import JaxkvError
from jaxkv.checkpoints.tokenizer_export import save_portable_tokenizer
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.data.tokenizers import HuggingFaceTokenizer
from jaxkv.huggingface.config_export import export_config
from tests.checkpoints.fakes import write_tokenizer
from tests.helpers import GPT2_KIND, create_tiny_config

LINEAR_ROPE = RopeConfig(500, scaling="linear", factor=2)
LINEAR_KEYS = {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2}}
GEMMA = {"norm_offset": True, "embed_scale": 32**0.5, "activation": "gelu_tanh"}
GEMMA3 = GEMMA | {"post_norms": True, "qk_norm": True, "window": 8, "global_layers": (1,)}


@pytest.mark.parametrize(
    ("model_type", "overrides", "expected"),
    [
        ("llama", {"dtype": "bfloat16"}, {"torch_dtype": "bfloat16"}),
        ("llama", {"rope": RopeConfig(500)}, {"rope_scaling": None}),
        ("mistral", {"window": 8}, {}),
        ("qwen2", {"qkv_bias": True}, {}),
        ("qwen3", {"qk_norm": True}, {}),
        ("gemma", GEMMA, {}),
        (
            "gpt_neox",
            GPT2_KIND | {"positions": "rope", "num_kv_heads": 4, "parallel_residual": True},
            {"rotary_emb_base": 500, "rotary_pct": 1},
        ),
        (
            "phi3",
            {"rope": RopeConfig(500, "longrope", 1, 32, short_factors=(1,) * 4, long_factors=(2,) * 4)},
            {
                "rope_scaling": {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4},
                "original_max_position_embeddings": 32,
            },
        ),
        ("gemma2", GEMMA | {"post_norms": True}, {}),
        ("gemma3_text", GEMMA3 | {"window_rope": RopeConfig(50)}, {"rope_local_base_freq": 50}),
        (
            "phi3",
            {"rope": RopeConfig(500, fraction=0.5)},
            {"rope_scaling": None, "partial_rotary_factor": 0.5},
        ),
    ],
)
def test_config_has_transformers_4_keys(model_type, overrides, expected):
    hf_config = export_config(create_tiny_config(**{"rope": LINEAR_ROPE} | overrides), None).hf_config
    expected = {"model_type": model_type} | LINEAR_KEYS | expected
    assert {key: hf_config[key] for key in expected} == expected


@pytest.mark.parametrize(
    "overrides",
    [GEMMA3 | {"rope": LINEAR_ROPE}, {"rope": RopeConfig(scaling="linear", factor=2, fraction=0.5)}],
    ids=["scaled window RoPE", "scaled partial RoPE"],
)
def test_rope_that_transformers_4_lacks_is_rejected(overrides):
    with pytest.raises(JaxkvError, match=r"RoPE settings|longrope"):
        export_config(create_tiny_config(**overrides), None)


def test_saved_tokenizer_has_transformers_4_class_and_keys(tmp_path):
    pretrained = HuggingFaceTokenizer(write_tokenizer(tmp_path)).pretrained
    pretrained.add_special_tokens({"extra_special_tokens": ["<end>"]})
    save_portable_tokenizer(pretrained, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<end>"] and "extra_special_tokens" not in config
    reloaded = HuggingFaceTokenizer(tmp_path / "out")
    assert reloaded.encode("hello <end>") == [0, 5, 7] and "<end>" in reloaded.special_ids


MLA = {"num_kv_heads": 4, "kv_lora_rank": 12, "rope_head_dim": 6}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_kv_heads": (4, 1)}, "none has per-layer num_kv_heads"),
        ({"kv_share": 2, "tie_kv": True}, "none has kv_share or tie_kv"),
        ({"attention_gate": True}, "none has attention_gate"),
        ({"deltanet_layers": [0]}, "none has deltanet_layers without qk_norm and norm_offset"),
        ({"kv_lora_rank": 12}, "none has kv_lora_rank without rope_head_dim"),
        (MLA | {"kv_lora_rank": (12, 8)}, "none has per-layer kv_lora_rank"),
        (MLA | {"latent_norm": False}, "none has latent_norm=false"),
        (MLA | {"num_kv_heads": 2}, r"num_kv_heads .* must equal num_heads \(4\), not 2"),
        (MLA | {"qkv_bias": True, "out_bias": True, "qk_norm": True}, "qkv_bias must be False"),
        (MLA | {"attention_scale": 0.5}, "attention_scale must be"),
        (MLA | {"window": 8}, "windows cannot be written"),
    ],
)
def test_export_error_names_unsupported_attention_setting(overrides, message):
    with pytest.raises(JaxkvError, match=message):
        export_config(create_tiny_config(**overrides), None)


def test_mla_is_exported_with_dense_layers_and_no_prediction_layers():
    hf_config = export_config(create_tiny_config(**MLA), None).hf_config
    expected = {"first_k_dense_replace": 2, "num_nextn_predict_layers": 0, "rope_interleave": True}
    assert {key: hf_config[key] for key in expected} == expected
