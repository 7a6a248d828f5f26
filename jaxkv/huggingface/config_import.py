"""Converts a Hugging Face config to a `ModelConfig`, and rejects options that jaxkv does not implement."""

import math

from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import PositiveFloat, Table, drop_unset, validate_value
from jaxkv.errors import JaxkvError, create_unknown_name_error
from jaxkv.huggingface.config_files import decode_floats, is_quantized
from jaxkv.huggingface.families import (
    ACTIVATIONS,
    FAMILIES,
    FULL_ATTENTION,
    MULTIMODAL_TYPES,
    SLIDING_ATTENTION,
    Family,
    HFConfig,
)
from jaxkv.huggingface.hub import import_transformers

_NUMERIC_ROPE_KEYS = {"factor", "original_max_position_embeddings", "mscale", "mscale_all_dim"}


def import_config(hf_config: HFConfig) -> tuple[Family, ModelConfig]:
    """The family and config of a parsed `config.json`."""
    if is_quantized(hf_config):
        raise JaxkvError("this checkpoint is quantized: load the unquantized model")
    if text_type := MULTIMODAL_TYPES.get(str(hf_config.get("model_type"))):
        if not hf_config.get("text_config") and "num_hidden_layers" in hf_config:
            raise JaxkvError(
                f'this multimodal config has no text_config: its model_type must be "{text_type}"'
            )
        multimodal_config = _fill_defaults(hf_config)
        hf_config = multimodal_config["text_config"] | {
            "tie_word_embeddings": multimodal_config["tie_word_embeddings"]
        }
    model_type = hf_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise JaxkvError(f"jaxkv cannot run the architecture {model_type!r}; it runs {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    hf_config = _fill_defaults(family.upgrade_config(hf_config))
    uniform_layers = {} if family.reads_per_layer_config else {"per_layer_config": None}
    for option, value in {**uniform_layers, **family.required_values, "is_causal": True}.items():
        if hf_config.get(option) not in (None, value):
            raise JaxkvError(
                f"the config sets {option} = {hf_config[option]!r}, which jaxkv does not implement"
            )
    family.validate_config(hf_config)

    jaxkv_config: Table = {field: hf_config.get(name) for field, name in family.config_keys.items()}
    if jaxkv_config["activation"] not in ACTIVATIONS:
        raise create_unknown_name_error("activation", jaxkv_config["activation"], ACTIVATIONS)
    for name in ("hidden_size", "query_pre_attn_scalar"):  # `derive_values` takes their square roots
        validate_value(name, hf_config.get(name), PositiveFloat | None)
    jaxkv_config |= {
        "activation": ACTIVATIONS[jaxkv_config["activation"]],
        **family.fixed_values,
        **family.derive_values(hf_config),
    }
    if jaxkv_config.get("window") and (layer_types := hf_config.get("layer_types")):
        for layer_type in set(layer_types) - {SLIDING_ATTENTION, FULL_ATTENTION}:
            raise create_unknown_name_error("layer type", layer_type, (SLIDING_ATTENTION, FULL_ATTENTION))
        if SLIDING_ATTENTION in layer_types:
            jaxkv_config["global_layers"] = [
                index for index, name in enumerate(layer_types) if name == FULL_ATTENTION
            ]
        else:
            jaxkv_config["window"] = None
    if jaxkv_config.get("positions", "rope") == "rope":
        parameters = hf_config["rope_parameters"]
        jaxkv_config["rope"] = rope = _import_rope(parameters.get(FULL_ATTENTION, parameters), hf_config)
        if SLIDING_ATTENTION in parameters:
            jaxkv_config["window_rope"] = _import_rope(parameters[SLIDING_ATTENTION], hf_config)
        if rope.scaling == "yarn":  # Qwen's configs enable YaRN without raising max_position_embeddings
            jaxkv_config["max_context"] = max(jaxkv_config["max_context"], rope.extended_context)
    config = ModelConfig(**drop_unset(jaxkv_config))
    if config.kv_lora_rank and (mscale := hf_config["rope_parameters"].get("mscale_all_dim")):
        # With MLA, YaRN also scales the channels that do not rotate.
        multiplier = (1 + compute_mscale_slope(config.rope.factor) * mscale) ** 2
        config = config.replace(attention_scale=config.score_scale * multiplier)
    return family, config


def predict_config(hf_config: HFConfig) -> ModelConfig:
    """The config that loading is expected to give, for a caller that does not read the weights.

    Most multimodal classes tie the embeddings by default, and loading unties them if the checkpoint has its
    own LM head. Without the weights, only the text decoder's config indicates that head.
    """
    config = import_config(hf_config)[1]
    if hf_config["model_type"] in MULTIMODAL_TYPES and hf_config.get("tie_word_embeddings") is None:
        is_decoder_tied = _fill_defaults(hf_config)["text_config"]["tie_word_embeddings"]
        return config.replace(tie_embeddings=config.tie_embeddings and is_decoder_tied)
    return config


def compute_mscale_slope(factor: float) -> float:
    """YaRN multiplies queries and keys by 1 + `mscale` x this value."""
    return 0.1 * math.log(max(factor, 1))


def compute_longrope_amplitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), max(original_context, 2)))


