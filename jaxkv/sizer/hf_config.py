"""Parses and validates a Hugging Face config with transformers' classes, which supply the defaults."""

import difflib
import importlib
from collections.abc import Mapping
from typing import Any

from jaxkv.config.validation import Count, Width, validate_value
from jaxkv.errors import JaxkvError
from jaxkv.huggingface.config_files import decode_floats
from jaxkv.huggingface.families import HFConfig
from jaxkv.huggingface.hub import import_transformers

transformers = import_transformers()

# An instance of `transformers.PreTrainedConfig`. Its attributes depend on the model family.
type TransformersConfig = Any

EXPLICIT_DIMENSIONS_HINT = "give layers, kv_heads and head_dim instead of the config"
_LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_HEAD_COUNT_KEYS = ("num_attention_heads", "num_heads", "n_head", "n_heads")
_HIDDEN_SIZE_KEYS = ("hidden_size", "n_embd", "d_model")
_ANNOTATIONS = dict.fromkeys(
    (*_LAYER_COUNT_KEYS, *_HEAD_COUNT_KEYS, "num_key_value_heads"), Count
) | dict.fromkeys(_HIDDEN_SIZE_KEYS, Width)
_TEXT_CONFIG_SUFFIXES = ("text_config", "llm_config", "language_config", "thinker_config")
_SIZING_KEYS = (*_ANNOTATIONS, "head_dim", "sliding_window", "layer_types", "kv_lora_rank", "multi_query")


def parse_decoder_config(hf_config: HFConfig) -> TransformersConfig:
    """The transformers config of the text decoder that a parsed config.json describes."""
    model_type = hf_config.get("model_type")
    if not isinstance(model_type, str):
        raise JaxkvError(
            f"model_type is missing, so the kind of attention is unknown; {EXPLICIT_DIMENSIONS_HINT}"
        )
    _validate_dimensions(hf_config)
    if model_type in _LEGACY_CONVERTERS:
        try:
            hf_config = _LEGACY_CONVERTERS[model_type](hf_config)
        except KeyError as error:
            raise JaxkvError(
                f"this {model_type} config lacks {error.args[0]}; {EXPLICIT_DIMENSIONS_HINT}"
            ) from None
    elif model_type not in transformers.CONFIG_MAPPING:
        raise JaxkvError(
            f"model_type {model_type!r} is unknown to transformers {transformers.__version__}, "
            f"and so is its attention; {EXPLICIT_DIMENSIONS_HINT}"
        )
    _reject_custom_code(hf_config)
    try:
        config = transformers.CONFIG_MAPPING[hf_config["model_type"]].from_dict(decode_floats(hf_config))
        decoder = config.get_text_config(decoder=True)
    except Exception as error:  # the exception type depends on the family
        raise JaxkvError(f"transformers rejects this config: {' '.join(str(error).split())}") from None
    _reject_non_decoder(config, decoder)
    if decoder is not config:
        _reject_ignored_dimensions(decoder, hf_config)
    _reject_misspelled_keys(decoder, hf_config if decoder is config else hf_config.get("text_config") or {})
    return decoder


def is_declared(config: TransformersConfig, key: str) -> bool:
    """Whether the config's class defines `key`. transformers also stores keys that no model reads."""
    return key in config.__dataclass_fields__ or key in config.attribute_map or hasattr(type(config), key)


def _validate_dimensions(hf_config: HFConfig) -> None:
    """Runs before transformers, which would divide by zero heads or build a list of a billion layers."""
    for key, value in hf_config.items():
        if key.endswith(_TEXT_CONFIG_SUFFIXES) and isinstance(value, Mapping):
            _validate_dimensions(value)
        elif key in _ANNOTATIONS and not isinstance(value, list | None):
            validate_value(key, value, _ANNOTATIONS[key])


def _reject_custom_code(hf_config: HFConfig) -> None:
    """Remote code can reuse a model_type with different attention, as SantaCoder reuses gpt2."""
    architectures = hf_config.get("architectures")
    if "auto_map" in hf_config and architectures and isinstance(architectures, list):
        name = str(architectures[0])
        if _normalize_class_name(name) not in map(_normalize_class_name, transformers.__all__):
            raise JaxkvError(
                f"{name} is defined by the repository's custom code, so its attention is unknown; "
                f"{EXPLICIT_DIMENSIONS_HINT}"
            )


