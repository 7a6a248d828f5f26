"""Causal attention for training, prefill and decoding, and for MHA, GQA and MQA alike.

Queries are grouped by the KV head that they read, so keys and values are never repeated. An online softmax
merges the step's own tokens with blocks of the cache, so only one block of scores exists at a time.
Its state is each query's maximum score, softmax denominator, and weighted sum of values.
"""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxkv.cache import KVBlock, LayerCache
from jaxkv.cache_reading import CacheReader
from jaxkv.ops.kv_quantization import KVArray
from jaxkv.ops.kv_smoothing import KVSmoother
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState, map_query_blocks, merge_states
from jaxkv.runtime.backend import Backend


class Queries(struct.PyTreeNode):
    vectors: Float[Array, "batch kv_heads group n head_dim"]  # scaled, in the dtype of attention's matmuls
    positions: Int[Array, "#batch n"]
    window: int | None = struct.field(pytree_node=False, default=None)
    softcap: float | None = struct.field(pytree_node=False, default=None)
    # KV smoothing subtracts a per-channel mean from the keys before quantization. A score bias, computed from
    # the original queries, then restores the mean's effect.
    smoother: KVSmoother | None = None
    unsmoothed: Float[Array, "batch kv_heads group n head_dim"] | None = None

    def select(self, indices: Array, axis: str) -> "Queries":
        """The queries at `indices` of the "batch" or the "n" axis."""
        vector_axis, position_axis = {"batch": (0, 0), "n": (3, 1)}[axis]
        vectors, unsmoothed = jax.tree.map(
            lambda x: jnp.take(x, indices, vector_axis, mode="clip"), (self.vectors, self.unsmoothed)
        )
        positions = jnp.take(self.positions, indices, position_axis, mode="clip")
        return self.replace(vectors=vectors, positions=positions, unsmoothed=unsmoothed)

    def compute_score_bias(self, key_positions: Int[Array, "batch slots"]) -> Array | None:
        if self.smoother is None or self.unsmoothed is None:
            return None
        return self.smoother.compute_mean_scores(self.unsmoothed, key_positions, self.window is not None)

    def make_mask(self, key_positions: Array) -> Bool[Array, "batch 1 1 n slots"]:
        return make_attention_mask(self, key_positions)[:, None, None]


def attend(
    queries: Queries, new_kv: KVBlock | None, cache: LayerCache | None, backend: Backend
) -> OnlineSoftmaxState:
    """Attention over the step's own keys and values, unless they are cached already, and over the cache.

    Each part goes to the first of `backend.kernels` that does not return None, or else to XLA attention.
    """
    state, has_cached_tokens = None, cache is not None and cache.slot_count > 0
    if new_kv is not None:
        results = (x.attend_causal(queries, new_kv, backend, not has_cached_tokens) for x in backend.kernels)
        state = next(filter(None, results), None) or attend_causal(queries, new_kv, backend)
    if cache is not None and has_cached_tokens:
        cached = next(filter(None, (x.attend_cache(queries, cache, backend) for x in backend.kernels)), None)
        state = merge_states(state, cached) if cached else attend_cache(queries, cache, backend, state)
    assert state is not None
    return state


def make_attention_mask(queries: Queries, key_positions: Array) -> Bool[Array, "batch n slots"]:
    distance = queries.positions[:, :, None] - key_positions[:, None, :]
    is_visible = (key_positions[:, None, :] >= 0) & (distance >= 0)
    return is_visible & (distance < queries.window) if queries.window else is_visible


def compute_scores(
    queries: Queries, keys: KVArray, key_positions: Array, backend: Backend
) -> Float[Array, "batch kv_heads group n slots"]:
    """The masked scores, before the softmax."""
    scores = keys.compute_scores(lax.collapse(queries.vectors, 2, 4), backend)
    scores = scores.reshape(*queries.vectors.shape[:-1], -1)
    if (bias := queries.compute_score_bias(key_positions)) is not None:
        scores += bias
    if queries.softcap:
        scores = queries.softcap * jnp.tanh(scores / queries.softcap)
    return jnp.where(queries.make_mask(key_positions), scores, MASK_VALUE)


def attend_block(
    queries: Queries, block: KVBlock, backend: Backend, upcast: DTypeLike | None = None
) -> OnlineSoftmaxState:
    """Attention over one block, read in its stored format unless `upcast` names a dtype to convert it to."""
    keys, values = (x.cast(upcast, backend) if upcast else x for x in (block.keys, block.values))
    scores = compute_scores(queries, keys, block.positions, backend)
    max_score = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = backend.compute_exp(scores - max_score)
    denominator = weights.sum(-1, keepdims=True)
    if not backend.is_cpu:  # dividing here fuses with the softmax; dividing the output is another launch
        weights, max_score = weights / denominator, max_score + jnp.log(denominator)
        denominator = jnp.ones_like(denominator)
    accumulator = values.compute_weighted_sum(lax.collapse(weights, 2, 4), queries.vectors.dtype, backend)
    return OnlineSoftmaxState(max_score, denominator, accumulator.reshape(*scores.shape[:-1], -1))


def attend_causal(queries: Queries, new_kv: KVBlock, backend: Backend) -> OnlineSoftmaxState:
    """Attention over the step's own tokens, in blocks of queries that the backward pass recomputes."""
    dtype, n = queries.vectors.dtype, queries.vectors.shape[3]
    new_kv = KVBlock(new_kv.keys.cast(dtype, backend), new_kv.values.cast(dtype, backend), new_kv.positions)
    block_count = min(n, math.ceil(math.prod(queries.vectors.shape[:-1]) * n / backend.max_block_scores))
    if block_count == 1 and backend.is_cpu:  # a CPU stores a single block's scores instead
        return attend_block(queries, new_kv, backend)
    recomputed = jax.checkpoint(lambda block_queries: attend_block(block_queries, new_kv, backend))
    if block_count == 1:
        return recomputed(queries)
    return map_query_blocks(
        lambda indices: recomputed(queries.select(indices, "n")),
        queries.vectors,
        new_kv.values.head_dim,
        block_count,
    )


def attend_cache(
    queries: Queries, cache: LayerCache, backend: Backend, state: OnlineSoftmaxState | None = None
) -> OnlineSoftmaxState:
    """Merge attention over the cache into `state`. `CacheReader` chooses the blocks."""

    def attend_part(block: KVBlock, upcast: DTypeLike | None, owners: Array | None) -> OnlineSoftmaxState:
        block_queries = queries if owners is None else queries.select(owners, "batch")
        return attend_block(block_queries, block, backend, upcast)

    return CacheReader(cache, backend, queries.vectors, attend_part).add_cache(state)
