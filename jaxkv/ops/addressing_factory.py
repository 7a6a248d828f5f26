"""Chooses the addressing for a layer of the cache."""

import jax.numpy as jnp
from jax import Array

from jaxkv.config.cache_layout import BudgetedShape, CacheLayout, RecurrentShape
from jaxkv.ops.budget_addressing import BudgetAddressing
from jaxkv.ops.kv_addressing import CacheAddressing
from jaxkv.ops.state_addressing import StateAddressing


def create_addressing(
    layout: CacheLayout,
    lengths: Array,
    page_table: Array | None,
    batch_indices: Array | None,
    counts: Array | None,
    prompt_lengths: Array | None,
) -> CacheAddressing:
    """`layout` has one layer. The other arguments are the fields of `KVCache` with the same names."""
    (shape,) = layout.layers
    capacity = shape.count_slots(layout.context)
    segments = None if batch_indices is None else batch_indices[:, None]
    if isinstance(shape, BudgetedShape):
        prompt_lengths = 0 * lengths if prompt_lengths is None else prompt_lengths
        return BudgetAddressing(segments, "budgeted", shape.block_size, shape, prompt_lengths)
    if isinstance(shape, RecurrentShape):
        counts = None if counts is None else jnp.minimum(counts, layout.context - lengths)
        return StateAddressing(segments, "recurrent", capacity, counts)
    if page_table is not None and layout.page_size and layout.is_paged(shape):
        table = page_table if batch_indices is None else page_table[batch_indices]
        return CacheAddressing(table, "paged", layout.page_size)
    return CacheAddressing(segments, "ring" if layout.is_ring(shape) else "contiguous", capacity)
