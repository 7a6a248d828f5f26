"""The KV cache: preallocated, static in shape, and written in place with `lax.dynamic_update_slice`.

A step is one forward pass. It attends over the cache and its own tokens, and then commits as many of them as
each sequence keeps. Padding and rejected draft tokens are never written, so a sliding-window layer is a ring
buffer of exactly its window. An accelerator's decode step and a CPU's packed prefill write before attending.
Read `KVCache`, its `commit`, and `_update_slices` first. `LayerCache` is attention's view of one layer.

A token's position is its index in its sequence, which has at most `layout.context` tokens. A slot stores one
token's keys and values. A segment is an index of a buffer's first axis: one sequence's slots, or one page.
Quantization (`ops.kv_quantization`) and addressing (`ops.kv_addressing`) are independent. A recurrent layer
has no slots, only one state for each sequence (`ops.state_addressing`), which the same counts commit.

Axis names, here and throughout: batch (sequences), n (a step's tokens in each sequence), kv_heads, group
(query heads for each KV head), slots, entries (of a page table), head_dim, hidden, vocabulary.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxkv.config.cache_layout import (
    STORAGE_DTYPES,
    BufferSpec,
    CacheLayout,
)
from jaxkv.ops.addressing_factory import create_addressing
from jaxkv.ops.kv_addressing import CacheAddressing, get_start_indices, slice_segment, to_buffer_order
from jaxkv.ops.kv_quantization import KVArray, quantize
from jaxkv.ops.state_addressing import StateAddressing
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.buckets import round_up
from jaxkv.runtime.sharding import get_buffer_sharding

# One layer's arrays by name (see `CacheLayout.get_buffers`), or a step's updates to them.
type Buffers = dict[str, Array]


class KVBlock(NamedTuple):
    keys: KVArray
    values: KVArray
    positions: Int[Array, "batch slots"]  # negative where a slot is empty


class Observation(NamedTuple):
    """Makes each layer add the attention weights of some cached tokens to its KV update."""

    positions: Int[Array, " slots"]  # consecutive
    is_query: Bool[Array, " n"]  # false for padding


class LayerCache(struct.PyTreeNode):
    """One layer's view of a `KVCache`. See there for `lengths` and `max_shared_length`."""

    buffers: Buffers
    lengths: Int[Array, " batch"]
    addressing: CacheAddressing
    layout: CacheLayout = struct.field(pytree_node=False)  # `layout.layers` has one element
    slot_count: int = struct.field(pytree_node=False)  # the leading slots of a sequence that may be filled
    max_shared_length: int = struct.field(pytree_node=False)
    observation: Observation | None = None
    has_step_tokens: bool = struct.field(pytree_node=False, default=False)  # written before attention
    # Set if the cache holds a compressed form, such as a latent. It is applied to each block that is read.
    expand: Callable[[KVBlock], KVBlock] | None = struct.field(pytree_node=False, default=None)

    @property
    def specs(self) -> dict[str, BufferSpec]:
        return self.layout.get_buffers(self.layout.layers[0])

    @property
    def alignment(self) -> int:
        """The start and size of a read are multiples of this."""
        return self.addressing.segment_size if self.addressing.kind == "paged" else 1

    def create_update(self, keys: Array, values: Array | None) -> Buffers:
        """Quantize a step's keys and any values, each [batch, kv_heads, n, head_dim], for storage."""
        k = quantize(keys, self.layout.key_dtype)
        update = {"keys": k.data, "key_scales": k.scales}
        if values is not None:
            v = quantize(values, self.layout.value_dtype)
            update |= {"values": v.data, "value_scales": v.scales}
        if "positions" in self.buffers:
            positions = self.lengths[:, None, None] + jnp.arange(keys.shape[2])
            update["positions"] = jnp.broadcast_to(positions, keys.shape[:3])[..., None]
        return {name: array for name, array in update.items() if array is not None}

    def create_block(self, arrays: Buffers, positions: Array) -> KVBlock:
        def create_array(name: str, dtype: str, head_dim: int) -> KVArray:
            # A CPU stores float16 and fp8 as their bits, so the data is bitcast back.
            data = lax.bitcast_convert_type(arrays[f"{name}s"], STORAGE_DTYPES[dtype])
            return KVArray(data, arrays.get(f"{name}_scales"), dtype, head_dim)

        (shape,) = self.layout.layers
        keys = create_array("key", self.layout.key_dtype, shape.key_dim)
        values = create_array("value", self.layout.value_dtype, shape.value_dim) if shape.value_dim else keys
        block = KVBlock(keys, values, positions)
        return self.expand(block) if self.expand else block

    def read_slots(self, start: Array | int, size: int, backend: Backend) -> Buffers:
        return {
            name: self.addressing.read_slots(backend.pin_memory_layout(self.buffers[name]), spec, start, size)
            for name, spec in self.specs.items()
        }

    def read_block(self, start: Array | int, size: int, backend: Backend) -> KVBlock:
        """`size` slots from `start` on. A block that would pass the end moves back, and masks the overlap."""
        last_start = self.slot_count - size
        first = min(start, last_start) if isinstance(start, int) else jnp.minimum(start, last_start)
        slots = first + jnp.arange(size)
        positions = jnp.where(slots >= start, self.addressing.get_positions(slots, self.lengths), -1)
        return self.create_block(self.read_slots(first, size, backend), positions)

    def write_tokens(self, update: Buffers, counts: Int[Array, " batch"], backend: Backend) -> Buffers:
        """The buffers with the first `counts` of each sequence's tokens written now, before attention."""
        counts = jnp.minimum(counts, self.layout.context - self.lengths)
        return _write_updates([self], [update], counts, backend)[0]

    def include_tokens(self, buffers: Buffers, counts: Int[Array, " batch"]) -> "LayerCache":
        """The view of the `buffers` that `write_tokens` has returned."""
        lengths = self.lengths + jnp.minimum(counts, self.layout.context - self.lengths)
        return self.replace(buffers=buffers, lengths=lengths, has_step_tokens=True)


