"""The interface that `jaxkv.attention.attend` calls, and what its implementations share."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxkv.attention import Queries
from jaxkv.cache import KVBlock, LayerCache
from jaxkv.config.model import ModelConfig
from jaxkv.ops.online_softmax import OnlineSoftmaxState
from jaxkv.runtime.backend import Backend


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """A device-specific implementation. Returning None falls back to XLA attention."""

    def find_unmet_requirement(self, config: ModelConfig) -> str | None:
        """What the kernel needs and this device or model lacks, such as "a head_dim of 64 or 128"."""
        return None

    def attend_causal(
        self, queries: Queries, new_kv: KVBlock, backend: Backend, is_only_block: bool
    ) -> OnlineSoftmaxState | None:
        """If `is_only_block`, the result is merged with nothing, and must be differentiable."""
        return None

    def attend_cache(
        self, queries: Queries, cache: LayerCache, backend: Backend
    ) -> OnlineSoftmaxState | None:
        return None


def restore_block(queries: Queries, block: KVBlock) -> tuple[Array, Array]:
    """Keys and values as floats that need no scales and no score bias, for kernels that take neither."""
    keys = block.keys.dequantize(jnp.float32)
    if queries.smoother is not None:
        keys -= queries.smoother.smooth_keys(jnp.zeros_like(keys), block.positions)
    return keys.astype(queries.vectors.dtype), block.values.dequantize(queries.vectors.dtype)


def needs_window_mask(queries: Queries, cache: LayerCache) -> bool:
    """Whether a cached token can lie outside a query's sliding window."""
    is_exact_ring = cache.addressing.kind == "ring" and cache.has_step_tokens
    return queries.window is not None and queries.window < cache.layout.context and not is_exact_ring
