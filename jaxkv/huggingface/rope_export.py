"""Writes a model's RoPE settings as the keys of a config.json.

A family that transformers 4 has gets that version's keys, which version 5 also reads. Version 4 would
silently ignore `rope_parameters`.
"""

from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import Table
from jaxkv.huggingface.config_import import compute_longrope_amplitude
from jaxkv.huggingface.families import FULL_ATTENTION, SLIDING_ATTENTION


def export_rope_keys(model_type: str, config: ModelConfig) -> Table:
    rope, window_rope = config.rope, config.window_rope or config.rope
    common = {"rope_theta": rope.theta, "rope_scaling": _export_scaling(rope), **_export_fraction(rope)}
    by_layer_type = {
        FULL_ATTENTION: _export_parameters(rope),
        SLIDING_ATTENTION: _export_parameters(window_rope),
    }
    match model_type:
        case "gemma3_text":
            return common | {"rope_local_base_freq": window_rope.theta}
        case "gpt_neox":
            return common | {"rotary_emb_base": rope.theta, "rotary_pct": rope.fraction}
        case "olmo3":  # version 5 does not apply rope_theta to the sliding-window layers
            return common | {"rope_parameters": by_layer_type}
        case "gemma4_text":
            return {"rope_parameters": by_layer_type}
        case "qwen3_5_text":  # its default fraction is not 1
            return {"rope_parameters": _export_parameters(rope) | {"partial_rotary_factor": rope.fraction}}
        case "ministral3":
            query_scale = {
                "llama_4_scaling_beta": config.query_scale_slope,
                "original_max_position_embeddings": config.query_scale_interval,
            }
            return {"rope_parameters": _export_parameters(rope) | query_scale}
        case "phi3" if rope.scaling == "longrope":
            return common | {
                "original_max_position_embeddings": rope.original_context,
                "max_position_embeddings": rope.extended_context,
            }
    return common


def _export_parameters(rope: RopeConfig) -> Table:
    return {
        "rope_type": "default",
        "rope_theta": rope.theta,
        **(_export_scaling(rope) or {}),
        **_export_fraction(rope),
    }


def _export_fraction(rope: RopeConfig) -> Table:
    return {"partial_rotary_factor": rope.fraction} if rope.fraction < 1 else {}


def _export_scaling(rope: RopeConfig) -> Table | None:
    if rope.short_factors and rope.long_factors:  # Phi-3 in transformers 4 accepts only these three keys
        keys: Table = {
            "type": "longrope",
            "short_factor": [*rope.short_factors],
            "long_factor": [*rope.long_factors],
        }
        is_default = rope.amplitude == compute_longrope_amplitude(rope.factor, rope.original_context or 0)
        return keys if is_default else keys | {"attention_factor": rope.amplitude}
    common = {"factor": rope.factor, "original_max_position_embeddings": rope.original_context}
    yarn = {"truncate": rope.whole_channels, "attention_factor": rope.amplitude}
    by_scaling: dict[str, Table] = {
        "linear": {"factor": rope.factor},
        "proportional": {} if rope.factor == 1 else {"factor": rope.factor},
        "llama3": {**common, "low_freq_factor": rope.slow_turns, "high_freq_factor": rope.fast_turns},
        "yarn": {**common, **yarn, "beta_slow": rope.slow_turns, "beta_fast": rope.fast_turns},
    }
    return None if rope.scaling == "none" else {"rope_type": rope.scaling, **by_scaling[rope.scaling]}
