"""Finds the transformers config that is equivalent to a `ModelConfig`.

Inverting each family's key mapping gives a candidate config. A candidate is accepted only if `import_config`
converts it back to an equivalent model, so every export loads again unchanged.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.huggingface.config_import import compute_mscale_slope, import_config
from jaxkv.huggingface.families import (
    ACTIVATIONS,
    DELTANET_KEYS,
    FAMILIES,
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    SLIDING_ATTENTION,
    Family,
)
from jaxkv.huggingface.hub import import_transformers
from jaxkv.huggingface.rope_export import export_rope_keys

# Ranks a family that rejects its candidate between those with two and with three differing fields.
_REJECTED_DISTANCE = 2.5
_NO_EQUIVALENT = "no supported transformers architecture is equivalent to this model"
_BIASES = ("qkv_bias", "out_bias", "mlp_bias", "attention_gate_bias")
# For these families, transformers uses this tokenizer class regardless of the tokenizer's files.
_REQUIRED_TOKENIZERS = {"qwen2": "Qwen2Tokenizer"}


@dataclasses.dataclass(frozen=True)
class ExportedConfig:
    family: Family
    hf_config: Table  # the contents of config.json
    config: ModelConfig  # `hf_config` after import. It may add biases, which are exported as zeros.


def export_config(config: ModelConfig, tokenizer_class: str | None) -> ExportedConfig:
    """The equivalent config with the fewest parameters. An error lists how the nearest families differ."""
    _validate_attention(config)
    matches, mismatches = [], []
    for model_type, family in FAMILIES.items():
        has_latent = "kv_lora_rank" in family.config_keys
        if has_latent != bool(config.kv_lora_rank) or not family.is_export_candidate(config):
            continue
        hf_config = _create_candidate(model_type, family, config)
        try:
            with _suppress_transformers_warnings():
                imported = import_config(hf_config)[1]
        except JaxkvError as error:
            mismatches.append((_REJECTED_DISTANCE, family, [str(error)]))
            continue
        differences = _list_differences(config, imported)
        required_tokenizer = _REQUIRED_TOKENIZERS.get(model_type)
        if required_tokenizer and tokenizer_class not in (required_tokenizer, None):
            differences.append(f"the tokenizer must be a {required_tokenizer}")
        if differences:
            mismatches.append((len(differences), family, differences))
        else:
            matches.append(ExportedConfig(family, hf_config, imported))
    if matches:
        return min(matches, key=lambda match: (match.config.parameters, not _has_default_activation(match)))
    min_distance = min(distance for distance, _, _ in mismatches)
    nearest = "; ".join(
        f"for {family.architecture}, {' and '.join(reasons)}"
        for distance, family, reasons in mismatches
        if distance == min_distance
    )
    raise JaxkvError(f"{_NO_EQUIVALENT}: {nearest}")


@contextlib.contextmanager
def _suppress_transformers_warnings() -> Iterator[None]:
    """Most candidates are discarded, so warnings about them would mislead."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _get_defaults(model_type: str) -> Table:
    return import_transformers().CONFIG_MAPPING[model_type]().to_dict()


def _has_default_activation(match: ExportedConfig) -> bool:
    """This distinguishes equivalent families, such as GPT-2 and OPT."""
    default = _get_defaults(match.hf_config["model_type"])[match.family.config_keys["activation"]]
    return ACTIVATIONS.get(default) == match.config.activation


def _validate_attention(config: ModelConfig) -> None:
    """Reject the attention settings that no family has."""
    is_present = {
        **{x: getattr(config, x) for x in ("kv_share", "tie_kv", "attention_kind")},
        **{
            f"{name} without qk_norm and norm_offset": not (config.qk_norm and config.norm_offset)
            for name in ("attention_gate", "deltanet_layers")
            if getattr(config, name)
        },
        "per-layer num_kv_heads": isinstance(config.num_kv_heads, tuple)
        and not config.global_shared_kv_projection,
        "per-layer kv_lora_rank": isinstance(config.kv_lora_rank, tuple),
        "latent_norm=false": config.latent_norm is False,
        "kv_lora_rank without rope_head_dim": config.kv_lora_rank and not config.rope_head_dim,
    }
    if settings := [setting for setting, value in is_present.items() if value]:
        raise JaxkvError(f"{_NO_EQUIVALENT}: none has {' or '.join(settings)}")