def _normalize_class_name(name: str) -> str:
    """transformers may change the case and the underscores of a class that it adopts."""
    return name.lower().replace("_", "")


def _reject_ignored_dimensions(decoder: TransformersConfig, hf_config: HFConfig) -> None:
    """Without a nested text config, most multimodal classes use their defaults, not the top-level keys."""
    if any(key.endswith(_TEXT_CONFIG_SUFFIXES) and value for key, value in hf_config.items()):
        return
    values = decoder.to_dict()
    for key in _SIZING_KEYS:
        value = values.get(decoder.attribute_map.get(key, key))
        if value is not None and hf_config.get(key) not in (None, value):
            raise JaxkvError(
                f"{hf_config['model_type']} does not read a top-level {key}: nest the decoder's settings in "
                f"text_config, or set model_type to {decoder.model_type!r}"
            )


def _reject_non_decoder(config: TransformersConfig, decoder: TransformersConfig) -> None:
    # Without PyTorch, `from ... import` returns a placeholder module. The name mappings need no PyTorch.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")
    model_type = config.model_type
    if config.is_encoder_decoder or type(config).is_encoder_decoder:
        raise JaxkvError(
            f"{model_type} is an encoder-decoder, whose cache also depends on the encoder's input"
        )
    masked = decoder.model_type in (*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation")
    bidirectional = getattr(decoder, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or (masked and not getattr(decoder, "is_decoder", False)):
        raise JaxkvError(f"{model_type} is an encoder: its attention is bidirectional, so it has no KV cache")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    multimodal = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    has_cache = is_declared(decoder, "use_cache") or (
        decoder.model_type in causal and is_declared(decoder, "layer_types")
    )
    if not has_cache or model_type not in causal | multimodal:
        raise JaxkvError(f"{model_type} is not a language model that decodes with a KV cache")


def _reject_misspelled_keys(decoder: TransformersConfig, hf_config: HFConfig) -> None:
    """transformers ignores a misspelled key or another family's synonym, and silently uses the default."""
    for synonyms in (_LAYER_COUNT_KEYS, _HEAD_COUNT_KEYS, _HIDDEN_SIZE_KEYS):
        present_keys = [key for key in synonyms if key in hf_config]
        if present_keys and not any(is_declared(decoder, key) for key in present_keys):
            ignored_key, standard_key = present_keys[0], synonyms[0]
            if hf_config[ignored_key] != getattr(decoder, standard_key, hf_config[ignored_key]):
                raise JaxkvError(
                    f"{decoder.model_type} does not read {ignored_key}; did you mean {standard_key!r}?"
                )
    absent_keys = [key for key in _SIZING_KEYS if key not in hf_config and is_declared(decoder, key)]
    for key in hf_config:
        matches = difflib.get_close_matches(key.lower().strip(), absent_keys, n=1, cutoff=0.9)
        if matches and not is_declared(decoder, key) and key not in _SIZING_KEYS:
            raise JaxkvError(f"unknown {decoder.model_type} setting {key!r}; did you mean {matches[0]!r}?")


def _convert_refined_web(hf_config: HFConfig) -> HFConfig:
    return {
        "model_type": "falcon",
        "num_hidden_layers": hf_config["n_layer"],
        "num_attention_heads": hf_config["n_head"],
        "hidden_size": hf_config["hidden_size"],
        "multi_query": hf_config.get("multi_query", False),
        "new_decoder_architecture": "n_head_kv" in hf_config,
        "num_kv_heads": hf_config.get("n_head_kv"),
    }


def _convert_chatglm(hf_config: HFConfig) -> HFConfig:
    is_grouped = hf_config.get("multi_query_attention")
    return {
        "model_type": "glm",
        "num_hidden_layers": hf_config["num_layers"],
        "num_attention_heads": hf_config["num_attention_heads"],
        "num_key_value_heads": hf_config["multi_query_group_num" if is_grouped else "num_attention_heads"],
        "head_dim": hf_config["kv_channels"],
        "max_position_embeddings": hf_config["seq_length"],
    }


# Converters for checkpoints that predate transformers' support, and use another model_type and other keys.
_LEGACY_CONVERTERS = {
    "RefinedWeb": _convert_refined_web,
    "RefinedWebModel": _convert_refined_web,
    "chatglm": _convert_chatglm,
}