class KVCache(struct.PyTreeNode):
    layers: tuple[Buffers, ...]
    lengths: Int[Array, " batch"]  # tokens committed in each sequence
    layout: CacheLayout = struct.field(pytree_node=False)
    # Each layer's KV updates between a forward pass and `commit`; None if the layers wrote them already.
    pending: tuple[Buffers, ...] | None = None

    # The engine's features set the other fields. A contiguous cache needs none of them.
    page_table: Int[Array, "batch entries"] | None = None  # -1 where a sequence has no page
    # Selects a sub-batch: sequence i of a step and of `lengths` is the cache's sequence `batch_indices[i]`.
    batch_indices: Int[Array, " batch"] | None = None
    # The next `commit`'s counts, if known before the step. A recurrent layer's update is then its new state.
    counts: Int[Array, " batch"] | None = None
    # Static upper bound on `lengths`. An accelerator reads this many slots, or all if it is None.
    max_kv_length: int | None = struct.field(pytree_node=False, default=None)
    # Static upper bound on the leading tokens of a sequence that lie in pages shared with another.
    max_shared_length: int = struct.field(pytree_node=False, default=0)
    # With a `kv_budget`, the length at which each sequence was compressed. None is equivalent to 0.
    prompt_lengths: Int[Array, " batch"] | None = None
    observation: Observation | None = None

    def get_layer(self, index: int) -> LayerCache:
        layout = dataclasses.replace(self.layout, layers=(self.layout.layers[index],))
        addressing = create_addressing(
            layout, self.lengths, self.page_table, self.batch_indices, self.counts, self.prompt_lengths
        )
        capacity = layout.layers[0].count_slots(layout.context)
        slot_count = capacity if self.max_kv_length is None else min(capacity, self.max_kv_length)
        if addressing.kind == "paged":
            slot_count = round_up(slot_count, addressing.segment_size)
        return LayerCache(
            self.layers[index],
            self.lengths,
            addressing,
            layout,
            slot_count,
            self.max_shared_length,
            self.observation,
        )

    def select_layers(self, indices: slice) -> "KVCache":
        layout = dataclasses.replace(self.layout, layers=self.layout.layers[indices])
        return self.replace(layers=self.layers[indices], layout=layout)

    def commit(self, counts: Int[Array, " batch"], backend: Backend) -> "KVCache":
        """Keep each sequence's first `counts` tokens of the step. Tokens past the capacity are dropped."""
        counts, layers = jnp.minimum(counts, self.layout.context - self.lengths), self.layers
        if self.pending is not None:
            # The barrier orders the writes after the step's last read, so XLA updates the buffers in place.
            updates, counts = lax.optimization_barrier((self.pending, counts))
            layers = _write_updates([*map(self.get_layer, range(len(layers)))], updates, counts, backend)
        return self.replace(layers=layers, lengths=self.lengths + counts, pending=None, counts=None)


