"""Whether a cache and weights fit in a device's memory, and the bandwidth bound on decode throughput."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable

from jaxkv.config.cache_layout import BufferSpec, CacheLayout
from jaxkv.config.mesh import MeshShape
from jaxkv.config.model import ModelConfig
from jaxkv.config.units import format_bytes, format_count
from jaxkv.sizer.devices import Device

MAX_CONTEXT = 2**30
MAX_BATCH = 2**24
_LANES, _SUBLANES = 128, 8  # the shape of a TPU tile, in 32-bit words


@dataclasses.dataclass(frozen=True)
class Fit:
    """The weights and the cache against one device's memory. It excludes activations, so it is optimistic."""

    device: Device
    batch: int
    context: int
    cache_bytes: int  # per device: see `count_required_bytes` and `count_device_bytes`
    weight_bytes: int | None  # per device
    longest_context: int  # at this batch size; 0 if none fits, MAX_CONTEXT if sliding windows bound the cache
    largest_batch: int  # at this context; 0 if none fits
    tokens_per_second: float | None  # the bandwidth bound, summed over the batch, with a full cache

    @property
    def needed_bytes(self) -> int:
        return self.cache_bytes + (self.weight_bytes or 0)

    @property
    def fits(self) -> bool | None:
        """None if the cache fits and the size of the weights is unknown."""
        if self.needed_bytes > self.device.usable_memory:
            return False
        return None if self.weight_bytes is None else True

    def __str__(self) -> str:
        """One sentence, for an out-of-memory error."""
        weights = f" and the weights {format_bytes(self.weight_bytes)}" if self.weight_bytes else ""
        alternatives = [
            format_batch_shape(batch_size, context)
            for batch_size, context in (
                (self.batch, self.longest_context),
                (self.largest_batch, self.context),
            )
            if batch_size and context
        ]
        return (
            f"the cache for {format_batch_shape(self.batch, self.context)} takes "
            f"{format_bytes(self.cache_bytes)}{weights}, and the device has "
            f"{format_bytes(self.device.usable_memory)}"
            + (f"; it can hold {', or '.join(alternatives)}" if alternatives else "")
        )


def format_batch_shape(batch_size: int, context: int) -> str:
    return f"{format_count(batch_size, 'sequence')} of {format_count(context, 'token')}"


def compute_fit(
    layout: CacheLayout,
    device: Device,
    mesh: MeshShape,
    weight_bytes: int | None,
    lookup_bytes: int = 0,
    prompt_capacity: int = MAX_CONTEXT,
) -> Fit:
    """The fit of a cache and weights on each `device` of `mesh`.

    Args:
        lookup_bytes: The part of `weight_bytes` that a decode step does not read: see `count_lookup_bytes`.
        prompt_capacity: Under a `kv_budget`, the most tokens in the full cache of a prompt.
    """
    shard = mesh.shard_layout(layout)

    def count_cache_bytes(batch_size: int, context: int) -> int:
        return count_required_bytes(
            dataclasses.replace(layout, batch=batch_size, context=context), mesh, device, prompt_capacity
        )

    shard_weight_bytes = None if weight_bytes is None else -(-weight_bytes // mesh.model)
    available_bytes = device.usable_memory - (shard_weight_bytes or 0)
    tokens_per_second = None
    if device.bandwidth and shard_weight_bytes is not None:
        bytes_per_step = shard_weight_bytes - lookup_bytes / mesh.model + shard.nbytes
        tokens_per_second = layout.batch * device.bandwidth / bytes_per_step
    return Fit(
        device,
        layout.batch,
        layout.context,
        cache_bytes=count_cache_bytes(layout.batch, layout.context),
        weight_bytes=shard_weight_bytes,
        longest_context=find_largest(
            lambda context: count_cache_bytes(layout.batch, context), available_bytes, MAX_CONTEXT
        ),
        largest_batch=find_largest(
            lambda batch_size: count_cache_bytes(batch_size, layout.context), available_bytes, MAX_BATCH
        ),
        tokens_per_second=tokens_per_second,
    )


def count_required_bytes(
    layout: CacheLayout, mesh: MeshShape, device: Device, prompt_capacity: int = MAX_CONTEXT
) -> int:
    """The bytes on each device. A budgeted cache also needs the full cache of the prompt being compressed."""
    layouts = [layout]
    if layout.is_budgeted and prompt_capacity:
        layouts.append(
            dataclasses.replace(layout.prefill_layout, context=min(layout.context, prompt_capacity))
        )
    return sum(count_device_bytes(mesh.shard_layout(x), device) for x in layouts)


def count_device_bytes(layout: CacheLayout, device: Device) -> int:
    """The bytes that `layout` occupies on `device`, including the estimated tile padding on a TPU."""
    if device.platform != "tpu":
        return layout.nbytes
    layout = dataclasses.replace(layout, merged_heads=True)
    return layout.index_bytes + sum(
        layer_count * _estimate_tiled_bytes(buffer)
        for layer, layer_count in collections.Counter(layout.layers).items()
        for buffer in layout.get_buffers(layer).values()
    )


def count_lookup_bytes(config: ModelConfig, weight_bytes: int) -> int:
    """The part of `weight_bytes` in embedding tables, of which a decode step reads only one vector each."""
    # The LM head reads all of a tied table.
    names = "positions", "per_layer_embedding", *(() if config.tie_embeddings else ("embedding",))
    shapes = config.get_non_layer_weight_shapes()
    return (
        weight_bytes * sum(math.prod(shapes[name]) for name in names if name in shapes) // config.parameters
    )


def find_largest(count_bytes: Callable[[int], int], available_bytes: int, maximum: int) -> int:
    """The largest n in [1, `maximum`] with `count_bytes(n) <= available_bytes`, or 0 if there is none.

    `count_bytes` must be non-decreasing.
    """
    return bisect.bisect_right(range(1, maximum + 1), available_bytes, key=count_bytes)


def _estimate_tiled_bytes(buffer: BufferSpec) -> int:
    """A buffer's bytes on a TPU, which pads the last two axes to whole tiles."""
    *leading_shape, row_count, column_count = buffer.shape
    item_bytes = buffer.nbytes // math.prod(buffer.shape)
    # Items under 32 bits are packed into words along the rows, and a short array gets a shorter tile.
    word_rows = math.ceil(row_count * item_bytes / 4)
    tile_rows = min(_SUBLANES, 1 << (word_rows - 1).bit_length())
    padded_rows = math.ceil(word_rows / tile_rows) * tile_rows
    padded_columns = math.ceil(column_count / _LANES) * _LANES
    return math.prod(leading_shape) * padded_rows * padded_columns * 4
