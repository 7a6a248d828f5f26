"""Measures the statistics that KV smoothing needs, by running a model on the built-in text."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkv.config.cache_layout import CacheLayout
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.model import ModelConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.data.builtin_text import get_encodable_text
from jaxkv.data.tokenizers import Tokenizer
from jaxkv.engine.compiled_functions import CompiledFunctionCache
from jaxkv.model import Decoder, Variables
from jaxkv.ops.kv_smoothing import HeadStatistics

_SEQUENCE_COUNT, _SEQUENCE_LENGTH = 4, 128
# Smoothing takes time in every step, so int8 omits it in layers whose score error is below this.
_MAX_UNSMOOTHED_ERROR = 0.1


def add_smoothing_statistics(
    functions: CompiledFunctionCache, tokenizer: Tokenizer | None, layout: CacheLayout
) -> Variables:
    """The model's variables, with the "smoothing" collection that a quantized cache uses."""
    config = functions.model.config
    batch = create_calibration_batch(
        config, tokenizer, _SEQUENCE_COUNT, min(_SEQUENCE_LENGTH, config.max_context)
    )
    layers = functions(_measure_layers, None, batch)
    smoothing = {
        f"layer_{index}": {"statistics": statistics}
        for index, (statistics, int8_error) in layers.items()
        if requires_smoothing(layout) or int8_error > _MAX_UNSMOOTHED_ERROR
    }
    return {**functions.variables, "smoothing": smoothing}


def requires_smoothing(layout: CacheLayout) -> bool:
    return not layout.dtypes.isdisjoint(("int4", "fp8"))


def create_calibration_batch(
    config: ModelConfig, tokenizer: Tokenizer | None, count: int, length: int, text_fraction: float = 1
) -> np.ndarray:
    """Evenly spaced passages of the built-in text's first `text_fraction`, or else random tokens."""
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(count, length))
    if tokenizer is not None:
        text = get_encodable_text(tokenizer)
        for index, sequence in enumerate(ids):
            start = index * int(len(text) * text_fraction) // count
            passage = tokenizer.encode(text[start : start + 10 * max(length, _SEQUENCE_LENGTH)])[:length]
            sequence[: len(passage)] = passage
    return ids.astype(np.int32)


def _measure_layers(
    model: Decoder, variables: Variables, cache: None, tokens: Array
) -> dict[int, tuple[HeadStatistics, Array]]:
    config, cache_indices = model.config, model.config.cache_indices
    _, captured = model.apply(variables, tokens, method="compute_hidden", mutable="heads")
    layers: dict[int, tuple[HeadStatistics, Array]] = {}
    for index, spec in enumerate(config.layer_specs):
        if spec.reuses_kv:
            layers[index] = layers[cache_indices.index(cache_indices[index])]
        elif not spec.is_recurrent:
            q, k, v = captured["heads"][f"layer_{index}"]["qkv_before_rope"][0]
            layers[index] = _compute_statistics(q, k, v, spec.rope), _estimate_int8_error(q, k, config)
    return layers


def _estimate_int8_error(queries: Array, keys: Array, config: ModelConfig) -> Array:
    """The typical error of a score in the worst KV head, if keys were quantized to int8 without smoothing."""
    rounding = jnp.abs(keys).max(-1).mean((0, 2)) / 127 / 12**0.5
    query_norms = jnp.linalg.norm(queries, axis=-1).mean((0, 2)).reshape(len(rounding), -1).mean(1)
    return (rounding * query_norms).max() * config.score_scale


def _compute_statistics(
    queries: Array, keys: Array, values: Array, rope: RopeConfig | None
) -> HeadStatistics:
    # The first token is an attention sink, with outlying values.
    queries, keys, values = (x[:, :, min(1, x.shape[2] - 1) :] for x in (queries, keys, values))
    kv_heads, head_dim = keys.shape[1], keys.shape[3]
    query_power = jnp.square(queries).mean((0, 2)).reshape(kv_heads, -1, head_dim).mean(1)
    powers = jnp.stack([keys.var((0, 2)), query_power])
    if rope:  # RoPE mixes the two channels of a pair
        pairs = len(compute_frequencies(rope, head_dim))
        first, second, rest = jnp.split(powers, [pairs, 2 * pairs], -1)
        powers = jnp.concatenate([(first + second) / 2] * 2 + [rest], -1)
    key_power, query_power = powers + 1e-3 * powers.mean(-1, keepdims=True) + 1e-20
    # A score's error grows with |key / scale| x |query x scale|, which this scale minimizes.
    return HeadStatistics(keys.mean((0, 2)), (key_power / query_power) ** 0.25, values.mean((0, 2)))
