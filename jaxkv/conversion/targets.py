"""Checks a `ConversionTarget` against a model, and derives the converted model's config."""

import dataclasses
import operator

import numpy as np

from jaxkv.config.conversion import ConversionMethod, ConversionTarget
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.errors import JaxkvError
from jaxkv.lm import LM
from jaxkv.sizer import cache_size

type Sizes = int | tuple[int, ...]  # KV heads, or cached values per token: for all layers, or for each

# From the reason that prevents a conversion to the config fields that it applies to.
_UNSUPPORTED = {
    "conversion needs each layer's own key and value matrices": (
        *("kv_lora_rank", "tie_kv", "kv_share", "attention_kind"),
        *("kv_shared_layers", "global_shared_kv_projection"),
    ),
    "conversion projects the values linearly, and this operation on them is not linear": (
        "qkv_clip",
        "value_norm",
    ),
    "conversion needs keys and values in every layer": ("deltanet_layers",),
    "conversion needs one head_dim for all layers": ("global_head_dim",),
    "calibration needs layers that end with their MLP": ("per_layer_embedding_size", "output_scale"),
}
_UNSUPPORTED_WITH_HEADS = {
    "it does not commute with merging heads; use kv_rank": ("attention_gate", "qk_norm_across_heads"),
}
_UNSUPPORTED_WITH_ROTARY_KEY = {
    "decoding would still expand the keys; use kv_rank alone": ("qk_norm", "attention_softcap"),
    "the rotary key needs one set of RoPE frequencies in every layer; use kv_rank alone": (
        "layers_without_rope",
        "rope.long_factors",
    ),
}


def validate_target(lm: LM, target: ConversionTarget, method: ConversionMethod) -> None:
    """Raise an error that names the setting, unless `method` can convert `lm` to `target`."""
    config = lm.config
    unsupported = _UNSUPPORTED | ({} if target.is_latent else _UNSUPPORTED_WITH_HEADS)
    unsupported |= _UNSUPPORTED_WITH_ROTARY_KEY if target.rope_head_dim else {}
    for reason, names in unsupported.items():
        for name in names:
            if operator.attrgetter(name)(config):
                target_name = "rope_head_dim" if target.rope_head_dim else target.size_name
                raise JaxkvError(f"a model with {name} cannot be converted with {target_name}: {reason}")
    if method != "calibrated" and not target.kv_heads:
        raise JaxkvError(f"method={method} needs kv_heads: kv_rank and bytes_per_token need calibration")
    if target.rope_head_dim and config.positions != "rope":
        raise JaxkvError("rope_head_dim needs a model with RoPE: without it, kv_rank alone decodes absorbed")

    candidates = [list_sizes(config, target, index) for index in range(config.num_layers)]
    if target.sizes is not None:
        _validate_sizes(config, target, target.sizes, candidates)
    elif not all(candidates):
        raise JaxkvError(f"rope_head_dim ({target.rope_head_dim}) must be below the cached values per token")
    smallest = target.sizes or tuple(sizes[0] for sizes in candidates)
    min_bytes = count_cache_bytes(lm, create_target_config(config, target, smallest))
    if target.bytes_per_token and target.bytes_per_token < min_bytes:
        raise JaxkvError(
            f"bytes_per_token ({target.bytes_per_token:,}) must be at least {min_bytes:,} for this model "
            f"with allocate={target.size_name}"
        )