def _create_candidate(model_type: str, family: Family, config: ModelConfig) -> Table:
    defaults = _get_defaults(model_type)
    activation = next(hf_name for hf_name, name in ACTIVATIONS.items() if name == config.activation)
    # If omitted, these would take the family's defaults, which are ids in another vocabulary.
    hf_config: Table = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    for field, key in family.config_keys.items():  # if two biases share a key, either one enables it
        hf_config[key] = hf_config.get(key) or (
            activation if field == "activation" else getattr(config, field)
        )
    specs = config.layer_specs
    windows = [spec.window for spec in specs]
    if defaults.get("rope_parameters"):
        hf_config |= export_rope_keys(model_type, config)
    if (
        config.kv_lora_rank
        and config.attention_scale
        and config.rope.scaling == "yarn"
        and config.rope.factor > 1
    ):
        multiplier = config.attention_scale / config.replace(attention_scale=None).score_scale
        mscale = (multiplier**0.5 - 1) / compute_mscale_slope(config.rope.factor)
        hf_config["rope_scaling"]["mscale_all_dim"] = mscale
    optional_values = {
        "layer_types": [
            LINEAR_ATTENTION if x.is_recurrent else SLIDING_ATTENTION if x.window else FULL_ATTENTION
            for x in specs
        ],
        **{key: getattr(config, field) for field, key in DELTANET_KEYS.items() if config.deltanet_layers},
        "use_sliding_window": any(windows),
        "query_pre_attn_scalar": round(config.score_scale**-2),
        "scale_attn_weights": config.attention_scale != 1,
        "multi_query": config.num_kv_heads == 1,
        "v_head_dim": config.value_size,
        "first_k_dense_replace": config.num_layers,
        "num_nextn_predict_layers": 0,
        "rope_interleave": True,  # DeepSeek's own code has no other layout
        "use_parallel_residual": bool(config.parallel_residual),
        "do_layer_norm_before": config.norm_position != "residual",
        "_remove_final_layer_norm": config.final_norm is False,
        "layer_norm_elementwise_affine": config.norm_weights is not False,
        "word_embed_proj_dim": config.embedding_size or config.hidden_size,
        "no_rope_layers": [int(spec.rope is not None) for spec in specs],
        "attention_multiplier": config.score_scale,
        "residual_multiplier": config.residual_scale or 1.0,
        "logits_scaling": 1 / (config.logit_scale or 1),
        "hidden_size_per_layer_input": config.per_layer_embedding_size or 0,
        "vocab_size_per_layer_input": config.vocab_size,
        "attention_k_eq_v": bool(config.global_shared_kv_projection),
        "num_kv_shared_layers": config.kv_shared_layers or 0,
        "use_double_wide_mlp": bool(config.kv_shared_mlp_size),
    }
    if family.reads_per_layer_config:  # transformers builds it from these keys
        kv_heads = {bool(spec.window): spec.num_kv_heads for spec in specs}
        hf_config |= {
            "num_key_value_heads": kv_heads.get(True) or kv_heads[False],
            "num_global_key_value_heads": kv_heads.get(False),
            "global_head_dim": config.global_head_dim or config.head_dim,
        }
    # Gemma builds a sliding-window mask even if it is unused.
    if defaults.keys() >= {"layer_types", "sliding_window"} and not any(windows):
        hf_config["sliding_window"] = defaults["sliding_window"]
    hf_config |= {key: value for key, value in optional_values.items() if key in defaults}
    return {
        "architectures": [family.architecture],
        "model_type": model_type,
        "dtype": config.dtype,
        "torch_dtype": config.dtype,  # its name before transformers 4.56
        **hf_config,
    }


def _list_differences(original: ModelConfig, imported: ModelConfig) -> list[str]:
    """A message for each setting in which the two configs compute different functions."""
    imported_values = _normalize_config(imported)
    differences = []
    for name, value in _normalize_config(original).items():
        if isinstance(value, list):
            if name in imported_values and value != imported_values[name]:
                differences.append(f"the layers' {name} cannot be written")
        elif not _is_close(value, imported_values[name]) and not (name in _BIASES and not value):
            differences.append(f"{name} must be {imported_values[name]!r}, not {value!r}")
    return differences


def _normalize_config(config: ModelConfig) -> dict[str, object]:
    """The settings that affect the logits, in a canonical form. Per-layer settings are lists."""
    excluded = ("dtype", "max_context", "rope", "window_rope", "window", "global_layers")
    values = {name: value for name, value in vars(config).items() if name not in excluded}
    values |= {"attention_scale": config.score_scale, "windows": [spec.window for spec in config.layer_specs]}
    values["value_head_dim"] = config.kv_lora_rank and config.value_size
    values["layers_without_rope"] = tuple(sorted(set(config.layers_without_rope or ())))
    if config.positions == "rope":
        values["RoPE settings"] = [
            (spec.rope.amplitude, *compute_frequencies(spec.rope, config.rope_head_dim or spec.head_dim))
            for context in (None, config.rope.extended_context)  # LongRoPE's short and long factors
            for spec in config.select_rope_factors(context).layer_specs
            if spec.rope
        ]
    return values


def _is_close(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-7)
    return first == second
