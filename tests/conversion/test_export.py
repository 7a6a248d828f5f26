import json

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.cli import main
from jaxkv.config.generation import Settings
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer
from jaxkv.errors import JaxkvError
from tests.helpers import GPT2_KIND, create_tiny_config, create_tiny_lm

pytestmark = pytest.mark.slow

GEMMA = {"norm_offset": True, "embed_scale": 32**0.5, "activation": "gelu_tanh"}
WINDOWS = {"window": 8, "global_layers": (1,)}
ROPE_SCALING = {"theta": 100, "factor": 4, "original_context": 16, "slow_turns": 0.5, "fast_turns": 2}
MLA = {"num_kv_heads": 4, "kv_lora_rank": 12, "rope_head_dim": 6}
# Overrides of `create_tiny_config`, and the expected architecture.
CASES = {
    "default": ({}, "Llama"),
    "tied, with llama3 RoPE": (
        {"tie_embeddings": True, "rope": RopeConfig(scaling="llama3", **ROPE_SCALING)},
        "Llama",
    ),
    "YaRN": (
        {"rope": RopeConfig(scaling="yarn", amplitude=1.2, whole_channels=False, **ROPE_SCALING)},
        "Llama",
    ),
    "output bias only": ({"out_bias": True, "head_dim": 6}, "Llama"),
    "sliding window": ({"window": 8, "rope": RopeConfig(scaling="linear", factor=2)}, "Mistral"),
    "QKV bias": ({"qkv_bias": True}, "Qwen2"),
    "sliding and global layers": (WINDOWS, "Ministral"),
    "QK norm": ({"qk_norm": True, **WINDOWS}, "Qwen3"),
    "partial RoPE": ({"rope": RopeConfig(fraction=0.5)}, "Phi3"),
    "gemma": (GEMMA, "Gemma"),
    "softcaps": (GEMMA | {"post_norms": True, "attention_softcap": 2, "logit_softcap": 3}, "Gemma2"),
    "window RoPE": (
        GEMMA
        | WINDOWS
        | {"post_norms": True, "qk_norm": True, "attention_scale": 0.2, "window_rope": RopeConfig(50)},
        "Gemma3",
    ),
    "gpt2": (GPT2_KIND | {"num_kv_heads": 4, "attention_scale": 1}, "GPT2"),
    "opt": (GPT2_KIND | {"num_kv_heads": 4, "activation": "relu"}, "OPT"),
    "gpt2 with one KV head": (GPT2_KIND | {"num_kv_heads": 1}, "GPTBigCode"),
    "MLA": (MLA, "DeepseekV3"),
    "MLA with a low-rank query and YaRN": (
        MLA
        | {"q_lora_rank": 10, "value_head_dim": 5, "attention_scale": 0.35}
        | {"rope": RopeConfig(scaling="yarn", amplitude=1.2, **ROPE_SCALING)},
        "DeepseekV3",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_export_round_trips_weights(tmp_path, case):
    overrides, architecture = CASES[case]
    lm = create_tiny_lm(create_tiny_config(**overrides))
    assert jaxkv.export(lm, tmp_path).startswith((f"{architecture}For", f"{architecture}LM"))
    original, loaded = (
        dict(jax.tree.leaves_with_path(model.get_stored_variables())) for model in (lm, jaxkv.load(tmp_path))
    )
    assert original.keys() <= loaded.keys()
    for name, weight in loaded.items():
        np.testing.assert_array_equal(weight, original.get(name, 0))


@pytest.mark.parametrize(
    "tokenizer",
    [ByteTokenizer(), ByteTokenizer(boundary=True), CharTokenizer("\n 日é.<|>endoftx🙂", boundary=True)],
)
def test_exported_tokenizer_gives_same_ids(tmp_path, tokenizer):
    # The config matches Qwen2, but transformers would then load the tokenizer as Qwen2's class.
    jaxkv.export(
        create_tiny_lm(create_tiny_config(vocab_size=tokenizer.vocab_size, qkv_bias=True), tokenizer),
        tmp_path,
    )
    hf_tokenizer, text = jaxkv.load(tmp_path).tokenizer.pretrained, " é日 .\n\n  <|endoftext|>🙂 "
    assert (
        hf_tokenizer(text)["input_ids"] == tokenizer.encode(text)
        and len(hf_tokenizer) == tokenizer.vocab_size
    )
    assert hf_tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_export_command_preserves_dtype_and_sampling_defaults(tmp_path, capsys):
    defaults = Settings(temperature=0.7, top_p=0.9, eos_ids=(3, 4))
    create_tiny_lm(create_tiny_config(dtype="bfloat16"), defaults=defaults).save(tmp_path / "jaxkv")
    command = ["export", "--model", str(tmp_path / "jaxkv"), "--out", str(tmp_path / "hf")]
    main(command)
    assert "LlamaForCausalLM" in capsys.readouterr().out
    loaded = jaxkv.load(tmp_path / "hf")
    assert (loaded.config.dtype, loaded.defaults) == ("bfloat16", defaults)
    assert json.loads((tmp_path / "hf" / "generation_config.json").read_text())["top_k"] == 0
    with pytest.raises(SystemExit, match="is not empty"):
        main(command)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (GPT2_KIND, "for GPT2LMHeadModel, num_kv_heads must be 4, not 2"),
        ({"gated_mlp": False}, "for LlamaForCausalLM, gated_mlp must be True, not False"),
        ({"attention_scale": 0.3, "qk_norm": True}, "attention_scale must be"),
        (WINDOWS | {"window_rope": RopeConfig(50)}, "RoPE settings cannot be written"),
    ],
)
def test_export_error_names_unsupported_field(tmp_path, overrides, message):
    with pytest.raises(JaxkvError, match=message):
        jaxkv.export(create_tiny_lm(create_tiny_config(**overrides)), tmp_path / "out")
    assert not (tmp_path / "out").exists()
