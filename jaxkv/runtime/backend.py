"""The choices that differ between CPU, GPU and TPU."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jaxkv.runtime.buckets import get_bucket
from jaxkv.runtime.devices import get_platform, has_cpu_feature

# A step with fewer queries per sequence is decoding or verifying draft tokens; any other is prefill.
MIN_PREFILL_QUERIES = 16
# XLA:CPU copies a whole buffer of these dtypes to update one slot, but not a buffer of their bits.
_CPU_BUFFER_DTYPES = {"float16": "uint16", "float8_e4m3fn": "uint8"}
_MAX_UNVECTORIZED_ROW_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Backend:
    platform: str = dataclasses.field(default_factory=get_platform)  # "cpu", "gpu" or "tpu"
    mesh: jax.sharding.Mesh | None = None  # with axes "data" and "model"
    kernels: tuple[Any, ...] = ()  # of `kernels.base.AttentionKernel`, tried in order before XLA attention
    has_cpu_bfloat16: bool = has_cpu_feature("bf16")  # instructions that multiply it
    # Whether a CPU uses `ops.cpu_streaming`, which needs `compiler_options` and must not be differentiated.
    streams_matmuls: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def shards_batch(self) -> bool:
        return self.mesh is not None and self.mesh.shape["data"] > 1

    @property
    def merges_heads(self) -> bool:
        """Whether buffers end in one axis of kv_heads x head_dim. A TPU pads the last axis to 128."""
        return self.platform == "tpu"

    def get_buffer_dtype(self, dtype: str) -> str:
        return _CPU_BUFFER_DTYPES.get(dtype, dtype) if self.is_cpu else dtype

    def pin_memory_layout(self, array: jax.Array) -> jax.Array:
        """Keep `array` row-major on a TPU, where XLA would copy the cache into an operand's layout."""
        if self.platform != "tpu":
            return array
        # Without the barrier, JAX would give a jitted function's outputs another layout than its inputs.
        return jax.lax.optimization_barrier(with_layout_constraint(array, Layout(tuple(range(array.ndim)))))

    def compute_exp(self, x: jax.Array) -> jax.Array:
        """`exp(x)`. XLA:CPU takes six times as long for rows as short as a page, unless they are joined."""
        if not self.is_cpu or self.mesh or not 1 < x.shape[-1] <= _MAX_UNVECTORIZED_ROW_SIZE:
            return jnp.exp(x)
        return jax.lax.optimization_barrier(jnp.exp(jax.lax.optimization_barrier(x.ravel()))).reshape(x.shape)

    @property
    def writes_before_attention(self) -> bool:
        """Whether a decode step caches its token first, which saves the launches that merge two softmaxes."""
        return not self.is_cpu

    def loops_over_sequences(self, query_length: int) -> bool:
        """Whether a contiguous cache is written one sequence at a time, instead of by one scatter."""
        is_tpu_prefill = self.platform == "tpu" and query_length >= MIN_PREFILL_QUERIES
        return (self.is_cpu or is_tpu_prefill) and not self.shards_batch

    @property
    def has_static_kv_length(self) -> bool:
        """Whether attention reads a number of slots that is fixed at compile time.

        On an accelerator, a data-dependent loop can synchronize with the host in every layer.
        """
        return not self.is_cpu

    def bound_kv_length(self, length: int, capacity: int) -> int | None:
        """The `KVCache.max_kv_length` for sequences of up to `length` cached tokens."""
        return min(get_bucket(length, 512) if length else 0, capacity) if self.has_static_kv_length else None

    @property
    def max_block_scores(self) -> int:
        """The most attention scores that XLA attention holds at once, over all devices."""
        return (2**22 if self.is_cpu else 2**25) * (self.mesh.size if self.mesh else 1)

    def get_attention_dtype(self, model_dtype: str) -> jnp.dtype:
        """The operand dtype of attention's matmuls. CPUs are faster at these shapes in float32."""
        return jnp.dtype("float32" if self.is_cpu else model_dtype)

    def rounds_activations(self, model_dtype: str, token_count: int) -> bool:
        """Whether a layer's matmul outputs are bfloat16, which halves a large step's memory traffic."""
        return not self.is_cpu and model_dtype == "bfloat16" and token_count >= 1024

    @property
    def prefill_shape(self) -> tuple[int, int]:
        """The most tokens that a step of chunked prefill takes from one sequence, and from all together."""
        return (256, 512) if self.is_cpu else (1024, 8192)

    @property
    def packs_prefill(self) -> bool:
        """Whether to use `engine.packed_prefill`. On an accelerator, rows would bypass the causal kernels."""
        return self.is_cpu and self.mesh is None

    def limit_chunk_size(self, chunk_size: int, batch_size: int) -> int:
        """`chunk_size`, reduced to fit `prefill_shape` for a cache of `batch_size` sequences."""
        per_sequence, per_step = self.prefill_shape
        if self.mesh and self.shards_batch:  # a prefill step then takes every sequence
            shard_size = get_bucket(batch_size // self.mesh.shape["data"])
            per_sequence = min(per_sequence, max(MIN_PREFILL_QUERIES, per_step // shard_size))
        return min(chunk_size, per_sequence)

    def get_prefill_batch_size(self, chunk_size: int, batch_size: int) -> int:
        """The most sequences in a prefill step of `chunk_size`, for a cache of `batch_size` sequences."""
        return (
            batch_size if self.shards_batch else max(1, min(batch_size, self.prefill_shape[1] // chunk_size))
        )

    @property
    def compiler_options(self) -> dict[str, str | int]:
        """For the outermost `jax.jit` around prefill and decoding."""
        if not self.is_cpu:
            return {}
        has_only_avx2 = has_cpu_feature("avx2") and not has_cpu_feature("avx512")
        return {
            # The default schedule prepares every layer's operands first, long before they are used.
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            # With AVX2 alone, vectors of 512 bits make a decode step at batch size 1 take 1.4 times as long.
            "xla_cpu_prefer_vector_width": 256 if has_only_avx2 else 512,
            # Lets LLVM reorder sums, which `ops.cpu_streaming` needs. NaN, infinity, division and functions
            # such as exp are not affected: XLA has separate options for them.
            "xla_cpu_enable_fast_math": self.streams_matmuls,
            "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",  # these programs run no slower for it
        }
