"""Model families as data: how transformers' config fields and tensor names map to jaxkv's decoder."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import PositiveFloat, Table, drop_unset, validate_value
from jaxkv.errors import JaxkvError, create_unknown_name_error

type HFConfig = Mapping[str, Any]  # a parsed config.json

SLIDING_ATTENTION, FULL_ATTENTION = "sliding_attention", "full_attention"
LINEAR_ATTENTION = "linear_attention"
# From `ModelConfig` field to config.json key, for a model that has layers of that type.
DELTANET_KEYS = {
    "deltanet_key_heads": "linear_num_key_heads",
    "deltanet_value_heads": "linear_num_value_heads",
    "deltanet_key_dim": "linear_key_head_dim",
    "deltanet_value_dim": "linear_value_head_dim",
    "deltanet_conv_size": "linear_conv_kernel_dim",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """The mapping between one transformers `model_type` and jaxkv's config fields and weight names."""

    architecture: str  # the name of transformers' model class
    config_keys: Mapping[str, str]  # from `ModelConfig` field to config.json key
    fixed_values: Mapping[str, object]  # the `ModelConfig` fields that are constant in this family
    tensor_prefix: str  # the prefix of every tensor name except the LM head's
    layer_prefix: str
    model_modules: Mapping[str, str]  # from transformers module to jaxkv weight, outside the layers
    layer_modules: Mapping[str, str]  # the same within a layer; a fused module lists its weights
    derive_values: Callable[[HFConfig], Table] = lambda _: {}  # computes further `ModelConfig` fields
    # The config.json keys of which jaxkv implements only one value.
    required_values: Mapping[str, object] = dataclasses.field(default_factory=dict)
    validate_config: Callable[[HFConfig], None] = lambda _: None  # raises for other unsupported configs
    upgrade_config: Callable[[HFConfig], HFConfig] = lambda x: x  # for a form that transformers misreads
    reads_per_layer_config: bool = False  # `derive_values` interprets that key
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    partial_rope_types: tuple[str, ...] = ()  # those with which the family reads partial_rotary_factor
    is_export_candidate: Callable[[ModelConfig], bool] = lambda _: True
    head_module: str = "lm_head"
    position_offset: int = 0  # the row of the position embeddings that the first token reads
    unsuffixed_tensors: tuple[str, ...] = ()  # the ends of the tensor names that have no ".weight"
    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    # The values of `layer_modules` whose tensor has one consecutive group of rows for each KV head.
    head_major_weights: tuple[str, ...] = ()
    query_head_major_weights: tuple[str, ...] = ()  # the same, with a group for each query head
    # With `q_lora_rank`, the modules of `layer_modules` that have another name.
    low_rank_module_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Whether MLA's RoPE pairs adjacent channels. jaxkv pairs channel i with channel i + half.
    has_interleaved_rope: Callable[[HFConfig], bool] = lambda _: False
    # Of tensors that are not weights: older versions of transformers saved these buffers.
    buffer_suffixes: tuple[str, ...] = tuple(
        f"{module}.{buffer}"
        for module in ("rotary_emb", "rotary_emb_local")
        for buffer in ("inv_freq", "original_inv_freq", "cos_cached", "sin_cached")
    )


def derive_family(parent: Family, architecture: str, **changes: Any) -> Family:
    """A copy of `parent` with `changes`. A mapping is merged into the parent's, and None removes an entry."""
    for name, change in changes.items():
        if isinstance(change, Mapping):
            changes[name] = drop_unset(getattr(parent, name) | change)
    return dataclasses.replace(parent, architecture=architecture, **changes)


