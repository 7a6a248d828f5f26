"""Attention over a layer whose heads each have a fixed capacity.

Each block of slots is multiplied in place with the queries of the head that owns it, as if it were a KV head.
The blocks of a head are then merged by an online softmax.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxkv.attention import Queries, attend_block, make_attention_mask
from jaxkv.cache import KVBlock, LayerCache
from jaxkv.cache_reading import can_read_in_place
from jaxkv.ops.budget_addressing import BudgetAddressing
from jaxkv.ops.matmul import einsum
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend
from jaxkv.runtime.buckets import round_up


class _PerHeadQueries(Queries):
    """Queries for a block whose positions are [batch, kv_heads, slots], since each head keeps its own."""

    expiries: Int[Array, "batch kv_heads slots"] = None  # type: ignore[assignment]  # follows defaults
    context: int = struct.field(pytree_node=False, default=0)  # exceeds every position

    def make_mask(self, key_positions: Array) -> Bool[Array, "batch kv_heads 1 n slots"]:
        is_visible = jax.vmap(make_attention_mask, (None, 1), 1)(self, key_positions)
        return (is_visible & (self.positions[:, None, :, None] < self.expiries[:, :, None]))[:, :, None]

    def compute_score_bias(self, key_positions: Array) -> Array | None:
        if self.smoother is None or self.unsmoothed is None:
            return None
        return self.smoother.gather_mean_scores(self.unsmoothed, key_positions, self.context)


def attend_budgeted(
    queries: Queries, new_kv: KVBlock | None, cache: LayerCache, backend: Backend
) -> OnlineSoftmaxState:
    """As `jaxkv.attention.attend`, without the tokens that each query's head has evicted by its position."""
    addressing = cache.addressing
    assert isinstance(addressing, BudgetAddressing)
    batch_size, kv_heads, group_size, n, _ = queries.vectors.shape
    arrays = cache.read_slots(0, addressing.segment_size, backend)
    positions, expiries = arrays["positions"][..., 0], addressing.get_slot_expiries(cache.lengths)
    # The heads of a cache that is expanded evict together, so the first one describes all.
    heads = slice(1 if cache.expand else None)
    cached = cache.create_block(arrays, positions[:, 0])._replace(positions=positions[:, heads])
    is_read_in_place = n < MIN_PREFILL_QUERIES and (
        not backend.is_cpu or can_read_in_place(cache, group_size * n, backend)
    )
    upcast = None if is_read_in_place else queries.vectors.dtype

    def attend_queries(queries: Queries) -> OnlineSoftmaxState:
        per_head = _PerHeadQueries(**vars(queries), expiries=expiries[:, heads], context=cache.layout.context)
        if len(addressing.owners) == addressing.shape.kv_heads:
            state = attend_block(per_head, cached, backend, upcast)
        else:
            state = attend_block(_repeat_heads(per_head, addressing.owners), cached, backend, upcast)
            state = _merge_blocks(state, addressing.owners)
        if new_kv is None:
            return state
        per_head = per_head.replace(expiries=addressing.get_token_expiries(new_kv.positions)[:, heads])
        own_block = new_kv._replace(positions=new_kv.positions[:, None])
        return state.merge(attend_block(per_head, own_block, backend, queries.vectors.dtype))

    slot_count = math.prod(cached.keys.data.shape[1:3]) + kv_heads * n
    query_count = max(1, backend.max_block_scores // (batch_size * group_size * slot_count))
    if n <= query_count:
        return attend_queries(queries)
    indices = jnp.arange(round_up(n, query_count)).reshape(-1, query_count)
    states = lax.map(lambda block_indices: attend_queries(queries.select(block_indices, "n")), indices)
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 3), 3, 5)[:, :, :, :n], states)


def _repeat_heads(queries: _PerHeadQueries, owners: np.ndarray) -> _PerHeadQueries:
    vectors, unsmoothed = jax.tree.map(lambda x: x[:, owners], (queries.vectors, queries.unsmoothed))
    smoother = jax.tree.map(lambda x: x[owners], queries.smoother)
    return queries.replace(vectors=vectors, unsmoothed=unsmoothed, smoother=smoother)


def _merge_blocks(state: OnlineSoftmaxState, owners: np.ndarray) -> OnlineSoftmaxState:
    """One state for each head. A product with a one-hot matrix is faster than a scatter."""
    is_owner = np.unique(owners)[:, None] == owners
    max_score = jnp.where(is_owner[:, :, None, None, None], state.max_score[:, None], MASK_VALUE).max(2)
    factors, one_hot = jnp.exp(state.max_score - max_score[:, owners]), jnp.asarray(is_owner, jnp.float32)
    return OnlineSoftmaxState(
        max_score, *(einsum("hk,bkgnd->bhgnd", one_hot, x * factors) for x in state[1:])
    )
