"""Compares each family with transformers in float32, on a small random checkpoint."""

import copy

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxkv
from jaxkv.cache import allocate
from jaxkv.huggingface.families import FAMILIES
from jaxkv.runtime.backend import Backend
from tests.helpers import STREAMING_BACKEND, create_random_tokens

pytestmark = pytest.mark.reference

PROMPT = create_random_tokens(17)
COMMON = {"vocab_size": 61, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
LLAMA = COMMON | {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
GPT2 = COMMON | {"n_layer": 2, "n_embd": 48, "n_head": 6, "n_positions": 64, "tie_word_embeddings": False}
QWEN = LLAMA | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
GEMMA2 = LLAMA | {"sliding_window": 8, "query_pre_attn_scalar": 11}
GEMMA3 = GEMMA2 | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 3000.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
DERIVED_HEAD_DIM = {name: value for name, value in LLAMA.items() if name != "head_dim"}
PHI3 = DERIVED_HEAD_DIM | {"sliding_window": 8}
MLA = DERIVED_HEAD_DIM | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 12,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
}
DEEPSEEK = MLA | {"first_k_dense_replace": 2}
VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
MHA = COMMON | {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
}
NEOX, OPT = MHA | {"intermediate_size": 40}, MHA | {"ffn_dim": 40}
MIXED_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL3 = LLAMA | {"rope_parameters": YARN | {"rope_theta": 100.0, "llama_4_scaling_beta": 0.4}}
GRANITE = LLAMA | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_bias": True}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 0.7}
GEMMA4_UNIFIED = LLAMA | MIXED_WINDOWS | {"global_head_dim": 24}
GEMMA4 = GEMMA4_UNIFIED | {"vocab_size_per_layer_input": 61, "hidden_size_per_layer_input": 4}
KV_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": MIXED_WINDOWS["layer_types"] * 2,
}
QWEN3_5 = LLAMA | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 12, "linear_value_head_dim": 10}


def create_rope_config(rope_type, base=LLAMA, **parameters):
    original = {} if rope_type == "linear" else {"original_max_position_embeddings": 64}
    return base | {"rope_parameters": {"rope_type": rope_type, "rope_theta": 100.0, **original, **parameters}}


