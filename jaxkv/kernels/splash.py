"""JAX's splash attention, a block-sparse FlashAttention for TPUs, for training and prefill."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Float, Int

from jaxkv.attention import Queries
from jaxkv.cache import KVBlock, LayerCache
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.base import AttentionKernel, needs_window_mask, restore_block
from jaxkv.kernels.sharding import BY_SEQUENCE, BY_SEQUENCE_AND_HEAD, is_evenly_sharded, shard_kernel
from jaxkv.ops.online_softmax import MASK_VALUE, OnlineSoftmaxState
from jaxkv.runtime import devices
from jaxkv.runtime.backend import Backend

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 128, 512  # of queries and of keys


@dataclasses.dataclass(frozen=True)
class SplashKernel(AttentionKernel):
    """Takes steps of a multiple of 128 tokens. The cache is first read into one array of floats."""

    def find_unmet_requirement(self, config: ModelConfig) -> str | None:
        if config.head_dim not in (64, 128, 256):
            return f"a head_dim of 64, 128 or 256, not {config.head_dim}"
        if config.dtype not in ("bfloat16", "float32"):
            return f"a model in bfloat16 or float32, not {config.dtype}"
        return None

    def attend_causal(
        self, queries: Queries, new_kv: KVBlock, backend: Backend, is_only_block: bool
    ) -> OnlineSoftmaxState | None:
        if not _takes_queries(queries, backend):
            return None
        kernel = functools.partial(
            _attend_causal,
            window=queries.window,
            is_only_block=is_only_block,
            softcap=queries.softcap,
            interpret=bool(devices.get_emulated_platform()),
        )
        return shard_kernel(kernel, backend.mesh, *[BY_SEQUENCE_AND_HEAD] * 3)(
            queries.vectors, *restore_block(queries, new_kv)
        )

    def attend_cache(
        self, queries: Queries, cache: LayerCache, backend: Backend
    ) -> OnlineSoftmaxState | None:
        if (
            not _takes_queries(queries, backend)
            or cache.slot_count % _MIN_BLOCK_SIZE
            or needs_window_mask(queries, cache)
        ):
            return None
        keys, values = restore_block(queries, cache.read_block(0, cache.slot_count, backend))
        kernel = functools.partial(
            _attend_cache, softcap=queries.softcap, interpret=bool(devices.get_emulated_platform())
        )
        return shard_kernel(kernel, backend.mesh, *[BY_SEQUENCE_AND_HEAD] * 3, BY_SEQUENCE)(
            queries.vectors, keys, values, cache.lengths
        )


def _takes_queries(queries: Queries, backend: Backend) -> bool:
    return queries.vectors.shape[3] % _MIN_BLOCK_SIZE == 0 and is_evenly_sharded(backend.mesh, queries)


@jax.jit(static_argnames=("window", "is_only_block", "softcap", "interpret"))  # traced once for all layers
def _attend_causal(
    queries: Float[Array, "batch kv_heads group n head_dim"],
    keys: Float[Array, "batch kv_heads n head_dim"],
    values: Float[Array, "batch kv_heads n head_dim"],
    *,
    window: int | None,
    is_only_block: bool,
    softcap: float | None,
    interpret: bool,
) -> OnlineSoftmaxState:
    q, n = lax.collapse(queries, 1, 3), queries.shape[3]
    mask = (
        splash.LocalMask((n, n), (window - 1, 0), 0) if window and window < n else splash.CausalMask((n, n))
    )
    kernel = _create_kernel(mask, q, is_only_block, softcap, interpret)
    if is_only_block:
        return OnlineSoftmaxState.from_output(
            kernel(q, keys, values).reshape(queries.shape), jnp.zeros(q.shape[:-1])
        )
    output, (log_sum_exp,) = kernel(q, keys, values)
    return OnlineSoftmaxState.from_output(output.reshape(queries.shape), log_sum_exp)


@jax.jit(static_argnames=("softcap", "interpret"))
def _attend_cache(
    queries: Float[Array, "batch kv_heads group n head_dim"],
    keys: Float[Array, "batch kv_heads slots head_dim"],
    values: Float[Array, "batch kv_heads slots head_dim"],
    lengths: Int[Array, " batch"],
    *,
    softcap: float | None,
    interpret: bool,
) -> OnlineSoftmaxState:
    """An empty sequence has a log-sum-exp of `MASK_VALUE`, and so no weight in a merge."""
    # All queries attend to the same slots, so those of a group share blocks, and keys are fetched less often.
    q, slot_count = lax.collapse(queries, 2, 4), keys.shape[2]
    is_filled = jnp.arange(slot_count) < lengths[:, None]
    segment_ids = splash.SegmentIds(jnp.ones((len(q), q.shape[2]), jnp.int32), is_filled.astype(jnp.int32))
    kernel = _create_kernel(splash.FullMask((q.shape[2], slot_count)), q, False, softcap, interpret)
    output, (log_sum_exp,) = kernel(q, keys, values, segment_ids)
    return OnlineSoftmaxState.from_output(output.reshape(queries.shape), log_sum_exp)


def _create_kernel(
    mask: splash.Mask,
    queries: Float[Array, "batch heads n head_dim"],
    is_differentiable: bool,
    softcap: float | None,
    interpret: bool,
) -> Callable[..., Any]:
    """Splash attention over a batch. Unless `is_differentiable`, it also returns the log-sum-exp."""
    block_q, block_kv = (math.gcd(size, _MAX_BLOCK_SIZE) for size in mask.shape)
    block_sizes = splash.BlockSizes(block_q, block_kv)
    if is_differentiable:
        block_sizes = splash.BlockSizes(
            block_q,
            block_kv,
            block_q_dkv=block_q,
            block_kv_dkv=block_kv,
            block_q_dq=block_q,
            block_kv_dq=block_kv,
        )
    head_masks = splash.MultiHeadMask([mask] * queries.shape[1])

    def call_kernel(*operands: Any) -> Any:
        # Created here because it holds traced arrays, which a `custom_vjp` rule must not close over.
        kernel = splash.make_splash_mha_single_device(
            head_masks,
            block_sizes=block_sizes,
            save_residuals=not is_differentiable,
            mask_value=MASK_VALUE,
            attn_logits_soft_cap=softcap,
            interpret=interpret,
        )
        return jax.vmap(kernel)(*operands)

    return _set_precision(call_kernel, "highest" if queries.dtype == jnp.float32 else "default")


def _set_precision(function: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """`function` with a default matmul precision, since splash attention has no parameter for it.

    A context manager around the call alone would miss the backward pass, which is traced later.
    """

    def call_function(target: Callable[..., Any], *args: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return target(*args)

    wrapped = jax.custom_vjp(lambda *args: call_function(function, *args))
    wrapped.defvjp(lambda *args: call_function(jax.vjp, function, *args), call_function)
    return wrapped
