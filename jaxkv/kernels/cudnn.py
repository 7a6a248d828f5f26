"""cuDNN's FlashAttention on NVIDIA GPUs, for training and prefill, and as a decode kernel.

It is called through JAX's private wrapper, because the public one rounds the log-sum-exp to 16 bits, which
is too coarse to merge the step's own tokens with the cache.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Int

from jaxkv.attention import Queries
from jaxkv.cache import KVBlock, LayerCache
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.base import AttentionKernel, needs_window_mask, restore_block
from jaxkv.kernels.sharding import BY_SEQUENCE, BY_SEQUENCE_AND_HEAD, is_evenly_sharded, shard_kernel
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState
from jaxkv.runtime import devices
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES, Backend


@dataclasses.dataclass(frozen=True)
class CudnnKernel(AttentionKernel):
    """Takes training and prefill steps. A paged or quantized cache is first read into one array of floats."""

    def find_unmet_requirement(self, config: ModelConfig) -> str | None:
        generation = devices.get_cuda_generation()
        if generation < devices.AMPERE:
            return f"an NVIDIA GPU from Ampere on, not a {devices.get_device_name()}"
        max_head_dim = 128 if generation == devices.AMPERE else 256
        if config.head_dim % 8 or config.head_dim > max_head_dim:
            return f"a head_dim that is a multiple of 8 up to {max_head_dim}, not {config.head_dim}"
        if config.dtype == "float32":
            return "matmuls in bfloat16 or float16, not float32"
        return "a model without attention_softcap" if config.attention_softcap else None

    def attend_causal(
        self, queries: Queries, new_kv: KVBlock, backend: Backend, is_only_block: bool
    ) -> OnlineSoftmaxState | None:
        n = queries.vectors.shape[3]
        if n < MIN_PREFILL_QUERIES or not is_evenly_sharded(backend.mesh, queries):
            return None
        window = queries.window if queries.window and queries.window < n else None
        kernel = functools.partial(_attend_causal, window=window, is_only_block=is_only_block)
        return shard_kernel(kernel, backend.mesh, *[BY_SEQUENCE_AND_HEAD] * 3)(
            queries.vectors, *restore_block(queries, new_kv)
        )

    def attend_cache(
        self, queries: Queries, cache: LayerCache, backend: Backend
    ) -> OnlineSoftmaxState | None:
        if (
            not self.supports_cache(queries, cache)
            or needs_window_mask(queries, cache)
            or not is_evenly_sharded(backend.mesh, queries)
        ):
            return None
        keys, values = restore_block(queries, cache.read_block(0, self.count_slots(cache), backend))
        kernel = shard_kernel(_attend_cache, backend.mesh, *[BY_SEQUENCE_AND_HEAD] * 3, BY_SEQUENCE)
        return kernel(queries.vectors, keys, values, jnp.minimum(cache.lengths, keys.shape[2]))

    def supports_cache(self, queries: Queries, cache: LayerCache) -> bool:
        return queries.vectors.shape[3] >= MIN_PREFILL_QUERIES

    def count_slots(self, cache: LayerCache) -> int:
        return cache.slot_count


@dataclasses.dataclass(frozen=True)
class CudnnDecodeKernel(CudnnKernel):
    """Takes decode steps over buffers that cuDNN can read in place, each sequence up to its own length."""

    def attend_causal(self, queries: Queries, new_kv: KVBlock, backend: Backend, is_only_block: bool) -> None:
        return None

    def supports_cache(self, queries: Queries, cache: LayerCache) -> bool:
        is_dense = cache.addressing.segments is None and cache.layout.has_dtypes(queries.vectors.dtype.name)
        return is_dense and queries.vectors.shape[3] < MIN_PREFILL_QUERIES

    def count_slots(self, cache: LayerCache) -> int:
        """All of them, since a slice of a buffer would be a copy."""
        return cache.addressing.segment_size


def _attend_causal(
    queries: Array, keys: Array, values: Array, window: int | None, is_only_block: bool
) -> OnlineSoftmaxState:
    # The projections produce tokens before heads, so in this order XLA cancels the transposes.
    q, k, v = (x.swapaxes(1, 2) for x in (lax.collapse(queries, 1, 3), keys, values))
    n = q.shape[1]
    if is_only_block:  # JAX differentiates only even lengths. Under the causal mask, padding changes nothing.
        q, k, v = (jnp.pad(x, [(0, 0), (0, n % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    result = _call_cudnn(
        q,
        k,
        v,
        mask_type=fused.MaskType.CAUSAL,
        qkv_layout="BTNH",
        sliding_window_length=window,
        return_residual=not is_only_block,
    )
    output, log_sum_exp = (result[:, :n], jnp.zeros(queries.shape[:-1])) if is_only_block else result
    return OnlineSoftmaxState.from_output(output.swapaxes(1, 2).reshape(queries.shape), log_sum_exp)


def _attend_cache(
    queries: Array, keys: Array, values: Array, lengths: Int[Array, " batch"]
) -> OnlineSoftmaxState:
    output, log_sum_exp = _call_cudnn(
        lax.collapse(queries, 1, 3),
        keys,
        values,
        q_seqlen=jnp.full_like(lengths, queries.shape[3]),
        kv_seqlen=jnp.maximum(lengths, 1),
        mask_type=fused.MaskType.PADDING,
        qkv_layout="BNTH",
        return_residual=True,
    )
    state = OnlineSoftmaxState.from_output(output.reshape(queries.shape), log_sum_exp)
    return state._replace(
        max_score=jnp.where(lengths[:, None, None, None, None] > 0, state.max_score, MASK_VALUE)
    )


def _call_cudnn(q: Array, k: Array, v: Array, **options: Any) -> Any:
    """Returns the output and, with `return_residual`, the log-sum-exp as [batch, heads, n]."""
    if not devices.get_emulated_platform():
        return fused.dot_product_attention(q, k, v, **options)
    axis, window = options["qkv_layout"].index("T"), options.get("sliding_window_length")
    output, log_sum_exp = jax.nn.dot_product_attention(
        *(x.swapaxes(1, axis).astype(jnp.float32) for x in (q, k, v)),
        scale=1.0,
        is_causal=options["mask_type"] == fused.MaskType.CAUSAL,
        key_value_seq_lengths=options.get("kv_seqlen"),
        local_window_size=window and (window - 1, 0),
        return_residual=True,
    )
    output = output.swapaxes(1, axis).astype(q.dtype)
    return (output, log_sum_exp.mT) if options["return_residual"] else output