def _nest_olmo3_rope(hf_config: HFConfig) -> HFConfig:
    """Early transformers 5 saved one table of `rope_parameters`, with the global layers' scaling."""
    parameters = hf_config.get("rope_parameters")
    if not isinstance(parameters, dict) or "rope_type" not in parameters:
        return hf_config
    unscaled = drop_unset({"rope_type": "default", "rope_theta": parameters.get("rope_theta")})
    nested = {"rope_parameters": {FULL_ATTENTION: parameters, SLIDING_ATTENTION: unscaled}}
    legacy_keys = "rope_theta", "rope_scaling"
    return {key: x for key, x in hf_config.items() if x is not None or key not in legacy_keys} | nested


def _require_ungrouped_heads(hf_config: HFConfig) -> None:
    """transformers' MLA expands the latent to a key and a value for every query head."""
    kv_heads, heads = hf_config["num_key_value_heads"], hf_config["num_attention_heads"]
    if kv_heads != heads:
        raise JaxkvError(f"num_kv_heads (num_key_value_heads) must equal num_heads ({heads}), not {kv_heads}")


def _validate_deepseek_config(hf_config: HFConfig) -> None:
    dense_count, layer_count = hf_config["first_k_dense_replace"] or 0, hf_config["num_hidden_layers"]
    if dense_count < layer_count:
        raise JaxkvError(
            f"jaxkv cannot run a mixture of experts: first_k_dense_replace ({dense_count}) is less than "
            f"num_hidden_layers ({layer_count})"
        )
    _require_ungrouped_heads(hf_config)


def _validate_granite_hybrid_config(hf_config: HFConfig) -> None:
    if hf_config["num_local_experts"]:
        raise JaxkvError(
            f"jaxkv cannot run a mixture of experts: num_local_experts is {hf_config['num_local_experts']}"
        )
    for layer_type in set(hf_config["layer_types"]) - {FULL_ATTENTION}:
        raise JaxkvError(f"jaxkv cannot run Granite's Mamba layers: layer_types has {layer_type!r}")
    if (positions := hf_config["position_embedding_type"]) != "rope":
        raise JaxkvError(f'position_embedding_type must be "rope", not {positions!r}')


def _derive_opt_values(hf_config: HFConfig) -> Table:
    is_pre_norm, embedding_size = hf_config["do_layer_norm_before"], hf_config["word_embed_proj_dim"]
    return {
        "norm_position": "input" if is_pre_norm else "residual",
        "final_norm": is_pre_norm and not hf_config["_remove_final_layer_norm"],
        "embedding_size": None if embedding_size == hf_config["hidden_size"] else embedding_size,
    }


def _derive_smollm3_values(hf_config: HFConfig) -> Table:
    uses_rope = hf_config["no_rope_layers"][: hf_config["num_hidden_layers"]]  # 1 means RoPE
    if len(uses_rope) < hf_config["num_hidden_layers"]:
        raise JaxkvError(f"no_rope_layers has {len(uses_rope)} values, and needs one for each layer")
    return {"layers_without_rope": [index for index, value in enumerate(uses_rope) if not value]}


def _derive_ministral3_values(hf_config: HFConfig) -> Table:
    parameters = hf_config["rope_parameters"]
    slope, interval = (
        parameters.get("llama_4_scaling_beta"),
        parameters.get("original_max_position_embeddings"),
    )
    return {"query_scale_slope": slope, "query_scale_interval": interval} if slope else {}


