"""Derives each layer's cache shape from a transformers config."""

from jaxkv.config.cache_layout import LayerShape
from jaxkv.config.validation import Count, TokenCount, Width, validate_value
from jaxkv.errors import JaxkvError
from jaxkv.sizer.hf_config import EXPLICIT_DIMENSIONS_HINT, TransformersConfig, is_declared
from jaxkv.sizer.shape import IndexKeyShape, LatentShape

# The layer types that have a KV cache, each with the config key of its window size.
_WINDOW_KEYS = {
    "full_attention": None,
    "indexed_attention": None,
    "hybrid": None,
    "sliding_attention": "sliding_window",
    "hybrid_sliding": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "global": None,  # this and the next are GPT-Neo's
    "local": "window_size",
}
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_CACHELESS_LAYER_TYPES = {"linear_attention", "conv", "mlp", "moe"}
# Config keys that, when set, change the cache in a way that this module does not model.
_UNSUPPORTED_KEYS = {
    "add_cross_attention": "also caches an encoder's output",
    "cross_layer_interval": "also caches an encoder's output",
    "encoder_hidden_size": "also caches an encoder's output",
    "prompt_length": "stores learned prompts in its cache",
    "n_recurrent_loops": "runs some layers several times",
    "loop_num_passes": "runs some layers several times",
    "index_kpool": "pools its sparse attention's keys",
    "attn_layers": "caches hidden states, not keys and values",
}
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num")


def list_layer_caches(config: TransformersConfig) -> tuple[tuple[LayerShape, ...], ...]:
    """The caches of each layer of a decoder. Raises an error if they cannot be determined."""
    for key, reason in _UNSUPPORTED_KEYS.items():
        if is_declared(config, key) and getattr(config, key):
            raise _create_unsupported_error(config, f"{reason} ({key})")
    layer_types = _list_layer_types(config)
    # transformers 5.21 has no kv_sharing_modes, only the number of final layers that reuse an earlier cache.
    unshared_count = len(layer_types) - (getattr(config, "num_kv_shared_layers", None) or 0)
    sharing_modes = getattr(config, "kv_sharing_modes", None) or [
        "reuse" * (index >= unshared_count) for index in range(len(layer_types))
    ]
    indexers = getattr(config, "indexer_types", None) or [None] * len(layer_types)
    cross_attention_layers = getattr(config, "cross_attention_layers", None) or ()
    layer_settings = zip(layer_types, sharing_modes, indexers, strict=True)
    layers = []
    for index, (layer_type, mode, indexer) in enumerate(layer_settings):
        if layer_type not in _WINDOW_KEYS and layer_type not in _CACHELESS_LAYER_TYPES:
            raise _create_unsupported_error(config, f"has {layer_type} layers")
        layer = config.per_layer_config[index]
        caches = []
        if layer_type in _WINDOW_KEYS and index not in cross_attention_layers:
            if not str(mode).startswith("reuse"):
                caches.append(_get_kv_shape(layer, layer_type, index))
            if layer_type == "indexed_attention" and mode != "reuse" and indexer != "shared":
                caches += _list_index_key_shapes(layer)
        layers.append(tuple(caches))
    if not any(layers):
        raise JaxkvError(f"this {config.model_type} model has no attention layers, and so no KV cache")
    return tuple(layers)


