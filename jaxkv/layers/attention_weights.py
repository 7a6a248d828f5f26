"""Measures the attention that cached tokens receive, from which eviction's scorers rank them."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxkv.attention import Queries, compute_scores
from jaxkv.cache import LayerCache
from jaxkv.ops.online_softmax import OnlineSoftmaxState
from jaxkv.runtime.backend import Backend


def measure_weights(
    queries: Queries, state: OnlineSoftmaxState, cache: LayerCache, backend: Backend
) -> Float[Array, "2 kv_heads slots"]:
    """The largest and the mean weight of each token of `cache.observation`, over a KV head's queries.

    Args:
        state: The attention of `queries` over all keys, which normalizes the weights.
    """
    assert cache.observation is not None
    positions, is_query = cache.observation
    capacity = cache.addressing.segment_size
    slots = positions % capacity
    is_cached = cache.addressing.get_positions(slots, cache.lengths) == positions
    arrays = {name: x[:, :, slots] for name, x in cache.read_slots(0, capacity, backend).items()}
    block = cache.create_block(arrays, jnp.where(is_cached, positions, -1))
    scores = compute_scores(
        queries, block.keys.cast(queries.vectors.dtype, backend), block.positions, backend
    )
    weights = (jnp.exp(scores - state.max_score) / state.denominator)[0] * is_query[:, None]
    return jnp.stack([weights.max((1, 2)), weights.mean(1).sum(1) / is_query.sum()])