def _derive_gemma4_values(hf_config: HFConfig) -> Table:
    overrides = {int(index): table for index, table in (hf_config.get("per_layer_config") or {}).items()}
    for key in {key for table in overrides.values() for key in table} - {"head_dim", "num_key_value_heads"}:
        raise JaxkvError(f"per_layer_config sets {key}, which jaxkv does not implement")
    layers = [{**hf_config, **overrides.get(index, {})} for index in range(hf_config["num_hidden_layers"])]
    head_dims: dict[str, int] = {}
    for layer_type, layer in zip(hf_config["layer_types"], layers, strict=True):
        if head_dims.setdefault(layer_type, layer["head_dim"]) != layer["head_dim"]:
            raise JaxkvError(f"per_layer_config must give all {layer_type} layers the same head_dim")
    head_dim = head_dims.get(SLIDING_ATTENTION, head_dims[FULL_ATTENTION])
    embedding_size, shared_count = (
        hf_config.get("hidden_size_per_layer_input"),
        hf_config["num_kv_shared_layers"],
    )
    if embedding_size and hf_config["vocab_size_per_layer_input"] != hf_config["vocab_size"]:
        raise JaxkvError(f"vocab_size_per_layer_input must equal vocab_size ({hf_config['vocab_size']})")
    has_wide_mlp = shared_count and hf_config["use_double_wide_mlp"]
    return _GEMMA.derive_values(hf_config) | {
        "num_kv_heads": [layer["num_key_value_heads"] for layer in layers],
        "head_dim": head_dim,
        "global_head_dim": None if head_dims[FULL_ATTENTION] == head_dim else head_dims[FULL_ATTENTION],
        "per_layer_embedding_size": embedding_size or None,
        "kv_shared_layers": shared_count or None,
        "kv_shared_mlp_size": 2 * hf_config["intermediate_size"] if has_wide_mlp else None,
    }


def _derive_qwen3_5_values(hf_config: HFConfig) -> Table:
    layer_types = hf_config["layer_types"]
    for layer_type in set(layer_types) - {LINEAR_ATTENTION, FULL_ATTENTION}:
        raise create_unknown_name_error("layer type", layer_type, (LINEAR_ATTENTION, FULL_ATTENTION))
    layers = [index for index, layer_type in enumerate(layer_types) if layer_type == LINEAR_ATTENTION]
    sizes = {field: hf_config[key] for field, key in DELTANET_KEYS.items()}
    return {"deltanet_layers": layers, **sizes} if layers else {}


_LLAMA_BASE = Family(
    "",
    config_keys={
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "mlp_size": "intermediate_size",
        "vocab_size": "vocab_size",
        "max_context": "max_position_embeddings",
        "norm_eps": "rms_norm_eps",
        "activation": "hidden_act",
        "tie_embeddings": "tie_word_embeddings",
    },
    fixed_values={},
    tensor_prefix="model.",
    layer_prefix="layers",
    model_modules={"embed_tokens": "embedding", "norm": "final_norm"},
    layer_modules={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "self_attn.o_proj": "output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "gate",
        "mlp.up_proj": "up",
        "mlp.down_proj": "down",
    },
)
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_WINDOW = {"window": "sliding_window"}
_QK_NORMS = {"self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"}

