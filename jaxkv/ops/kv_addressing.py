"""Maps token positions to buffer indices, for contiguous, ring and paged caches.

A buffer's first axis counts equal segments. In a contiguous cache each sequence owns one segment, as long as
the context. A ring buffer is a shorter segment that wraps around. In a paged cache a segment is a page.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped

from jaxkv.config.cache_layout import BufferSpec


class CacheAddressing(struct.PyTreeNode):
    # Each sequence's segments, -1 where it has none. If None, sequence i owns segment i.
    segments: Int[Array, "batch entries"] | None
    kind: Literal["contiguous", "ring", "paged", "budgeted", "recurrent"] = struct.field(pytree_node=False)
    segment_size: int = struct.field(pytree_node=False)

    def read_slots(
        self, array: Array, buffer: BufferSpec, start: Array | int, size: int
    ) -> Shaped[Array, "batch kv_heads size channels"]:
        """Each sequence's `size` slots from `start` on. With pages, both are multiples of the page size."""
        if self.segments is None:
            return from_buffer_order(lax.dynamic_slice_in_dim(array, start, size, buffer.slot_axis), buffer)
        if self.kind != "paged":
            sliced = jax.vmap(lambda segment: slice_segment(array, buffer, segment, start, size)[0])
            return from_buffer_order(sliced(self.segments[:, 0]), buffer)
        pages = lax.dynamic_slice_in_dim(
            self.segments, start // self.segment_size, size // self.segment_size, 1
        )
        # A missing page reads the sequence's own first page, since another sequence's could hold NaN.
        pages = jnp.where(pages < 0, jnp.maximum(self.segments[:, :1], 0), pages)
        pages = lax.optimization_barrier(pages)  # or XLA:CPU would recompute it for every gathered element
        gathered = array.at[pages].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lax.collapse(from_buffer_order(gathered, buffer).swapaxes(1, 2), 2, 4)

    def get_positions(
        self, slots: Int[Array, " slots"], lengths: Int[Array, " batch"]
    ) -> Int[Array, "batch slots"]:
        """The position of the token in each of `slots`, or a negative number if the slot is empty."""
        lengths = lengths[:, None]
        if self.kind != "ring":
            return jnp.where(slots < lengths, slots, -1)
        wrap_count = lengths // self.segment_size
        positions = wrap_count * self.segment_size + slots
        return jnp.where(positions < lengths, positions, positions - self.segment_size)

    def is_one_slice(self, token_count: int) -> bool:
        """Whether a write of `token_count` tokens to one sequence is a single `dynamic_update_slice`."""
        return self.kind == "contiguous" or (self.kind == "ring" and token_count == 1)

    def scatter_tokens(
        self,
        array: Array,
        buffer: BufferSpec,
        update: Shaped[Array, "batch kv_heads n channels"],
        starts: Int[Array, " batch"],
        counts: Int[Array, " batch"],
    ) -> Array:
        """Write each sequence's first `counts` tokens from position `starts` on, in one operation."""
        offsets, counts = jnp.arange(update.shape[2]), jnp.minimum(counts, update.shape[2])
        positions, is_kept = starts[:, None] + offsets, offsets < counts[:, None]
        if self.kind == "ring":  # later tokens of the same update overwrite earlier ones
            is_kept &= offsets >= counts[:, None] - self.segment_size
        segments = self.segments
        if segments is not None:
            if self.kind == "paged":
                segments = jnp.take_along_axis(segments, positions // self.segment_size, 1, mode="clip")
            is_kept &= segments >= 0
        out_of_bounds = self.segment_size + jnp.arange(positions.size).reshape(positions.shape)
        slots = jnp.where(is_kept, positions % self.segment_size, out_of_bounds)
        tokens = jnp.moveaxis(to_buffer_order(update, buffer), buffer.slot_axis, 1).view(array.dtype)

        def scatter(target: Array, tokens: Array, slots: Array, *segments: Array) -> Array:
            indices = (*segments, slots)
            indexed_axes = (*[0] * len(segments), buffer.slot_axis - 1 + len(segments))
            window_axes = tuple(range(slots.ndim, tokens.ndim))
            return lax.scatter(
                target,
                jnp.stack(jnp.broadcast_arrays(*indices), -1),
                tokens,
                lax.ScatterDimensionNumbers(window_axes, indexed_axes, indexed_axes),
                unique_indices=True,
                mode="drop",
            )

        if segments is None:  # a batched scatter stays local to each shard of the batch
            return jax.vmap(scatter)(array, tokens, slots)
        return scatter(array, tokens, slots, jnp.maximum(segments, 0))

    def find_page_owners(
        self, page_count: int, start: int, lengths: Int[Array, " batch"]
    ) -> tuple[Int[Array, " pages"], Int[Array, "pages page_size"], Bool[Array, "batch entries"]]:
        """Invert the page table, for the pages from position `start` on, which must have one owner each.

        Returns each page's sequence, its tokens' positions (-1 if empty), and the table entries in use.
        """
        assert self.segments is not None
        entry_count = self.segments.shape[1]
        first_positions = jnp.arange(entry_count) * self.segment_size
        is_used = (self.segments >= 0) & (first_positions >= start) & (first_positions < lengths[:, None])
        pages = jnp.where(is_used, self.segments, page_count).ravel()
        entries = jnp.full(page_count, -1).at[pages].set(jnp.arange(len(pages)), mode="drop")
        owners, page_indices = jnp.divmod(jnp.maximum(entries, 0), entry_count)
        positions = page_indices[:, None] * self.segment_size + jnp.arange(self.segment_size)
        is_filled = (entries >= 0)[:, None] & (positions < lengths[owners, None])
        return owners, jnp.where(is_filled, positions, -1), is_used

    def has_shared_pages(self, page_count: int, lengths: Int[Array, " batch"]) -> Bool[Array, ""]:
        _, positions, is_used = self.find_page_owners(page_count, 0, lengths)
        return is_used.sum() > (positions[:, 0] >= 0).sum()


def get_start_indices(buffer: BufferSpec, segment: Array | int, slot: Array | int) -> list[Array | int]:
    return [segment, *(slot if axis == "slot" else 0 for axis in buffer.axes[1:])]


def slice_segment(
    array: Array, buffer: BufferSpec, segment: Array | int, start: Array | int, size: int
) -> Array:
    sizes = [1, *array.shape[1:]]
    sizes[buffer.slot_axis] = size
    return lax.dynamic_slice(array, get_start_indices(buffer, segment, start), sizes)


def to_buffer_order(x: Shaped[Array, "... kv_heads slots channels"], buffer: BufferSpec) -> Array:
    if buffer.slot_axis == 1:
        return lax.collapse(x.swapaxes(-2, -3), x.ndim - 2)
    return x.mT if buffer.slot_axis == 3 else x


def from_buffer_order(x: Array, buffer: BufferSpec) -> Shaped[Array, "... kv_heads slots channels"]:
    if buffer.slot_axis == 1:
        return x.reshape(*x.shape[:-1], buffer.kv_heads, -1).swapaxes(-2, -3)
    return x.mT if buffer.slot_axis == 3 else x