def _fill_defaults(hf_config: HFConfig) -> Table:
    """`hf_config` with the family's defaults filled in and legacy keys updated, by transformers."""
    config_class = import_transformers().CONFIG_MAPPING[hf_config["model_type"]]
    try:
        return config_class.from_dict(decode_floats(hf_config)).to_dict()
    except Exception as error:  # the exception type depends on the validator
        raise JaxkvError(f"config.json is not valid: {' '.join(str(error).split())}") from None


def _import_rope(raw_parameters: HFConfig, hf_config: HFConfig) -> RopeConfig:
    parameters = drop_unset(raw_parameters)
    rope_type = parameters.get("rope_type", "default")
    model_type = hf_config["model_type"]
    family = FAMILIES[model_type]
    if rope_type not in family.rope_types:
        raise JaxkvError(
            f"the RoPE type {rope_type!r} is not implemented for {model_type}; "
            f"jaxkv has {', '.join(family.rope_types)}"
        )
    for name in parameters.keys() & _NUMERIC_ROPE_KEYS:  # transformers only warns if these are invalid
        validate_value(name, parameters[name], float if name.startswith("mscale") else PositiveFloat)
    if rope_type in ("linear", "llama3") and "factor" not in parameters:
        raise JaxkvError(f"{rope_type} RoPE scaling needs a factor")
    jaxkv_config: Table = {"theta": parameters.get("rope_theta")}
    fraction = parameters.get("partial_rotary_factor", 1.0)
    if fraction != 1 and rope_type not in family.partial_rope_types:
        raise JaxkvError(f"partial_rotary_factor is not implemented for {model_type} with {rope_type} RoPE")
    if rope_type != "default":
        jaxkv_config |= {"scaling": rope_type, "factor": parameters.get("factor", 1.0)}
    if rope_type in ("llama3", "yarn", "longrope"):
        jaxkv_config["original_context"] = parameters.get(
            "original_max_position_embeddings", hf_config["max_position_embeddings"]
        )
    if rope_type == "longrope":
        factor = hf_config["max_position_embeddings"] / jaxkv_config["original_context"]
        amplitude = compute_longrope_amplitude(
            parameters.get("factor", factor), jaxkv_config["original_context"]
        )
        jaxkv_config |= {
            "factor": factor,
            "short_factors": parameters.get("short_factor"),
            "long_factors": parameters.get("long_factor"),
            "amplitude": parameters.get("attention_factor", amplitude),
        }
    if rope_type == "llama3":
        jaxkv_config |= {
            "slow_turns": parameters.get("low_freq_factor"),
            "fast_turns": parameters.get("high_freq_factor"),
        }
    if rope_type == "yarn":
        factor = parameters.get(
            "factor", hf_config["max_position_embeddings"] / jaxkv_config["original_context"]
        )
        mscale, mscale_all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
        mscale, mscale_all_dim = (mscale, mscale_all_dim) if mscale and mscale_all_dim else (1, 0)
        slope = compute_mscale_slope(factor)
        jaxkv_config |= {
            "factor": factor,
            "slow_turns": parameters.get("beta_slow") or 1,
            "fast_turns": parameters.get("beta_fast") or 32,
            "whole_channels": hf_config["rope_parameters"].get("truncate", True),
            "amplitude": parameters.get(
                "attention_factor", (1 + slope * mscale) / (1 + slope * mscale_all_dim)
            ),
        }
    return RopeConfig(**jaxkv_config, fraction=fraction)