_GEMMA = derive_family(
    _LLAMA_BASE,
    "GemmaForCausalLM",
    config_keys=_ATTENTION_BIAS,
    fixed_values={"norm_offset": True},
    derive_values=lambda hf_config: {"embed_scale": hf_config["hidden_size"] ** 0.5},
    required_values={"use_bidirectional_attention": False},
)
_GEMMA2 = derive_family(
    _GEMMA,
    "Gemma2ForCausalLM",
    config_keys=_WINDOW
    | {
        "activation": "hidden_activation",
        "attention_softcap": "attn_logit_softcapping",
        "logit_softcap": "final_logit_softcapping",
    },
    fixed_values={"post_norms": True},
    derive_values=lambda hf_config: (
        _GEMMA.derive_values(hf_config) | {"attention_scale": hf_config["query_pre_attn_scalar"] ** -0.5}
    ),
    layer_modules={
        "post_attention_layernorm": "attention_post_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_post_norm",
    },
)
_GPT2 = Family(
    "GPT2LMHeadModel",
    config_keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_heads": "n_head",
        "mlp_size": "n_inner",
        "vocab_size": "vocab_size",
        "max_context": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation_function",
        "tie_embeddings": "tie_word_embeddings",
    },
    fixed_values={"norm": "layer", "positions": "learned", "gated_mlp": False}
    | dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True),
    derive_values=lambda hf_config: {} if hf_config["scale_attn_weights"] else {"attention_scale": 1.0},
    required_values={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    tensor_prefix="transformer.",
    layer_prefix="h",
    model_modules={"wte": "embedding", "wpe": "positions", "ln_f": "final_norm"},
    layer_modules={
        "ln_1": "attention_norm",
        "attn.c_attn": "query key value",
        "attn.c_proj": "output",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "up",
        "mlp.c_proj": "down",
    },
    transposed=True,
    buffer_suffixes=(".attn.bias", ".attn.masked_bias", "transformer.bias"),
)
_GEMMA4 = derive_family(
    _GEMMA2,
    "Gemma4ForCausalLM",
    config_keys={"attention_softcap": None, "global_shared_kv_projection": "attention_k_eq_v"},
    fixed_values={"norm_offset": False, "attention_scale": 1.0}
    | dict.fromkeys(("qk_norm", "value_norm", "output_scale"), True),
    derive_values=_derive_gemma4_values,
    required_values={"use_bidirectional_attention": "vision", "enable_moe_block": False},
    reads_per_layer_config=True,
    rope_types=(*_LLAMA_BASE.rope_types, "proportional"),
    partial_rope_types=("proportional",),
    is_export_candidate=lambda config: bool(config.value_norm),
    model_modules={
        "embed_tokens_per_layer": "per_layer_embedding",
        "per_layer_model_projection": "per_layer_projection",
        "per_layer_projection_norm": "per_layer_norm",
    },
    layer_modules=_QK_NORMS
    | {
        "per_layer_input_gate": "per_layer_gate",
        "per_layer_projection": "per_layer_output",
        "post_per_layer_input_norm": "per_layer_post_norm",
        "layer_scalar": "output_scale",
    },
    unsuffixed_tensors=("layer_scalar",),
)
_GPT_NEOX = Family(
    "GPTNeoXForCausalLM",
    config_keys=drop_unset({**_LLAMA_BASE.config_keys, "num_kv_heads": None, "head_dim": None})
    | _ATTENTION_BIAS
    | {"norm_eps": "layer_norm_eps", "parallel_residual": "use_parallel_residual"},
    fixed_values={"norm": "layer", "gated_mlp": False, "mlp_bias": True},
    partial_rope_types=_LLAMA_BASE.rope_types,
    tensor_prefix="gpt_neox.",
    layer_prefix="layers",
    head_module="embed_out",
    model_modules={"embed_in": "embedding", "final_layer_norm": "final_norm"},
    layer_modules={
        "input_layernorm": "attention_norm",
        "attention.query_key_value": "query key value",
        "attention.dense": "output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.dense_h_to_4h": "up",
        "mlp.dense_4h_to_h": "down",
    },
    head_major_weights=("query key value",),
    buffer_suffixes=(*_LLAMA_BASE.buffer_suffixes, ".attention.bias", ".attention.masked_bias"),
)
_OPT = Family(
    "OPTForCausalLM",
    config_keys=drop_unset(
        {**_LLAMA_BASE.config_keys, **dict.fromkeys(("num_kv_heads", "head_dim", "norm_eps"))}
    )
    | {
        "mlp_size": "ffn_dim",
        "activation": "activation_function",
        "norm_weights": "layer_norm_elementwise_affine",
    }
    | dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), "enable_bias"),
    fixed_values={"norm": "layer", "positions": "learned", "gated_mlp": False},
    derive_values=_derive_opt_values,
    tensor_prefix="model.",
    layer_prefix="decoder.layers",
    position_offset=2,
    model_modules={
        "decoder.embed_tokens": "embedding",
        "decoder.embed_positions": "positions",
        "decoder.project_in": "input_projection",
        "decoder.project_out": "output_projection",
        "decoder.final_layer_norm": "final_norm",
    },
    layer_modules={
        "self_attn_layer_norm": "attention_norm",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "self_attn.out_proj": "output",
        "final_layer_norm": "mlp_norm",
        "fc1": "up",
        "fc2": "down",
    },
)
_OLMO2 = derive_family(
    _LLAMA_BASE,
    "Olmo2ForCausalLM",
    config_keys=_ATTENTION_BIAS,
    fixed_values={"norm_position": "none", "post_norms": True, "qk_norm": True, "qk_norm_across_heads": True},
    layer_modules=_QK_NORMS
    | {"post_attention_layernorm": "attention_post_norm", "post_feedforward_layernorm": "mlp_post_norm"},
)
_GRANITE = derive_family(
    _LLAMA_BASE,
    "GraniteForCausalLM",
    config_keys=_ATTENTION_BIAS
    | {
        "mlp_bias": "mlp_bias",
        "embed_scale": "embedding_multiplier",
        "attention_scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
    },
    derive_values=lambda hf_config: {
        "logit_scale": 1 / validate_value("logits_scaling", hf_config["logits_scaling"], PositiveFloat)
    },
)
_DEEPSEEK_V3 = derive_family(
    _LLAMA_BASE,
    "DeepseekV3ForCausalLM",
    config_keys={
        "head_dim": "qk_nope_head_dim",
        "rope_head_dim": "qk_rope_head_dim",
        "value_head_dim": "v_head_dim",
        "kv_lora_rank": "kv_lora_rank",
        "q_lora_rank": "q_lora_rank",
    },
    required_values={"attention_bias": False},
    validate_config=_validate_deepseek_config,
    layer_modules={
        "self_attn.k_proj": None,
        "self_attn.v_proj": None,
        "self_attn.kv_a_proj_with_mqa": "latent",
        "self_attn.kv_a_layernorm": "latent_norm",
        "self_attn.kv_b_proj": "key_up value_up",
        "self_attn.q_a_proj": "query_latent",
        "self_attn.q_a_layernorm": "query_latent_norm",
    },
    low_rank_module_names={"self_attn.q_proj": "self_attn.q_b_proj"},
    head_major_weights=("query", "key_up value_up"),
    has_interleaved_rope=lambda hf_config: bool(hf_config.get("rope_interleave", True)),
)
_QWEN3_5 = derive_family(
    _LLAMA_BASE,
    "Qwen3_5ForCausalLM",
    config_keys={"attention_gate_bias": "attention_bias"} | _ATTENTION_BIAS,
    fixed_values=dict.fromkeys(("norm_offset", "qk_norm", "attention_gate"), True),
    derive_values=_derive_qwen3_5_values,
    required_values={"attn_output_gate": True},
    partial_rope_types=_LLAMA_BASE.rope_types,
    is_export_candidate=lambda config: bool(config.attention_gate or config.deltanet_layers),
    layer_modules=_QK_NORMS
    | {
        "self_attn.q_proj": "query output_gate",
        "linear_attn.in_proj_qkv": "deltanet_qkv",
        "linear_attn.in_proj_z": "deltanet_gate",
        "linear_attn.in_proj_b": "deltanet_beta",
        "linear_attn.in_proj_a": "deltanet_step",
        "linear_attn.dt_bias": "deltanet_step_offset",
        "linear_attn.A_log": "deltanet_log_rate",
        "linear_attn.conv1d": "deltanet_conv",
        "linear_attn.norm": "deltanet_norm",
        "linear_attn.out_proj": "deltanet_output",
    },
    unsuffixed_tensors=("dt_bias", "A_log"),
    query_head_major_weights=("query output_gate",),
)

