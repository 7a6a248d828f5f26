"""Decode attention for TPUs in Pallas: contiguous, ring or paged, in bfloat16, float32 or int8.

The kernel takes the buffers as they are stored, [segments, slots, kv_heads * head_dim], and fetches only each
sequence's filled blocks. The queries of several KV heads form one block-diagonal matrix, so a single matmul
over the merged channel axis serves them all, and no lane is padding at head_dim 64.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int

from jaxkv.attention import Queries
from jaxkv.cache import Buffers, LayerCache
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.base import AttentionKernel, needs_window_mask
from jaxkv.kernels.sharding import BY_SEQUENCE, BY_SEQUENCE_AND_HEAD, is_evenly_sharded, shard_kernel
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState
from jaxkv.runtime import devices
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend

_SUBLANES, _LANES = 16, 128  # a bfloat16 tile
# Limits for one grid step. VMEM (16 MiB) holds two blocks each of keys and values, and the matmuls' operands.
_MAX_BLOCK_BYTES, _MAX_SLOTS, _MAX_CHANNELS, _MAX_QUERIES = 2**20, 512, 2048, 128
_MAX_COPIES = 8  # of each buffer; each is a separate operand of the kernel
_MAX_TABLE_ENTRIES = 2**17  # the page table is prefetched into SMEM, which has 1 MiB


class Tiling(NamedTuple):
    """The part of the cache that one grid step reads."""

    head_count: int  # KV heads
    copy_size: int  # slots in one copy from HBM, which never crosses the end of a segment
    copy_count: int


@dataclasses.dataclass(frozen=True)
class TpuDecodeKernel(AttentionKernel):
    def find_unmet_requirement(self, config: ModelConfig) -> str | None:
        if config.head_dim not in (64, 128):
            return f"a head_dim of 64 or 128, not {config.head_dim}"
        if config.dtype not in ("bfloat16", "float32"):
            return f"a model in bfloat16 or float32, not {config.dtype}"
        return None

    def attend_cache(
        self, queries: Queries, cache: LayerCache, backend: Backend
    ) -> OnlineSoftmaxState | None:
        segments = cache.addressing.segments
        if segments is not None:
            segments = segments[:, : pl.cdiv(cache.slot_count, cache.addressing.segment_size)]
        if not (
            queries.vectors.shape[3] < MIN_PREFILL_QUERIES
            and cache.layout.merged_heads
            and cache.layout.has_dtypes("bfloat16", "float32", "int8")
            and queries.smoother is None
            and not needs_window_mask(queries, cache)
            # `segments` indexes the whole cache, of which a shard of the batch holds only a part.
            and (segments is None or (segments.size <= _MAX_TABLE_ENTRIES and not backend.shards_batch))
            and is_evenly_sharded(backend.mesh, queries)
            and (tiling := choose_tiling(queries, cache, backend))
        ):
            return None
        kernel = functools.partial(
            attend_filled_blocks,
            tiling=tiling,
            slot_count=cache.slot_count,
            softcap=queries.softcap,
            interpret=bool(devices.get_emulated_platform()),
        )
        buffer_specs: Any = {
            name: BY_SEQUENCE_AND_HEAD if name.endswith("scales") else PartitionSpec("data", None, "model")
            for name in cache.buffers
        }
        specs = BY_SEQUENCE_AND_HEAD, buffer_specs, BY_SEQUENCE, BY_SEQUENCE
        lengths = jnp.minimum(cache.lengths, cache.slot_count)
        return shard_kernel(kernel, backend.mesh, *specs)(queries.vectors, cache.buffers, lengths, segments)


def choose_tiling(queries: Queries, cache: LayerCache, backend: Backend) -> Tiling | None:
    """The largest tiling of one shard within the limits, or None if none is aligned to the TPU's tiles."""
    _, kv_heads, group, n, head_dim = queries.vectors.shape
    kv_heads //= backend.mesh.shape["model"] if backend.mesh else 1
    head_counts = [
        count
        for count in range(1, min(_MAX_CHANNELS // head_dim, _MAX_QUERIES // (group * n)) + 1)
        if count == kv_heads or kv_heads % count == count * head_dim % _LANES == 0
    ]
    segment_size = cache.addressing.segment_size
    if not head_counts or (segment_size % _LANES and segment_size not in (16, 32, 64)):
        return None
    operands = queries.vectors, cache.buffers["keys"], cache.buffers["values"]
    item_bytes = max(operand.dtype.itemsize for operand in operands)
    max_slots = min(_MAX_SLOTS, _MAX_BLOCK_BYTES // (head_counts[-1] * head_dim * item_bytes))
    copy_size = math.gcd(segment_size, 1 << max_slots.bit_length() - 1)
    copy_count = min(_MAX_COPIES, max_slots // copy_size, pl.cdiv(cache.slot_count, copy_size))
    return Tiling(head_counts[-1], copy_size, copy_count)


@jax.jit(static_argnames=("tiling", "slot_count", "softcap", "interpret"))  # traced once for all layers
def attend_filled_blocks(
    queries: Float[Array, "batch kv_heads group n head_dim"],
    buffers: Buffers,
    lengths: Int[Array, " batch"],
    segments: Int[Array, "batch entries"] | None,
    *,
    tiling: Tiling,
    slot_count: int,
    softcap: float | None,
    interpret: bool,
) -> OnlineSoftmaxState:
    """Attention over each sequence's first `lengths` slots, which are at most `slot_count`."""
    (batch_size, kv_heads, group, n, head_dim), (head_count, copy_size, copy_count) = queries.shape, tiling
    matrices = _build_block_diagonal(queries.reshape(batch_size, -1, head_count, group * n, head_dim))
    row_count, channel_count = matrices.shape[2:]
    table = jnp.arange(batch_size)[:, None] if segments is None else jnp.maximum(segments, 0)
    copies_per_segment, entry_count = buffers["keys"].shape[1] // copy_size, table.shape[1]

    def create_buffer_spec(is_scales: bool, copy: int) -> pl.BlockSpec:
        def map_indices(sequence: Any, heads: Any, step: Any, lengths: Any, table: Any) -> tuple[Any, ...]:
            index = get_copy_index(tiling, copy, step, lengths[sequence])
            segment = table[sequence * entry_count + lax.div(index, copies_per_segment)]
            index = lax.rem(index, copies_per_segment)
            return (segment, heads, 0, index) if is_scales else (segment, index, heads)

        shape = (head_count, 1, copy_size) if is_scales else (copy_size, channel_count)
        return pl.BlockSpec((None, *shape), map_indices)

    def create_row_spec(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, row_count, width), lambda seq, heads, *_: (seq, heads, 0, 0))

    buffer_specs = {
        name: [create_buffer_spec(name.endswith("scales"), copy) for copy in range(copy_count)]
        for name in buffers
    }
    widths = 1, 1, head_dim  # of an `OnlineSoftmaxState`
    state = pl.pallas_call(
        functools.partial(_run_grid_step, tiling=tiling, queries_per_head=group * n, softcap=softcap),
        [jax.ShapeDtypeStruct((*matrices.shape[:-1], width), jnp.float32) for width in widths],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch_size, kv_heads // head_count, pl.cdiv(slot_count, copy_size * copy_count)),
            in_specs=[create_row_spec(channel_count), buffer_specs],
            out_specs=[create_row_spec(width) for width in widths],
            scratch_shapes=[pltpu.VMEM((row_count, channel_count), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="decode_attention",
    )(lengths, table.ravel(), matrices, {name: [array] * copy_count for name, array in buffers.items()})
    unpadded = (part[:, :, : head_count * group * n] for part in state)
    return OnlineSoftmaxState(*(part.reshape(*queries.shape[:-1], -1) for part in unpadded))


def get_copy_index(tiling: Tiling, copy: int, step: Any, length: Any) -> Any:
    """The start, in units of `copy_size`, of the slots that copy number `copy` of grid step `step` reads.

    Past `length` it repeats the previous step's index, and Pallas does not fetch a block that it holds.
    """
    last_index = lax.div(jnp.maximum(length - 1, 0), tiling.copy_size)
    last_step = lax.div(jnp.maximum(last_index - copy, 0), tiling.copy_count)
    return jnp.minimum(jnp.minimum(step, last_step) * tiling.copy_count + copy, last_index)


def _build_block_diagonal(
    queries: Float[Array, "batch blocks heads queries head_dim"],
) -> Float[Array, "batch blocks rows channels"]:
    """One row for each query, zero outside its head's channels. The rows are padded to whole tiles."""
    *leading, head_count, query_count, head_dim = queries.shape
    is_diagonal = np.eye(head_count, dtype=bool).repeat(head_dim, 1)[:, None]
    matrices = jnp.where(is_diagonal, jnp.tile(queries, head_count), 0)
    matrices = matrices.reshape(*leading, head_count * query_count, -1)
    return jnp.pad(matrices, [(0, 0), (0, 0), (0, -matrices.shape[2] % _SUBLANES), (0, 0)])


def _run_grid_step(
    lengths: Any,
    table: Any,
    queries: Any,
    copies: dict[str, list[Any]],
    max_score: Any,
    denominator: Any,
    output: Any,
    accumulator: Any,
    *,
    tiling: Tiling,
    queries_per_head: int,
    softcap: float | None,
) -> None:
    """Merge one block into the state, which stays in VMEM for all steps of a sequence."""
    step, row_count, dtype = pl.program_id(2), queries.shape[0], queries.dtype
    length, start = lengths[pl.program_id(0)], step * tiling.copy_size * tiling.copy_count
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT

    def multiply_block(left: Array, name: str, axis: int) -> Array:
        block = jnp.concatenate([copy[...].astype(dtype) for copy in copies[name]])
        return lax.dot_general(left.astype(dtype), block, (((1,), (axis,)), ((), ())), precision, jnp.float32)

    def select_by_head(arrays: Sequence[Array]) -> Array:
        """Each row from the array of that row's KV head."""
        rows = lax.broadcasted_iota(jnp.int32, (row_count, arrays[0].shape[1]), 0)
        selected = arrays[0]
        for head, array in enumerate(arrays[1:], 1):
            selected = jnp.where(rows >= head * queries_per_head, array, selected)
        return selected

    def apply_scales(x: Array, name: str) -> Array:
        if name not in copies:
            return x
        per_copy = [select_by_head([copy[i] for i in range(tiling.head_count)]) for copy in copies[name]]
        return x * jnp.concatenate(per_copy, 1)

    @pl.when(step == 0)
    def initialize_state() -> None:
        for ref, value in ((max_score, MASK_VALUE), (denominator, 0), (accumulator, 0)):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    @pl.when(start < length)
    def add_block() -> None:
        scores = apply_scales(multiply_block(queries[...], "keys", 1), "key_scales")
        if softcap:
            scores = softcap * jnp.tanh(scores / softcap)
        slots = start + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        scores = jnp.where(slots < length, scores, MASK_VALUE)
        new_max_score = jnp.maximum(max_score[...], scores.max(-1, keepdims=True))
        factor, weights = jnp.exp(max_score[...] - new_max_score), jnp.exp(scores - new_max_score)
        max_score[...] = new_max_score
        denominator[...] = denominator[...] * factor + weights.sum(-1, keepdims=True)
        weighted_sum = multiply_block(apply_scales(weights, "value_scales"), "values", 0)
        accumulator[...] = accumulator[...] * factor + weighted_sum

    @pl.when(step == pl.num_programs(2) - 1)
    def write_diagonal() -> None:
        output[...] = select_by_head(jnp.split(accumulator[...], tiling.head_count, 1))