def allocate(layout: CacheLayout, backend: Backend | None = None) -> KVCache:
    """An empty cache of exactly `layout.nbytes`. With pages, the caller fills in `page_table`."""
    backend = backend or Backend()
    # A TPU stores kv_heads x head_dim as one axis, which needs less padding.
    layout = dataclasses.replace(layout, merged_heads=backend.merges_heads)

    def create_array(buffer: BufferSpec, value: int = 0) -> Array:
        sharding = backend.mesh and get_buffer_sharding(buffer, backend.mesh)
        return jnp.full(buffer.shape, value, backend.get_buffer_dtype(buffer.dtype), device=sharding)

    layers = tuple(
        {k: create_array(x) for k, x in layout.get_buffers(layer).items()} for layer in layout.layers
    )
    page_table = create_array(layout.page_table, -1) if layout.page_table else None
    return KVCache(layers, create_array(layout.lengths), layout, page_table=page_table)


def _write_updates(
    layers: Sequence[LayerCache], updates: Sequence[Buffers], counts: Int[Array, " batch"], backend: Backend
) -> tuple[Buffers, ...]:
    """Write by one `dynamic_update_slice` for each sequence, or by its batched form, a scatter."""
    # `pin_memory_layout` keeps XLA from copying a TPU's buffers into another order of axes.
    results = [jax.tree.map(backend.pin_memory_layout, layer.buffers) for layer in layers]
    sliced_layers = {}
    for index, (layer, update) in enumerate(zip(layers, updates, strict=True)):
        if isinstance(addressing := layer.addressing, StateAddressing):
            results[index] = addressing.write_state(results[index], update, counts)
            continue
        n = update["keys"].shape[2]
        if addressing.is_one_slice(n) and (len(counts) == 1 or backend.loops_over_sequences(n)):
            sliced_layers[index] = results[index]
            continue
        results[index] = {
            name: addressing.scatter_tokens(results[index][name], spec, update[name], layer.lengths, counts)
            for name, spec in layer.specs.items()
        }

    def write_sequence(batch_index: Array | int, targets: dict[int, Buffers]) -> dict[int, Buffers]:
        return {
            i: _update_slices(layers[i].replace(buffers=x), updates[i], counts, batch_index)
            for i, x in targets.items()
        }

    if len(counts) == 1:
        sliced_layers = write_sequence(0, sliced_layers)
    elif sliced_layers:  # one loop for all layers
        sliced_layers = lax.fori_loop(0, len(counts), write_sequence, sliced_layers)
    return jax.tree.map(
        backend.pin_memory_layout, tuple(sliced_layers.get(i, x) for i, x in enumerate(results))
    )


@jax.jit  # traced once for all equal layers
def _update_slices(layer: LayerCache, update: Buffers, counts: Array, batch_index: Array | int) -> Buffers:
    """Write the first `counts[batch_index]` tokens of one sequence's `update` after its cached tokens."""
    segments, capacity, n = layer.addressing.segments, layer.addressing.segment_size, update["keys"].shape[2]
    segment = batch_index if segments is None else segments[batch_index, 0]
    size, slot = min(n, capacity), layer.lengths[batch_index] % capacity
    # XLA would clamp a slice that passes the end of the buffer, so the tokens shift within the slice.
    # With capacity 8, slot 6 and n = 4, `start` is 4 and `sources` is [-2, -1, 0, 1].
    start = jnp.minimum(slot, capacity - size)
    sources = start - slot + jnp.arange(size)
    is_kept = (sources >= 0) & (sources < jnp.minimum(counts[batch_index], n))

    def write_buffer(array: Array, spec: BufferSpec, tokens: Array) -> Array:
        tokens = lax.dynamic_slice_in_dim(tokens, batch_index, 1)
        tokens = tokens if n == 1 else jnp.take(tokens, sources, axis=2, mode="clip")
        tokens = to_buffer_order(tokens, spec).view(array.dtype)
        mask = lax.broadcast_in_dim(is_kept, tokens.shape, [spec.slot_axis])
        tokens = jnp.where(mask, tokens, slice_segment(array, spec, segment, start, size))
        return lax.dynamic_update_slice(array, tokens, get_start_indices(spec, segment, start))

    return {name: write_buffer(layer.buffers[name], x, update[name]) for name, x in layer.specs.items()}