def count_query_heads(config: TransformersConfig) -> int:
    """The maximum number of query heads over the layers."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return max(_read_integer(layer, "num_attention_heads", Count) for layer in layers)


def get_max_context(config: TransformersConfig) -> int | None:
    for key in ("max_position_embeddings", "max_seq_len"):
        if getattr(config, key, None) is not None:
            return _read_integer(config, key, TokenCount)
    return None


def list_caveats(config: TransformersConfig) -> tuple[str, ...]:
    """Notes on the state that the sizes exclude or overestimate."""
    notes = []
    if _RECURRENT_LAYER_TYPES & set(_list_layer_types(config)):
        notes.append("This is a hybrid model. Its recurrent state, which has a constant size, is excluded.")
    if getattr(config, "cross_attention_layers", None):
        notes.append("The cross-attention layers' cache, which grows with the images, is excluded.")
    return tuple(notes)


def _list_layer_types(config: TransformersConfig) -> list[str]:
    layer_count = _read_integer(config, "num_hidden_layers", Count)
    if is_declared(config, "attention_types"):
        return list(config.attention_layers)
    if layer_types := getattr(config, "layer_types", None):
        return list(layer_types)
    for layer_type in ("sliding_attention", "chunked_attention"):
        key = str(_WINDOW_KEYS[layer_type])
        if getattr(config, key, None) and getattr(config, "use_sliding_window", True):
            if not is_declared(config, key):  # transformers' cache would apply it, but not the mask
                raise _create_unsupported_error(config, f"has no sliding window, but its config sets {key}")
            return [layer_type] * layer_count
    return ["full_attention"] * layer_count


def _get_kv_shape(layer: TransformersConfig, layer_type: str, index: int) -> LayerShape:
    window_key = _WINDOW_KEYS[layer_type]
    window = _read_integer(layer, window_key, TokenCount) if window_key else None
    if is_declared(layer, "kv_lora_rank"):
        has_rope = not is_declared(layer, "no_rope_layers") or layer.no_rope_layers[index]  # 1 means RoPE
        rope_dim = _read_integer(layer, "qk_rope_head_dim", Width) if has_rope else 0
        return LatentShape(1, _read_integer(layer, "kv_lora_rank", Width) + rope_dim, 0, window)
    if window and is_declared(layer, "swa_head_dim"):
        kv_heads = _read_integer(layer, "swa_num_key_value_heads", Count)
        key_dim = _read_integer(layer, "swa_head_dim", Width)
    else:
        kv_heads, key_dim = _count_kv_heads(layer), _get_head_dim(layer)
    if window and layer.model_type == "mimo_v2_flash":
        kv_heads *= 2  # set in the modeling code, not in the config
    value_dim = _read_integer(layer, "v_head_dim", Width) if is_declared(layer, "v_head_dim") else key_dim
    return LayerShape(kv_heads, key_dim, value_dim, window)


def _count_kv_heads(layer: TransformersConfig) -> int:
    heads = _read_integer(layer, "num_attention_heads", Count)
    attention_config = getattr(layer, "attn_config", None)
    multi_query = is_declared(layer, "multi_query") and layer.multi_query
    if is_declared(layer, "new_decoder_architecture") and layer.new_decoder_architecture:
        kv_heads = _read_integer(layer, "num_kv_heads", Count)
    elif multi_query or getattr(attention_config, "attn_type", None) == "multiquery_attention":
        kv_heads = 1
    elif (
        hasattr(attention_config, "kv_n_heads")
        and getattr(attention_config, "attn_type", None) != "multihead_attention"
    ):
        kv_heads = _read_integer(attention_config, "kv_n_heads", Count)
    elif is_declared(layer, "num_key_value_heads") and layer.num_key_value_heads is not None:
        kv_heads = _read_integer(layer, "num_key_value_heads", Count)
    else:
        kv_heads = heads
    if heads % kv_heads:
        raise JaxkvError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    for key in _KV_HEAD_KEYS:
        if not is_declared(layer, key) and getattr(layer, key, None) not in (None, kv_heads):
            raise _create_unsupported_error(
                layer, f"has {kv_heads} KV heads and does not read {key}, which has another value"
            )
    return kv_heads


def _get_head_dim(layer: TransformersConfig) -> int:
    if getattr(layer, "head_dim", None) is not None:
        return _read_integer(layer, "head_dim", Width)
    derived = _read_integer(layer, "hidden_size", Width) // _read_integer(layer, "num_attention_heads", Count)
    return validate_value("hidden_size / num_attention_heads", derived, Width)


def _list_index_key_shapes(layer: TransformersConfig) -> list[IndexKeyShape]:
    if is_declared(layer, "index_compression"):
        return []  # tokens are selected by the attention keys, so there is no separate cache
    if is_declared(layer, "indexer_compress_ratio"):
        tokens_per_key = _read_integer(layer, "indexer_compress_ratio", Count)
        return [
            IndexKeyShape(
                1, _read_integer(layer, "indexer_head_dim", Width), 0, tokens_per_key=tokens_per_key
            )
        ]
    return [IndexKeyShape(1, _read_integer(layer, "index_head_dim", Width), 0)]


def _read_integer(config: TransformersConfig, key: str, annotation: object) -> int:
    if getattr(config, key, None) is None:
        raise _create_unsupported_error(config, f"gives no {key}")
    return validate_value(key, getattr(config, key), annotation)


def _create_unsupported_error(config: TransformersConfig, reason: str) -> JaxkvError:
    return JaxkvError(
        f"this {config.model_type} model {reason}, so its cache is unknown; {EXPLICIT_DIMENSIONS_HINT}"
    )