FAMILY_CONFIGS = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "mistral": LLAMA | {"sliding_window": 8},
    "qwen2": QWEN,
    "qwen3": QWEN | {"attention_bias": True},
    "qwen3_5_text": QWEN3_5
    | {"num_hidden_layers": 3, "layer_types": None, "full_attention_interval": 2}
    | {"attention_bias": True, "rms_norm_eps": 0.01},
    "gemma": LLAMA | {"hidden_act": "gelu"},
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 3.0},
    "phi3": PHI3 | {"partial_rotary_factor": 0.75},
    "gpt2": GPT2,
    "gpt_bigcode": GPT2 | {"multi_query": True},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "mlp_bias": True},
    "youtu": MLA | {"pad_token_id": None},  # transformers would zero that embedding while loading
    "gpt_neox": NEOX | {"rotary_pct": 0.5, "rotary_emb_base": 100, "layer_norm_eps": 0.01},
    "opt": OPT,
    "olmo": LLAMA | {"clip_qkv": 1.5, "attention_bias": True},
    "olmo2": LLAMA | {"rms_norm_eps": 0.01},
    "olmo3": LLAMA | MIXED_WINDOWS | {"rope_theta": 100.0, "rope_scaling": YARN},
    "ministral": LLAMA | MIXED_WINDOWS,
    "ministral3": MINISTRAL3 | {"sliding_window": 8},
    "smollm3": LLAMA
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}
    | {"attention_bias": True, "mlp_bias": True},
    "granite": GRANITE | {"mlp_bias": True},
    "granitemoehybrid": GRANITE
    | {"num_local_experts": 0, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    | {"shared_intermediate_size": 24, "mamba_n_heads": 2},
    "gemma4_text": GEMMA4 | KV_SHARING | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_unified_text": GEMMA4_UNIFIED
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
}
VARIANTS = {
    "linear": ("llama", create_rope_config("linear", factor=4.0)),
    "llama3": ("llama", create_rope_config("llama3", factor=4.0, low_freq_factor=1.5, high_freq_factor=5.0)),
    "yarn": ("qwen2", create_rope_config("yarn", factor=4.0)),
    "yarn with mscale": (
        "llama",
        create_rope_config("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.5, beta_fast=4.0),
    ),
    "yarn untruncated": (
        "llama",
        create_rope_config("yarn", factor=4.0, attention_factor=1.3, truncate=False, beta_slow=2.0),
    ),
    "MLA without interleaved RoPE": (
        "deepseek_v3",
        DEEPSEEK | {"rope_interleave": False, "q_lora_rank": None},
    ),
    "MLA with yarn": (
        "deepseek_v3",
        create_rope_config("yarn", DEEPSEEK, factor=4.0, mscale=1.0, mscale_all_dim=0.7),
    ),
    "MLA, whose latent norms ignore rms_norm_eps": ("deepseek_v3", DEEPSEEK | {"rms_norm_eps": 0.01}),
    "llama tied with relu2": ("llama", LLAMA | {"tie_word_embeddings": True, "hidden_act": "relu2"}),
    "qwen2 without sliding window": ("qwen2", QWEN | {"use_sliding_window": False}),
    "gemma3 with an unused softcap": ("gemma3_text", GEMMA3 | {"attn_logit_softcapping": 2.0}),
    "multimodal gemma3": ("gemma3", {"text_config": GEMMA3, "vision_config": VISION}),
    "multimodal gemma3, untied": (
        "gemma3",
        {"text_config": GEMMA3, "vision_config": VISION, "tie_word_embeddings": False},
    ),
    "gpt2 unscaled": (
        "gpt2",
        GPT2 | {"scale_attn_weights": False, "activation_function": "relu", "n_inner": 20},
    ),
    "gpt_bigcode with MHA": (
        "gpt_bigcode",
        GPT2 | {"multi_query": False, "activation_function": "gelu"},
    ),
    "gpt_neox sequential and tied": (
        "gpt_neox",
        create_rope_config("linear", NEOX, factor=2.0, partial_rotary_factor=1.0)
        | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}
        | {"hidden_act": "gelu_fast"},
    ),
    "opt with post-LN and projected embeddings": (
        "opt",
        OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 20},
    ),
    "opt without biases, norm weights or a final norm": (
        "opt",
        OPT
        | {"enable_bias": False, "layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True}
        | {"activation_function": "gelu"},
    ),
    "olmo2 with biases": ("olmo2", LLAMA | {"attention_bias": True}),
    "olmo tied and unclipped": ("olmo", LLAMA | {"tie_word_embeddings": True}),
    "smollm3 with explicit no_rope_layers": ("smollm3", LLAMA | {"no_rope_layers": [0, 1]}),
    "mistral with layer_types": ("mistral", LLAMA | MIXED_WINDOWS),
    "qwen3_5 with another activation and convolution, and full RoPE": (
        "qwen3_5_text",
        create_rope_config("linear", QWEN3_5, factor=2.0, partial_rotary_factor=1.0)
        | {"hidden_act": "gelu", "linear_conv_kernel_dim": 2, "linear_num_key_heads": 6},
    ),
    "qwen3_5 without linear attention": ("qwen3_5_text", QWEN3_5 | {"layer_types": ["full_attention"] * 2}),
    "multimodal ministral3": (
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": VISION},
    ),
    "multimodal gemma4 with scaled proportional RoPE": (
        "gemma4",
        {
            "text_config": GEMMA4
            | {"hidden_activation": "silu", "rms_norm_eps": 0.01}
            | {
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                    "full_attention": {"rope_type": "proportional", "rope_theta": 100.0}
                    | {"partial_rotary_factor": 0.6, "factor": 2.0},
                }
            },
            "vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4},
            "audio_config": {
                "num_hidden_layers": 1,
                "hidden_size": 8,
                "num_attention_heads": 1,
                "output_proj_dims": 8,
            },
        },
    ),
}


@pytest.fixture(autouse=True)
def disable_llvm_optimizations(monkeypatch):
    """Compilation takes most of these tests' time. XLA's own passes still run."""
    options = STREAMING_BACKEND.compiler_options | {"xla_backend_optimization_level": 0}
    monkeypatch.setattr(Backend, "compiler_options", options)


def create_model_pair(directory, family, hf_config, **options):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if "text_config" in hf_config else AutoModelForCausalLM
    model = auto_class.from_config(AutoConfig.for_model(family, **copy.deepcopy(hf_config)))
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for weight in (*model.parameters(), *scalars):
            weight += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.15)
        # The initial values would make a recurrent state decay within one token.
        for weight in (x for name, x in model.named_parameters() if name.endswith("A_log")):
            weight.uniform_(-6, 0)
    model.save_pretrained(directory, max_shard_size="50KB")
    # Only eager attention applies Gemma 2's softcap.
    return auto_class.from_pretrained(directory, attn_implementation="eager"), jaxkv.load(
        directory, **options
    )


def compute_reference_logits(model, tokens):
    import torch

    return model(torch.tensor([tokens]), use_cache=False).logits[0].detach().numpy()


def assert_logits_match(lm, reference, tokens):
    np.testing.assert_allclose(
        lm.logits(tokens), compute_reference_logits(reference, tokens), atol=1e-4, rtol=0
    )


def assert_greedy_tokens_match(lm, reference, prompts, counts):
    """With teacher forcing, each token must be the argmax of transformers' logits for its sequence alone."""
    requests = [{"prompt": x, "max_new_tokens": count} for x, count in zip(prompts, counts, strict=True)]
    completions = lm.generate(requests, temperature=0, ignore_eos=True)
    for prompt, completion, count in zip(prompts, completions, counts, strict=True):
        expected = compute_reference_logits(reference, prompt + completion.tokens[:-1])[-count:]
        assert completion.tokens == expected.argmax(-1).tolist()
    assert len({token for completion in completions for token in completion.tokens}) > 2


