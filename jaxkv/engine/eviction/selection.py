"""Chooses the token that each slot of a compressed sequence holds. See `ops.budget_addressing`."""

import numpy as np
from jaxtyping import Float, Int

from jaxkv.config.cache_layout import SINK_COUNT, BudgetedShape, LayerShape


def select_positions(layer: LayerShape, scores: Float[np.ndarray, "#kv_heads length"]) -> np.ndarray:
    """The position for each slot, or -1, as [blocks, block_size], or [kv_heads, window] for a ring buffer."""
    length = scores.shape[1]
    if not isinstance(layer, BudgetedShape):
        assert layer.window
        return np.tile(_fill_slots(np.arange(length), layer.window, 0), (layer.kv_heads, 1))
    scores = np.broadcast_to(scores, (layer.kv_heads, length))
    heads = []
    for head_scores, capacity, max_count in zip(
        scores, layer.capacities, layer.max_pinned_counts, strict=True
    ):
        pinned_count = min(max(length, SINK_COUNT), max_count)
        order = _order_tokens(head_scores, pinned_count, layer.recent_count)
        heads.append(_fill_slots(order, capacity, pinned_count))
    return np.concatenate(heads).reshape(-1, layer.block_size)


def _order_tokens(scores: np.ndarray, pinned_count: int, recent_count: int) -> Int[np.ndarray, " length"]:
    """The positions of the pinned tokens, and then those of the others in the order of their eviction."""
    scored_count = min(len(scores), max(len(scores) - recent_count, pinned_count))
    is_sink = np.arange(scored_count) < SINK_COUNT
    ascending = np.argsort(np.where(is_sink, np.inf, scores[:scored_count]), kind="stable")
    unpinned, pinned = np.split(ascending, [max(0, scored_count - pinned_count)])
    return np.concatenate([np.sort(pinned), unpinned, np.arange(scored_count, len(scores))])


def _fill_slots(order: np.ndarray, capacity: int, pinned_count: int) -> Int[np.ndarray, " capacity"]:
    """The contents of a head's slots after the tokens at `order` are written one by one."""
    slots, last = np.arange(capacity), len(order) - 1
    indices = np.where(slots < pinned_count, slots, last - (last - slots) % (capacity - pinned_count))
    return np.where(slots <= last, order[np.clip(indices, 0, last)], -1).astype(np.int32)