def list_sizes(config: ModelConfig, target: ConversionTarget, layer_index: int) -> list[int]:
    """The sizes among which a byte budget chooses for a layer, in ascending order."""
    kv_heads = config.get_layer_spec(layer_index).num_kv_heads
    if not target.is_latent:
        return [count for count in range(1, kv_heads + 1) if kv_heads % count == 0]
    # Each distinct rank is compiled separately, and int4 has a scale for each 32 channels.
    step, rotary_size = min(32, max(1, config.head_dim // 2)), target.rope_head_dim or 0
    largest = min(2 * kv_heads * config.head_dim, config.hidden_size + rotary_size)
    return [size for size in (*range(step, largest, step), largest) if size > rotary_size]


def create_target_config(config: ModelConfig, target: ConversionTarget, sizes: Sizes) -> ModelConfig:
    if not target.is_latent:
        return config.replace(num_kv_heads=sizes)
    rotary_size = target.rope_head_dim or 0
    ranks = np.subtract(sizes, rotary_size).tolist()
    # The biases hold the mean key and value, so the latent has zero mean.
    latent = config.replace(kv_lora_rank=ranks, latent_norm=False, qkv_bias=True)
    if not rotary_size:
        return latent
    return latent.replace(
        rope_head_dim=rotary_size,
        attention_scale=config.score_scale,
        rope=_truncate_rope(config.rope, config.head_dim, rotary_size),
        window_rope=config.window_rope and _truncate_rope(config.window_rope, config.head_dim, rotary_size),
    )


def count_cache_bytes(lm: LM, config: ModelConfig) -> int:
    """The bytes per token of `config`'s cache, in the `kv_dtype` of `lm`."""
    return cache_size(config, kv_dtype=lm.options.kv_dtype).bytes_per_token


def count_layer_bytes(lm: LM, target: ConversionTarget, size: int) -> int:
    """The bytes per token of one converted layer's cache."""
    one_layer = lm.config.replace(num_layers=1, global_layers=(), layers_without_rope=None, num_kv_heads=1)
    return count_cache_bytes(lm, create_target_config(one_layer, target, size))


def is_lossless(original: ModelConfig, converted: ModelConfig) -> bool:
    """Whether every layer's latent has the full rank of the original's keys and values."""
    return not converted.rope_head_dim and all(
        spec.kv_lora_rank >= min(original.hidden_size, 2 * spec.num_kv_heads * original.head_dim)
        for spec in converted.layer_specs
    )


def _validate_sizes(
    config: ModelConfig, target: ConversionTarget, sizes: Sizes, candidates: list[list[int]]
) -> None:
    name, rotary_size = target.size_name, target.rope_head_dim or 0
    sizes = sizes if isinstance(sizes, tuple) else (sizes,) * config.num_layers
    if len(sizes) != config.num_layers:
        raise JaxkvError(f"{name} has {len(sizes)} values, and the model has {config.num_layers} layers")
    for index, (size, spec) in enumerate(zip(sizes, config.layer_specs, strict=True)):
        location = f" in layer {index}" if isinstance(config.num_kv_heads, tuple) else ""
        cached_values = 2 * spec.num_kv_heads * config.head_dim
        if not target.is_latent and size not in candidates[index]:
            raise JaxkvError(
                f"kv_heads ({size}) must divide the model's {spec.num_kv_heads}{location}: "
                f"choose from {', '.join(map(str, candidates[index][::-1]))}"
            )
        if target.is_latent and not 0 < size <= cached_values:
            raise JaxkvError(
                f"kv_rank ({size}) must be between 1 and {cached_values}, the number of values that the "
                f"model caches per token{location or ' and layer'}"
            )
        if size <= rotary_size:
            raise JaxkvError(f"kv_rank ({size}) must exceed rope_head_dim ({rotary_size}), which it includes")


def _truncate_rope(rope: RopeConfig, head_dim: int, rotary_size: int) -> RopeConfig:
    """The RoPE that gives `rotary_size` channels the highest frequencies of `rope`."""
    rotated_size = int(head_dim * rope.fraction)
    if rotary_size % 2 or rotary_size > rotated_size:
        raise JaxkvError(
            f"rope_head_dim ({rotary_size}) must be even, and at most the {rotated_size} channels that "
            "the model rotates in each head"
        )
    theta = max(2, rope.theta ** (rotary_size / rotated_size))
    truncated = dataclasses.replace(rope, theta=theta, fraction=1.0)
    expected = compute_frequencies(rope, head_dim)[: rotary_size // 2]
    if not np.allclose(compute_frequencies(truncated, rotary_size), expected, atol=0):
        raise JaxkvError(
            f"rope_head_dim ({rotary_size}) is too small to represent the model's RoPE frequencies "
            f"(theta={rope.theta:g}, scaling={rope.scaling})"
        )
    return truncated