def assert_export_matches(lm, reference, directory, sequences=(PROMPT,)):
    from transformers import AutoModelForCausalLM

    jaxkv.export(lm, directory)
    exported, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values())
    for tokens in sequences:
        actual, expected = (compute_reference_logits(model, tokens) for model in (exported, reference))
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
    assert jax.tree.all(jax.tree.map(np.array_equal, jaxkv.load(directory).variables, lm.variables))


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_logits_greedy_tokens_export_and_sizes(tmp_path, family):
    # An untied head keeps a random model from repeating one token.
    hf_config = FAMILY_CONFIGS[family] | {"tie_word_embeddings": False}
    reference, lm = create_model_pair(tmp_path / "source", family, hf_config, max_batch=2)
    assert_logits_match(lm, reference, create_random_tokens(32))
    # The third request reuses the batch index of the second, and all of them pass a window of 8.
    prompts = [create_random_tokens(length, seed=length) for length in (17, 12, 10)]
    assert_greedy_tokens_match(lm, reference, prompts, [15, 4, 9])
    assert_export_matches(lm, reference, tmp_path / "exported")
    size = jaxkv.cache_size(tmp_path / "source", batch=2, context=32)
    assert size.allocated_bytes == sum(
        x.nbytes for x in jax.tree.leaves(allocate(lm.get_cache_layout(2, 32)))
    )
    assert size.weight_bytes == lm.weight_bytes


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_logits_and_export(tmp_path, name):
    reference, lm = create_model_pair(tmp_path / "source", *VARIANTS[name])
    assert_logits_match(lm, reference, PROMPT)
    assert_export_matches(lm, reference, tmp_path / "exported")


def test_unused_kv_weights_of_shared_layers_are_ignored(tmp_path):
    _, lm = create_model_pair(tmp_path / "source", "gemma4_text", GEMMA4 | KV_SHARING)
    jaxkv.export(lm, tmp_path / "exported")
    path = tmp_path / "exported" / "model.safetensors"
    unused = {
        f"model.layers.3.self_attn.{name}.weight": np.ones(1) for name in ("k_proj", "v_proj", "k_norm")
    }
    save_file(load_file(path) | unused, path)
    assert jax.tree.all(jax.tree.map(np.array_equal, jaxkv.load(path.parent).variables, lm.variables))


def test_multimodal_qwen3_5_matches_over_several_chunks(tmp_path):
    rope = {
        "factor": 4.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
    hf_config = {
        "text_config": create_rope_config("yarn", QWEN3_5, **rope),
        "vision_config": vision | {"num_position_embeddings": 4, "patch_size": 2},
        "tie_word_embeddings": True,
    }
    reference, lm = create_model_pair(tmp_path / "source", "qwen3_5", hf_config)
    assert_logits_match(lm, reference, create_random_tokens(150))
    assert_export_matches(lm, reference, tmp_path / "exported")
    assert (
        jaxkv.cache_size(tmp_path / "source", context=32).allocated_bytes == lm.get_cache_layout(1, 32).nbytes
    )
    # Published checkpoints also have a multi-token prediction head.
    path = tmp_path / "exported" / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": np.ones(1)}, path)
    assert jaxkv.load(path.parent).config == lm.config


def create_longrope_config(**parameters):
    factors = {"short_factor": [1.1, 1.3, 1.6], "long_factor": [1.5, 3.0, 7.0]}
    return (
        DERIVED_HEAD_DIM
        | {"original_max_position_embeddings": 20, "partial_rotary_factor": 0.75}
        | {"rope_scaling": {"type": "longrope", **factors, **parameters}}
    )


def test_longrope_matches_on_both_sides_of_the_original_context(tmp_path):
    reference, lm = create_model_pair(tmp_path / "source", "phi3", create_longrope_config(), max_batch=2)
    tokens = create_random_tokens(32)
    assert_logits_match(lm, reference, tokens[:20])
    assert_greedy_tokens_match(lm, reference, [tokens[:11]], [9])
    for call in (lambda: lm.logits(tokens[:21]), lambda: lm.generate(tokens[:11], max_new_tokens=10)):
        with pytest.raises(jaxkv.JaxkvError, match="limit of 20; load the model with a context above 20"):
            call()

    # transformers also uses the long factors at every position of a sequence above 20 tokens.
    extended = lm.with_options(context=32)
    assert_logits_match(extended, reference, tokens[:21])
    assert_greedy_tokens_match(extended, reference, [tokens[:17], tokens[1:13], tokens[2:23]], [15, 10, 4])
    for index, model in enumerate((lm, extended)):
        assert_export_matches(model, reference, tmp_path / str(index), (tokens[:20], tokens))


@pytest.mark.parametrize("parameters", [{"factor": 3.0}, {"attention_factor": 0.8}])
def test_longrope_amplitude_matches(tmp_path, parameters):
    reference, lm = create_model_pair(tmp_path / "source", "phi3", create_longrope_config(**parameters))
    assert_logits_match(lm, reference, PROMPT)
    assert_export_matches(lm, reference, tmp_path / "exported")
