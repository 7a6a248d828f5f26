"""Reads a layer's cache for XLA attention: whole, in blocks, or page-major."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxkv.cache import KVBlock, LayerCache
from jaxkv.ops.cpu_matmul import streams_values
from jaxkv.ops.kv_addressing import from_buffer_order
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState, merge_states
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend
from jaxkv.runtime.buckets import round_up

_MIN_BLOCK_SIZE = 128
_MAX_POOL_RATIO = 3  # of the slots in all pages to those that the batch can fill
# Smaller blocks would read fewer empty slots, and yet measure slower.
_CPU_DECODE_BLOCK_SIZES, _CPU_PREFILL_BLOCK_SIZES = (1024, 192), (256, 96)
_CPU_MAX_POOL_RATIO = 1.25  # of the slots in all pages to those that blocks would read

type State = OnlineSoftmaxState | None


@dataclasses.dataclass(frozen=True)
class CacheReader:
    cache: LayerCache
    backend: Backend
    queries: Array  # [batch, kv_heads, group, n, head_dim]; only the shape and the dtype are used
    # Takes a block, any dtype to upcast it to and, if its first axis is the pages, each page's batch index.
    attend_block: Callable[[KVBlock, DTypeLike | None, Array | None], OnlineSoftmaxState]

    @property
    def is_decode(self) -> bool:
        return self.queries.shape[3] < MIN_PREFILL_QUERIES

    @property
    def queries_per_head(self) -> int:
        return math.prod(self.queries.shape[2:4])

    @property
    def allows_page_major(self) -> bool:
        """Not if so many queries read one latent that a page's float32 outputs are larger than the page."""
        cache = self.cache
        has_large_outputs = "values" not in cache.buffers and 4 * self.queries_per_head > cache.alignment
        return cache.addressing.kind == "paged" and not has_large_outputs

    def add_cache(self, state: State) -> OnlineSoftmaxState:
        """Merge attention over the cache into `state`, which is None if the step's tokens are cached too."""
        if self.backend.has_static_kv_length:
            return self._add_static_length(state)
        return self._add_filled_slots(state or OnlineSoftmaxState.create_empty(self.queries.shape))

    def _add_static_length(self, state: State) -> OnlineSoftmaxState:
        """Read all of `cache.slot_count`, with no data-dependent loop, as an accelerator must."""
        cache, slot_count = self.cache, self.cache.slot_count
        if not self.is_decode:
            size = max(_MIN_BLOCK_SIZE, self.backend.max_block_scores // math.prod(self.queries.shape[:-1]))
            size = min(slot_count, round_up(size, cache.alignment))
            return self._add_blocks(state, 0, size, math.ceil(slot_count / size))
        # Gathering pages copies them, so it is faster only if the batch uses a small part of all pages.
        is_small_pool = cache.layout.token_capacity <= _MAX_POOL_RATIO * len(cache.lengths) * slot_count
        shared_length = round_up(cache.max_shared_length, cache.alignment)
        if self.allows_page_major and is_small_pool and shared_length < slot_count:
            state = self._add_pages(state, shared_length)
            return self._add_block(state, 0, shared_length) if shared_length else state
        return self._add_whole_buffer(state)

    def _add_filled_slots(self, state: State) -> OnlineSoftmaxState:
        """Loop over little more than the filled slots, as a CPU can at no cost.

        XLA:CPU copies a block before it multiplies it. So a decode step reads a cache that is full enough
        whole and in place.
        """
        cache, slot_count = self.cache, self.cache.slot_count
        sizes = _CPU_DECODE_BLOCK_SIZES if self.is_decode else _CPU_PREFILL_BLOCK_SIZES
        *large_sizes, small_size = (round_up(size, cache.alignment) for size in sizes)
        filled_slots = jnp.minimum(cache.lengths.max(), slot_count)

        def add_all_if(condition: Array, add_all: Callable[[State], State]) -> tuple[State, Array]:
            """The state, and the slots that are left for blocks."""
            return lax.cond(condition, add_all, lambda x: x, state), jnp.where(condition, 0, filled_slots)

        max_blocked_slots: float = slot_count
        if (
            self.is_decode
            and not cache.expand
            and can_read_in_place(cache, self.queries_per_head, self.backend)
        ):
            batch_size, pool_size = len(cache.lengths), cache.layout.token_capacity
            if cache.addressing.segments is None:
                if slot_count <= 2 * small_size:
                    return self._add_whole_buffer(state)
                max_blocked_slots = slot_count / 2
                state, filled_slots = add_all_if(filled_slots >= max_blocked_slots, self._add_whole_buffer)
            elif self.allows_page_major:
                is_full = pool_size <= _CPU_MAX_POOL_RATIO * batch_size * filled_slots
                is_shared = cache.addressing.has_shared_pages(cache.layout.pages, cache.lengths)
                state, filled_slots = add_all_if(is_full & ~is_shared, lambda x: self._add_pages(x, 0))
        start: Array | int = 0
        for size in (size for size in large_sizes if size < max_blocked_slots):
            count = (filled_slots - start) // size
            state, start = self._add_blocks(state, start, size, count), start + count * size
        size = min(small_size, slot_count)
        return self._add_blocks(state, start, size, (filled_slots - start + size - 1) // size)

    def _add_block(
        self, state: State, start: Array | int, size: int, upcast: DTypeLike | None = None
    ) -> OnlineSoftmaxState:
        block = self.cache.read_block(start, size, self.backend)
        return merge_states(state, self.attend_block(block, upcast, None))

    def _add_pages(self, state: State, start: int) -> OnlineSoftmaxState:
        """Page-major attention from position `start` on: over all pages in place, in their stored order.

        Each page is multiplied with the queries of its owner, the one sequence that uses it. So `start` must
        lie past any prefix that sequences share.
        """
        cache, pin_memory_layout = self.cache, self.backend.pin_memory_layout
        assert cache.addressing.segments is not None
        table = cache.addressing.segments[:, : cache.slot_count // cache.alignment]
        owners, positions, is_used = cache.addressing.replace(segments=table).find_page_owners(
            cache.layout.pages, start, cache.lengths
        )
        pool = {k: from_buffer_order(pin_memory_layout(cache.buffers[k]), x) for k, x in cache.specs.items()}
        per_page = self.attend_block(cache.create_block(pool, positions), None, owners)
        if self.backend.is_cpu:  # a scatter is faster here; on a GPU its sums would not be deterministic
            segment_ids = jnp.where(positions[:, 0] >= 0, owners, len(table))
            return merge_states(state, per_page.merge_segments(segment_ids, len(table)))
        per_entry = (
            jnp.where(is_used[:, :, None, None, None, None], part.at[table].get(mode="clip"), empty)
            for part, empty in zip(per_page, (MASK_VALUE, 0, 0), strict=True)
        )
        return merge_states(state, OnlineSoftmaxState(*per_entry).merge_along(1))

    def _add_whole_buffer(self, state: State) -> OnlineSoftmaxState:
        return self._add_block(state, 0, self.cache.slot_count)

    def _add_blocks(
        self, state: State, start: Array | int, size: int, count: Array | int
    ) -> OnlineSoftmaxState:
        dtype = self.queries.dtype
        return lax.fori_loop(0, count, lambda i, x: self._add_block(x, start + i * size, size, dtype), state)


def can_read_in_place(cache: LayerCache, queries_per_head: int, backend: Backend) -> bool:
    """Whether a CPU's matmuls read the buffers with no float32 copy."""
    is_streamed = streams_values(queries_per_head, cache.addressing.segment_size, "int8", backend)
    return cache.layout.has_dtypes("float32", "bfloat16", *["int8"] * is_streamed)
