"""Decode attention for Hopper GPUs in Pallas Mosaic GPU: contiguous, ring or paged, in 16 or 8 bits.

A thread block takes one KV head of one sequence, or a split of its slots, and reads only the filled blocks.
A tensor-core matmul has at least 64 rows and a KV head has few queries, so the kernel computes transposes:
the scores are [slots, queries], and the output [head_dim, queries].
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int, Shaped

from jaxkv.attention import Queries, make_attention_mask
from jaxkv.cache import LayerCache
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.base import AttentionKernel, needs_window_mask
from jaxkv.kernels.sharding import BY_SEQUENCE, BY_SEQUENCE_AND_HEAD, is_evenly_sharded, shard_kernel
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState
from jaxkv.runtime import devices
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend

_BLOCK_SIZE = 128  # slots
_STAGE_COUNT = 2  # blocks in shared memory at once
_TARGET_THREAD_BLOCKS = 528  # four for each of an H100's multiprocessors
_QUERY_TILE, _MAX_QUERIES = 8, 32  # for each KV head
_SCALE_GAIN = 128.0  # keeps small scaled probabilities from underflowing float16


class KernelInputs(NamedTuple):
    queries: Float[Any, "batch kv_heads queries head_dim"]
    keys: Shaped[Any, "segments kv_heads segment_size head_dim"]
    values: Shaped[Any, "segments kv_heads segment_size head_dim"]
    key_scales: Float[Any, "batch kv_heads slots"] | None
    value_scales: Float[Any, "batch kv_heads slots"] | None
    bias: Float[Any, "batch kv_heads slots queries"] | None  # added to the scores; MASK_VALUE masks a slot
    lengths: Int[Any, " batch"]
    segments: Int[Any, "batch entries"] | None


@dataclasses.dataclass(frozen=True)
class HopperDecodeKernel(AttentionKernel):
    def find_unmet_requirement(self, config: ModelConfig) -> str | None:
        if devices.get_cuda_generation() != devices.HOPPER:
            return f"a Hopper GPU, such as the H100, not a {devices.get_device_name()}"
        if config.head_dim not in (64, 128):
            return f"a head_dim of 64 or 128, not {config.head_dim}"
        return "matmuls in bfloat16 or float16, not float32" if config.dtype == "float32" else None

    def attend_cache(
        self, queries: Queries, cache: LayerCache, backend: Backend
    ) -> OnlineSoftmaxState | None:
        vectors, segment_size = lax.collapse(queries.vectors, 2, 4), cache.addressing.segment_size
        # A copy moves whole tiles of 8 slots, and never crosses the end of a segment.
        is_aligned = segment_size % _BLOCK_SIZE == 0 or (
            cache.addressing.kind == "paged" and segment_size in (8, 16, 32, 64)
        )
        if not (
            is_aligned
            and cache.slot_count % _BLOCK_SIZE == 0
            and cache.layout.has_dtypes(vectors.dtype.name, "int8", "fp8")
            and queries.vectors.shape[3] < MIN_PREFILL_QUERIES
            and vectors.shape[2] <= _MAX_QUERIES
            and not (backend.shards_batch and cache.addressing.segments is not None)
            and is_evenly_sharded(backend.mesh, queries)
        ):
            return None
        # Only the scales and positions of this block are used, so XLA reads nothing else.
        block = cache.read_block(0, cache.slot_count, backend)
        bias = queries.compute_score_bias(block.positions)
        if needs_window_mask(queries, cache):
            is_visible = make_attention_mask(queries, block.positions)[:, None, None]
            bias = jnp.where(is_visible, 0.0 if bias is None else bias, MASK_VALUE)
        if bias is not None:
            bias = lax.collapse(
                jnp.broadcast_to(bias, (*queries.vectors.shape[:-1], cache.slot_count)), 2, 4
            ).mT
        pool = cache.create_block(cache.buffers, block.positions)
        key_scales, value_scales = (
            None if x.scales is None else x.scales[..., 0] for x in (block.keys, block.values)
        )
        lengths = jnp.minimum(cache.lengths, cache.slot_count)
        inputs = KernelInputs(
            vectors,
            pool.keys.data,
            pool.values.data,
            key_scales,
            value_scales,
            bias,
            lengths,
            cache.addressing.segments,
        )
        kernel = functools.partial(attend_filled_blocks, slot_count=cache.slot_count, softcap=queries.softcap)
        specs: Any = KernelInputs._make([*[BY_SEQUENCE_AND_HEAD] * 6, BY_SEQUENCE, BY_SEQUENCE])
        state = shard_kernel(kernel, backend.mesh, specs)(inputs)
        return jax.tree.map(lambda x: x.reshape(*queries.vectors.shape[:-1], -1), state)


@jax.jit(static_argnames=("slot_count", "softcap"))
def attend_filled_blocks(inputs: KernelInputs, slot_count: int, softcap: float | None) -> OnlineSoftmaxState:
    """The state, as [batch, kv_heads, queries, ...], over each sequence's first `lengths` slots."""
    batch_size, kv_heads, query_count, head_dim = inputs.queries.shape
    padding, dtype = (0, -query_count % _QUERY_TILE), inputs.queries.dtype
    width = query_count + padding[1]
    inputs = inputs._replace(
        queries=jnp.pad(inputs.queries, [(0, 0), (0, 0), padding, (0, 0)]),
        bias=None if inputs.bias is None else jnp.pad(inputs.bias, [(0, 0)] * 3 + [padding]),
    )
    split_count = max(1, min(slot_count // _BLOCK_SIZE, _TARGET_THREAD_BLOCKS // (batch_size * kv_heads)))
    copy_size = min(_BLOCK_SIZE, inputs.keys.shape[2])

    stages = {
        name: _declare_shared((_STAGE_COUNT, _BLOCK_SIZE, *array.shape[3:]), array.dtype)
        for name in ("keys", "values", "key_scales", "value_scales", "bias")
        if (array := getattr(inputs, name)) is not None
    }
    output_shapes = (width,), (width,), (head_dim, width)
    scratch = {
        "stages": stages,
        "stage_barriers": plgpu.Barrier(
            num_arrivals=len(stages) + 2 * (_BLOCK_SIZE // copy_size - 1), num_barriers=_STAGE_COUNT
        ),
        "queries": _declare_shared((width, head_dim), dtype),
        "query_barrier": plgpu.Barrier(),
        "weights": _declare_shared((width, _BLOCK_SIZE), dtype),
        "upcast_values": None
        if inputs.value_scales is None
        else _declare_shared((_BLOCK_SIZE, head_dim), dtype),
        "results": [
            _declare_shared(shape, jnp.float32) if len(shape) > 1 else plgpu.SMEM(shape, jnp.float32)
            for shape in output_shapes
        ],
    }
    grid = batch_size, kv_heads, split_count
    max_score, denominator, accumulator = plgpu.kernel(
        functools.partial(_run_thread_block, split_count=split_count, copy_size=copy_size, softcap=softcap),
        out_type=[jax.ShapeDtypeStruct((*grid, *shape), jnp.float32) for shape in output_shapes],
        scratch_types=[scratch],
        grid=grid,
        grid_names=("sequence", "head", "split"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if devices.get_emulated_platform() else None,
    )(inputs)
    parts = max_score[..., None], denominator[..., None], accumulator.mT
    return OnlineSoftmaxState(*(part[:, :, :, :query_count] for part in parts)).merge_along(2)


def _declare_shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory, with a matrix's rows tiled and swizzled as the tensor cores read them."""
    item_bytes = jnp.dtype(dtype).itemsize
    if len(shape) == 2 and shape[0] == _STAGE_COUNT:  # a vector for each stage
        return plgpu.SMEM(shape, dtype)
    swizzle = math.gcd(128, shape[-1] * item_bytes)
    transforms = plgpu.TilingTransform((8, swizzle // item_bytes)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _run_thread_block(
    inputs: KernelInputs, *refs: Any, split_count: int, copy_size: int, softcap: float | None
) -> None:
    *outputs, scratch = refs
    sequence, head, split = (lax.axis_index(name) for name in ("sequence", "head", "split"))
    stages, barriers = scratch["stages"], scratch["stage_barriers"]
    width, head_dim = scratch["queries"].shape
    dtype, layout, score_shape = scratch["queries"].dtype, plgpu.Layout.WGMMA, (_BLOCK_SIZE, width)
    plgpu.copy_gmem_to_smem(inputs.queries.at[sequence, head], scratch["queries"], scratch["query_barrier"])
    length = inputs.lengths[sequence]
    filled_blocks = lax.div(length + _BLOCK_SIZE - 1, jnp.int32(_BLOCK_SIZE))
    blocks_per_split = lax.div(filled_blocks + split_count - 1, jnp.int32(split_count))
    first_block = split * blocks_per_split
    block_count = jnp.minimum(blocks_per_split, filled_blocks - first_block)

    def fetch_block(index: Any, stage: Any) -> None:
        start, segment_size = (first_block + index) * _BLOCK_SIZE, jnp.int32(inputs.keys.shape[2])
        for offset in range(0, _BLOCK_SIZE, copy_size):
            segment, slot = sequence, lax.rem(start + offset, segment_size)
            if inputs.segments is not None:
                segment = jnp.maximum(inputs.segments[sequence, lax.div(start + offset, segment_size)], 0)
            for name in ("keys", "values"):
                source = getattr(inputs, name).at[segment, head, pl.ds(slot, copy_size)]
                plgpu.copy_gmem_to_smem(
                    source, stages[name].at[stage, pl.ds(offset, copy_size)], barriers.at[stage]
                )
        for name in sorted(stages.keys() - {"keys", "values"}):
            source = getattr(inputs, name).at[sequence, head, pl.ds(start, _BLOCK_SIZE)]
            plgpu.copy_gmem_to_smem(source, stages[name].at[stage], barriers.at[stage])

    def add_block(index: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (max_score, denominators, accumulator), stage = carry, lax.rem(index, jnp.int32(_STAGE_COUNT))
        plgpu.barrier_wait(barriers.at[stage])
        keys, values = stages["keys"].at[stage], stages["values"].at[stage]

        def load_scales(name: str) -> Array:
            scales = plgpu.load(stages[name].at[stage], layout=layout.reduce(1), optimized=False)
            return lax.broadcast_in_dim(scales, score_shape, [0])

        if "key_scales" in stages:
            scores = _multiply_transposed(_load_upcast(keys, dtype), scratch["queries"]) * load_scales(
                "key_scales"
            )
        else:
            scores = _multiply_transposed(keys, scratch["queries"])
        slots = plgpu.broadcasted_iota(jnp.int32, score_shape, 0, layout=layout)
        is_visible = slots < length - (first_block + index) * _BLOCK_SIZE
        if "bias" in stages:
            bias = plgpu.load(stages["bias"].at[stage], layout=layout, optimized=False)
            scores, is_visible = scores + bias, is_visible & (bias > MASK_VALUE)
        if softcap:
            scores = softcap * jnp.tanh(scores / softcap)
        scores = jnp.where(is_visible, scores, MASK_VALUE)

        new_max_score = jnp.maximum(max_score, scores.max(0))
        factor = jnp.exp(max_score - new_max_score)
        weights = jnp.exp(scores - lax.broadcast_in_dim(new_max_score, score_shape, [1]))
        # Summed over the slots only after the last block, since that reduction synchronizes the warps.
        denominators = denominators * lax.broadcast_in_dim(factor, score_shape, [1]) + weights
        if "value_scales" in stages:
            weights *= load_scales("value_scales") * _SCALE_GAIN
            scratch["upcast_values"][...] = _load_upcast(values, dtype)
            values = scratch["upcast_values"]
        transposed = plgpu.layout_cast(weights.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        scratch["weights"].transpose((1, 0))[...] = transposed
        plgpu.commit_smem()
        weighted_sum = _multiply_transposed(values.transpose((1, 0)), scratch["weights"])
        plgpu.commit_smem()  # every warp has read the stage before a copy overwrites it
        pl.when(index + _STAGE_COUNT < block_count)(lambda: fetch_block(index + _STAGE_COUNT, stage))
        return (
            new_max_score,
            denominators,
            accumulator * lax.broadcast_in_dim(factor, accumulator.shape, [1]) + weighted_sum,
        )

    for stage in range(_STAGE_COUNT):
        pl.when(stage < block_count)(functools.partial(fetch_block, stage, stage))
    plgpu.barrier_wait(scratch["query_barrier"])
    initial = (
        plgpu.layout_cast(jnp.full(width, MASK_VALUE, jnp.float32), layout.reduce(0)),
        plgpu.layout_cast(jnp.zeros(score_shape, jnp.float32), layout),
        plgpu.layout_cast(jnp.zeros((head_dim, width), jnp.float32), layout),
    )
    max_score, denominators, accumulator = lax.fori_loop(0, block_count, add_block, initial)
    accumulator /= _SCALE_GAIN if "value_scales" in stages else 1
    for shared, result in zip(scratch["results"], (max_score, denominators.sum(0), accumulator), strict=True):
        shared[...] = result
    plgpu.commit_smem()
    for shared, output in zip(scratch["results"], outputs, strict=True):
        plgpu.copy_smem_to_gmem(shared, output.at[sequence, head, split])
    plgpu.wait_smem_to_gmem(0)


def _load_upcast(quantized: Any, dtype: Any) -> Array:
    """Load int8 or fp8 levels. Hopper has no instruction from fp8 to bfloat16."""
    levels = quantized[...]
    return (levels if levels.dtype == jnp.int8 else levels.astype(jnp.float32)).astype(dtype)


def _multiply_transposed(left: Any, right: Any) -> Array:
    """`left @ right.T` on the tensor cores. `right` is in shared memory."""

    def accumulate(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left.shape[0], right.shape[0]), jnp.float32))