# By transformers' `model_type`.
FAMILIES = {
    "llama": derive_family(
        _LLAMA_BASE, "LlamaForCausalLM", config_keys=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"}
    ),
    "mistral": derive_family(_LLAMA_BASE, "MistralForCausalLM", config_keys=_WINDOW),
    "qwen2": derive_family(
        _LLAMA_BASE, "Qwen2ForCausalLM", config_keys=_WINDOW, fixed_values={"qkv_bias": True}
    ),
    "qwen3": derive_family(
        _LLAMA_BASE,
        "Qwen3ForCausalLM",
        config_keys=_WINDOW | _ATTENTION_BIAS,
        fixed_values={"qk_norm": True},
        layer_modules=_QK_NORMS,
    ),
    "qwen3_5_text": _QWEN3_5,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": derive_family(
        _GEMMA2,
        "Gemma3ForCausalLM",
        config_keys={"attention_softcap": None},
        fixed_values={"qk_norm": True},
        layer_modules=_QK_NORMS,
    ),
    "phi3": derive_family(
        _LLAMA_BASE,
        "Phi3ForCausalLM",
        config_keys=_WINDOW,
        rope_types=("default", "longrope"),
        partial_rope_types=("default", "longrope"),
        layer_modules=dict.fromkeys(
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        )
        | {"self_attn.qkv_proj": "query key value", "mlp.gate_up_proj": "gate up"},
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": derive_family(
        _GPT2,
        "GPTBigCodeForCausalLM",
        derive_values=lambda hf_config: (
            _GPT2.derive_values(hf_config) | {"num_kv_heads": 1 if hf_config["multi_query"] else None}
        ),
        transposed=False,
        head_major_weights=("query key value",),
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v2": derive_family(
        _DEEPSEEK_V3,
        "DeepseekV2ForCausalLM",
        config_keys={"mlp_bias": "mlp_bias"},
        has_interleaved_rope=lambda _: True,
    ),
    "youtu": derive_family(_DEEPSEEK_V3, "YoutuForCausalLM", validate_config=_require_ungrouped_heads),
    "gpt_neox": _GPT_NEOX,
    "opt": _OPT,
    "olmo": derive_family(
        _LLAMA_BASE,
        "OlmoForCausalLM",
        config_keys=_ATTENTION_BIAS | {"norm_eps": None, "qkv_clip": "clip_qkv"},
        fixed_values={"norm": "layer", "norm_weights": False},
    ),
    "olmo2": _OLMO2,
    "olmo3": derive_family(_OLMO2, "Olmo3ForCausalLM", config_keys=_WINDOW, upgrade_config=_nest_olmo3_rope),
    "ministral": derive_family(_LLAMA_BASE, "MinistralForCausalLM", config_keys=_WINDOW),
    "ministral3": derive_family(
        _LLAMA_BASE,
        "Ministral3ForCausalLM",
        config_keys=_WINDOW,
        derive_values=_derive_ministral3_values,
        is_export_candidate=lambda config: bool(config.query_scale_slope),
    ),
    "smollm3": derive_family(
        _LLAMA_BASE,
        "SmolLM3ForCausalLM",
        config_keys=_WINDOW | _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
        derive_values=_derive_smollm3_values,
        is_export_candidate=lambda config: bool(config.layers_without_rope),
    ),
    "granite": _GRANITE,
    "granitemoehybrid": derive_family(
        _GRANITE,
        "GraniteMoeHybridForCausalLM",
        config_keys={"mlp_size": "shared_intermediate_size", "mlp_bias": None},
        validate_config=_validate_granite_hybrid_config,
        is_export_candidate=lambda _: False,  # "granite" is equivalent
        layer_modules=dict.fromkeys(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))
        | {"shared_mlp.input_linear": "gate up", "shared_mlp.output_linear": "down"},
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": derive_family(
        _GEMMA4,
        "Gemma4UnifiedForCausalLM",
        is_export_candidate=lambda _: False,  # "gemma4_text" is equivalent
    ),
}
# The model types of which only the text decoder is loaded, each with that decoder's usual model type.
MULTIMODAL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
}

# From transformers' activation names to jaxkv's.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
