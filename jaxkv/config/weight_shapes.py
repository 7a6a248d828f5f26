"""The names and shapes of a model's weights, without JAX. Other modules use `ModelConfig`'s methods."""

import collections
import math
from typing import Any

from jaxkv.config.attention_registry import get_attention_class
from jaxkv.config.dtypes import BITS
from jaxkv.config.layer_spec import LayerSpec

type Shapes = dict[str, tuple[int, ...]]  # of weights, by name. A matrix is [outputs, inputs].
type _ModelConfig = Any  # importing `ModelConfig` would be a cycle


def get_fused_sizes(config: _ModelConfig, spec: LayerSpec) -> dict[str, dict[str, int]]:
    """The matrices that loading fuses, by their fused name, with the output size of each."""
    sizes = {"gate_up": {"gate": spec.mlp_size, "up": spec.mlp_size}}
    if spec.is_recurrent:
        value_size = config.deltanet_value_heads * config.deltanet_value_dim
        inputs = {
            "deltanet_qkv": config.deltanet_qkv_size,
            "deltanet_gate": value_size,
            **dict.fromkeys(("deltanet_beta", "deltanet_step"), config.deltanet_value_heads),
        }
        return {"deltanet_inputs": inputs} | sizes
    if spec.kv_lora_rank or config.attention_kind:
        return sizes
    has_key = not spec.reuses_kv and not config.tie_kv
    has_value = not spec.reuses_kv and not (config.global_shared_kv_projection and not spec.window)
    heads = {
        "query": config.num_heads,
        "key": has_key * spec.num_kv_heads,
        "value": has_value * spec.num_kv_heads,
    }
    return {"qkv": {name: count * spec.head_dim for name, count in heads.items() if count}} | sizes


def _get_attention_shapes(config: _ModelConfig, spec: LayerSpec) -> Shapes:
    """The shapes of one layer's attention weights."""
    if spec.is_recurrent:
        return _get_deltanet_shapes(config, spec)
    if config.attention_kind:
        return get_attention_class(config.attention_kind).trace_weight_shapes(config, spec)
    hidden, rank, rotary_size = config.hidden_size, spec.kv_lora_rank, config.rope_head_dim or 0
    matrices = {name: (size, hidden) for name, size in get_fused_sizes(config, spec).get("qkv", {}).items()}
    has_key_norm = config.qk_norm and not (spec.reuses_kv and config.has_grouped_attention)
    query_heads, key_heads = (config.num_heads, spec.num_kv_heads) if config.qk_norm_across_heads else (1, 1)
    norms = {
        "query_norm": config.qk_norm * query_heads * spec.head_dim,
        "key_norm": has_key_norm * key_heads * spec.head_dim,
    }
    if rank:
        matrices["query"] = config.num_heads * (config.head_dim + rotary_size), config.q_lora_rank or hidden
        matrices["key_up"] = spec.num_kv_heads * config.head_dim, rank
        matrices["value_up"] = spec.num_kv_heads * config.value_size, rank
        norms["query_latent_norm"] = config.q_lora_rank or 0
        if not spec.reuses_kv:
            matrices["latent"] = rank + rotary_size, hidden
            norms["latent_norm"] = rank * (config.latent_norm is None)
    biases = {name: config.qkv_bias * size for name, (size, _) in matrices.items()}
    output_size = config.num_heads * (config.value_head_dim or spec.head_dim)
    matrices["query_latent"] = config.q_lora_rank or 0, hidden
    matrices["output_gate"] = bool(config.attention_gate) * output_size, hidden
    matrices["output"] = hidden, output_size
    biases |= {
        "output_gate": bool(config.attention_gate_bias) * output_size,
        "output": config.out_bias * hidden,
    }
    return _collect_shapes(config, matrices, biases, norms)


