"""The three baselines for merging KV heads from the GQA paper (Ainslie et al., 2023)."""

import numpy as np

from jaxkv.config.conversion import ConversionMethod
from jaxkv.config.model import ModelConfig
from jaxkv.conversion.layer_hook import Weights


def pool_heads(
    config: ModelConfig,
    weights: Weights,
    kv_heads: int,
    method: ConversionMethod,
    generator: np.random.Generator,
) -> Weights:
    """A layer's weights with `kv_heads` KV heads, each pooled from a group of adjacent heads."""
    merged = dict(weights)
    for name in sorted(weights.keys() & {"key", "key_bias", "value", "value_bias"}):
        weight = np.asarray(weights[name], np.float32)
        heads = weight.reshape(kv_heads, -1, config.head_dim, *weight.shape[1:])
        pooled: np.ndarray = heads.mean(1) if method == "mean" else heads[:, 0]
        if method == "random":  # a matrix keeps its standard deviation, and a bias becomes zero
            pooled = generator.normal(0, weight.std() if weight.ndim == 2 else 0, pooled.shape)
        merged[name] = pooled.reshape(-1, *weight.shape[1:])
    return merged
