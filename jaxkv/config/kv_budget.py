"""Divides a `kv_budget`, the mean number of slots per KV head, into a fixed capacity for each head.

Only layers of equal shape exchange slots, so a cache's bytes do not depend on how the budget is divided.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from jaxkv.config.cache_layout import SINK_COUNT, BudgetedShape, CacheLayout, LayerShape
from jaxkv.errors import JaxkvError

KVBudget = Annotated[int, Meta(ge=2 * SINK_COUNT, le=2**24)]

_MAX_BLOCK_SIZE, _MIN_MEAN_BLOCKS = 64, 8
# Fractions of the budget. Heads with a small share still depend on their recent tokens.
_MIN_CAPACITY_FRACTION, _RECENT_FRACTION = 3 / 8, 1 / 4


def apply_budget(
    layers: Sequence[LayerShape],
    budget: int,
    max_length: int,
    shard_count: int = 1,
    shares: Sequence[Sequence[float]] | None = None,
    pinned_fraction: float = 0.0,
) -> tuple[LayerShape, ...]:
    """`layers` under a `budget`. A layer whose sliding window is within the budget stays a ring buffer.

    Args:
        max_length: The most tokens in a sequence, beyond which no head needs slots.
        shard_count: The devices on the mesh's model axis, among which each block's slots are divided.
        shares: For each layer, a weight for each head, or one weight if its heads evict together. By default
            all heads have the same capacity.
    """
    block_size, shares = get_block_size(budget, shard_count), shares or [[1.0]] * len(layers)
    indices_by_shape, result = collections.defaultdict(list), list(layers)
    for index, layer in enumerate(layers):
        if layer.count_slots(max_length) > budget:
            indices_by_shape[layer].append(index)
    for layer, indices in indices_by_shape.items():
        block_counts = iter(
            _apportion_blocks(
                [share for index in indices for share in shares[index]],
                mean=budget // block_size,
                minimum=math.ceil(max(2 * SINK_COUNT, budget * _MIN_CAPACITY_FRACTION) / block_size),
                maximum=math.ceil(layer.count_slots(max_length) / block_size),
            )
        )
        for index in indices:
            capacities = tuple(next(block_counts) * block_size for _ in shares[index])
            capacities *= layer.kv_heads // len(capacities)
            result[index] = BudgetedShape(
                *dataclasses.astuple(layer),
                capacities=capacities,
                block_size=capacities[0] if len(set(capacities)) == 1 else block_size,
                recent_count=int(budget * _RECENT_FRACTION),
                pinned_fraction=pinned_fraction,
            )
    return tuple(result)


def create_budgeted_layout(layout: CacheLayout, budget: int | None, shard_count: int) -> CacheLayout:
    """`layout` with equal capacities, and so with the bytes of any calibration, if there is a `budget`."""
    layers = apply_budget(layout.layers, budget, layout.context, shard_count) if budget else layout.layers
    return dataclasses.replace(layout, layers=layers)


def get_block_size(budget: int, shard_count: int) -> int:
    """The unit of capacity. The budget is rounded down to a multiple of it, by an eighth at most."""
    if budget < 2 * SINK_COUNT * shard_count:
        raise JaxkvError(
            f"kv_budget must be at least {2 * SINK_COUNT * shard_count} with {shard_count} devices on the "
            f"mesh's model axis, not {budget}"
        )
    max_slots_per_shard = min(_MAX_BLOCK_SIZE, budget // _MIN_MEAN_BLOCKS) // shard_count or 1
    return shard_count << (max_slots_per_shard.bit_length() - 1)


def _apportion_blocks(shares: Sequence[float], mean: int, minimum: int, maximum: int) -> list[int]:
    """Block counts that are proportional to `shares` within the bounds, by the Sainte-Laguë method."""
    if len(set(shares)) == 1:
        return [mean] * len(shares)
    counts = [minimum] * len(shares)
    queue = sorted((-share / (minimum + 0.5), minimum, index) for index, share in enumerate(shares))
    for _ in range((mean - minimum) * len(shares)):
        *_, index = heapq.heappop(queue)
        counts[index] += 1
        if counts[index] < maximum:
            heapq.heappush(queue, (-shares[index] / (counts[index] + 0.5), counts[index], index))
    return counts