def get_layer_weight_shapes(config: _ModelConfig, spec: LayerSpec) -> Shapes:
    """The shapes of all of one layer's weights."""
    hidden, mlp, embedding_size = config.hidden_size, spec.mlp_size, config.per_layer_embedding_size or 0
    matrices = {"gate": (config.gated_mlp * mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}
    biases = {name: config.mlp_bias * size for name, (size, _) in matrices.items()}
    matrices |= {"per_layer_gate": (embedding_size, hidden), "per_layer_output": (hidden, embedding_size)}
    norms = {"per_layer_post_norm": bool(embedding_size) * hidden}
    for block in ("attention", "mlp"):
        norms[f"{block}_norm"] = (config.norm_position != "none") * hidden
        norms[f"{block}_post_norm"] = config.post_norms * hidden
    scale: Shapes = {"output_scale": (1,)} if config.output_scale else {}
    return _collect_shapes(config, matrices, biases, norms) | scale | _get_attention_shapes(config, spec)


def get_non_layer_weight_shapes(config: _ModelConfig) -> Shapes:
    hidden, per_layer_size = config.hidden_size, config.per_layer_embedding_size or 0
    matrices = {
        "embedding": (config.vocab_size, config.embedding_size or hidden),
        "head": (0 if config.tie_embeddings else config.vocab_size, config.embedding_size or hidden),
        "positions": (config.max_context * (config.positions == "learned"), hidden),
        "input_projection": (hidden, config.embedding_size or 0),
        "output_projection": (config.embedding_size or 0, hidden),
        "per_layer_embedding": (config.vocab_size, config.num_layers * per_layer_size),
        "per_layer_projection": (config.num_layers * per_layer_size, hidden),
    }
    norms = {"final_norm": (config.final_norm is None) * hidden, "per_layer_norm": per_layer_size}
    return _collect_shapes(config, matrices, {}, norms)


def count_parameters(config: _ModelConfig) -> int:
    return sum(count * math.prod(shape) for shape, count in _count_weight_shapes(config).items())


def count_weight_bytes(config: _ModelConfig, int8: bool) -> int:
    """With `int8`, each matrix takes one byte per weight, and a float32 scale for each output."""
    item_bytes = BITS[config.dtype] // 8
    return sum(
        count * (shape[0] * (shape[1] + 4) if int8 and len(shape) == 2 else math.prod(shape) * item_bytes)
        for shape, count in _count_weight_shapes(config).items()
    )


def _get_deltanet_shapes(config: _ModelConfig, spec: LayerSpec) -> Shapes:
    sizes = get_fused_sizes(config, spec)["deltanet_inputs"]
    return {
        **{name: (size, config.hidden_size) for name, size in sizes.items()},
        **dict.fromkeys(("deltanet_log_rate", "deltanet_step_offset"), (config.deltanet_value_heads,)),
        "deltanet_conv": (config.deltanet_qkv_size, 1, config.deltanet_conv_size),
        "deltanet_norm": (config.deltanet_value_dim,),
        "deltanet_output": (config.hidden_size, sizes["deltanet_gate"]),
    }


def _count_weight_shapes(config: _ModelConfig) -> collections.Counter[tuple[int, ...]]:
    """How many weights have each shape. Learned positions are never quantized, so count as a vector."""
    counts = collections.Counter(
        (math.prod(shape),) if name == "positions" else shape
        for name, shape in get_non_layer_weight_shapes(config).items()
    )
    for spec, count in collections.Counter(config.layer_specs).items():
        for shape in get_layer_weight_shapes(config, spec).values():
            counts[shape] += count
    return counts


def _collect_shapes(
    config: _ModelConfig, matrices: dict[str, tuple[int, int]], biases: dict[str, int], norms: dict[str, int]
) -> Shapes:
    """`biases` has each bias's size by its matrix's name. A size of 0 omits a weight."""
    norms = {} if config.norm_weights is False else norms
    biases = biases | (norms if config.norm == "layer" else {})
    vectors = norms | {f"{name}_bias": size for name, size in biases.items()}
    shapes: Shapes = {**matrices, **{name: (size,) for name, size in vectors.items()}}
    return {name: shape for name, shape in shapes.items() if all(shape)}
