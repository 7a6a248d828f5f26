"""Keys and values as they are stored: floats, or int8, fp8 or packed int4 with scales.

Each vector is quantized on its own, so a token is stored identically however its prompt was chunked.
Attention multiplies the stored data in place, and applies the scales to the scores and the probabilities.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Shaped

from jaxkv.config.cache_layout import STORAGE_DTYPES, count_scale_groups, get_scale_dtype
from jaxkv.config.dtypes import FLOAT_DTYPES
from jaxkv.ops.matmul import multiply_keys, multiply_values
from jaxkv.runtime.backend import Backend

# The largest quantized magnitude. int4's sixteen levels are -7.5 to 7.5, so that none is unused.
MAX_LEVELS = {"int8": 127.0, "fp8": 448.0, "int4": 7.5}
_INT4_CLIP_RATIOS = (1.08, 1.04, 1.0, 0.97, 0.94, 0.9)


class KVArray(struct.PyTreeNode):
    """Keys or values. An int4 byte holds channel i in its low nibble, and i + head_dim / 2 in its high."""

    data: Shaped[Array, "batch kv_heads slots channels"]
    scales: Float[Array, "batch kv_heads slots groups"] | None  # each for an equal run of channels
    dtype: str = struct.field(pytree_node=False)  # a `kv_dtype`
    head_dim: int = struct.field(pytree_node=False)

    def dequantize(self, dtype: Any) -> Float[Array, "batch kv_heads slots head_dim"]:
        if self.scales is None:
            return self.data.astype(dtype)
        levels = self.data.astype(jnp.float32)
        if self.dtype == "int4":  # a CPU concatenates bytes faster than `_unpack_levels`'s floats
            nibbles = jnp.concatenate([self.data & 0x0F, self.data >> 4], -1)
            levels = nibbles[..., : self.head_dim].astype(jnp.float32) - MAX_LEVELS["int4"]
        scaled = levels.reshape(*self.scales.shape, -1) * self.scales[..., None].astype(jnp.float32)
        return scaled.reshape(levels.shape).astype(dtype)

    def cast(self, dtype: Any, backend: Backend) -> "KVArray":
        """The same vectors as unquantized floats of `dtype`."""
        if not backend.is_cpu or self.scales is None:
            return quantize(self.dequantize(dtype), jnp.dtype(dtype).name)
        source = self.replace(data=_upcast_fp8(self.data)) if self.dtype == "fp8" else self
        # Fused into a matmul's loop, dequantization is slower than in a pass of its own.
        return quantize(lax.optimization_barrier(source.dequantize(dtype)), jnp.dtype(dtype).name)

    def compute_scores(
        self, queries: Float[Array, "batch kv_heads queries head_dim"], backend: Backend
    ) -> Float[Array, "batch kv_heads queries slots"]:
        """The dot product of each query with each of these keys."""
        if self.scales is None:
            return multiply_keys(queries, self.data, backend)
        total = None
        for channels, levels, scales, membership in self._split_groups(queries.dtype):
            if total is not None:  # so that only one run's per-group scores are in memory at a time
                total, queries = lax.optimization_barrier((total, queries))
            per_group = queries[:, :, None, :, channels] * membership
            scores = multiply_keys(lax.collapse(per_group, 2, 4), levels, backend)
            scores = (scores.reshape(*per_group.shape[:-1], -1) * scales).sum(2)
            total = scores if total is None else total + scores
        assert total is not None
        return total

    def compute_weighted_sum(
        self, probabilities: Float[Array, "batch kv_heads queries slots"], dtype: Any, backend: Backend
    ) -> Float[Array, "batch kv_heads queries head_dim"]:
        """The sum of these values weighted by `probabilities`, with matmul operands in `dtype`."""
        if self.scales is None:
            return multiply_values(probabilities.astype(dtype), self.data, backend)
        parts, max_level = [], MAX_LEVELS[self.dtype]
        for _, levels, scales, membership in self._split_groups(dtype):
            # Without `max_level`, small scaled probabilities would underflow float16.
            per_group = (probabilities[:, :, None] * (scales * max_level)).astype(dtype)
            sums = multiply_values(lax.collapse(per_group, 2, 4), levels, backend)
            parts.append((sums.reshape(*per_group.shape[:-1], -1) * membership).sum(2) / max_level)
        return jnp.concatenate(parts, -1)

    def _unpack_levels(self, dtype: Any) -> list[Array]:
        """The unscaled levels, as consecutive runs of channels. XLA can fuse each into a matmul."""
        if self.dtype != "int4":
            return [self.data]
        low, high = self.data & 0x0F, self.data[..., : self.head_dim // 2] & 0xF0  # a shift would not fuse
        return [low.astype(dtype) - MAX_LEVELS["int4"], high.astype(dtype) / 16 - MAX_LEVELS["int4"]]

    def _split_groups(self, dtype: Any) -> Iterator[tuple[slice, Array, Array, np.ndarray]]:
        """For each run from `_unpack_levels`: its channels, levels, scales, and each scale's channel mask.

        The scales are [batch, kv_heads, groups, 1, slots], and the mask [groups, 1, channels].
        """
        assert self.scales is not None
        group_of_channel, start = np.arange(self.head_dim) * self.scales.shape[-1] // self.head_dim, 0
        for levels in self._unpack_levels(dtype):
            channels = slice(start, start := start + levels.shape[-1])
            groups = group_of_channel[channels]
            scales = self.scales[..., groups[0] : groups[-1] + 1].astype(jnp.float32).mT[:, :, :, None]
            yield channels, levels, scales, np.unique(groups)[:, None, None] == groups


def quantize(x: Float[Array, "... head_dim"], dtype: str) -> KVArray:
    *leading, head_dim = x.shape
    if dtype in FLOAT_DTYPES:
        return KVArray(x.astype(dtype), None, dtype, head_dim)
    groups, max_level = x.reshape(*leading, count_scale_groups(dtype, head_dim), -1), MAX_LEVELS[dtype]
    scales = _choose_int4_scales(groups) if dtype == "int4" else jnp.abs(groups).max(-1) / max_level
    levels = _scale_to_levels(groups, scales, max_level).reshape(x.shape)
    if dtype == "int4":
        nibbles = jnp.round(levels + max_level).astype(jnp.uint8)
        low, high = jnp.split(jnp.pad(nibbles, [(0, 0)] * len(leading) + [(0, head_dim % 2)]), 2, -1)
        data = low | high << 4
    else:
        data = (jnp.round(levels) if dtype == "int8" else levels).astype(STORAGE_DTYPES[dtype])
    return KVArray(data, scales.astype(get_scale_dtype(dtype)), dtype, head_dim)


def _upcast_fp8(data: Array) -> Array:
    """Through the float16 with the same fields, which a CPU converts in one instruction. NaN is not kept."""
    bits = lax.bitcast_convert_type(data, jnp.int8).astype(jnp.int16) << 7
    # The mask clears the copy of the sign in the exponent, whose bias is greater by 8.
    return lax.bitcast_convert_type(bits & ~0x4000, jnp.float16).astype(jnp.float32) * 2**8


def _scale_to_levels(groups: Array, scales: Array, max_level: float) -> Array:
    return jnp.clip(groups / jnp.where(scales > 0, scales, 1)[..., None], -max_level, max_level)


def _choose_int4_scales(groups: Float[Array, "... groups channels"]) -> Float[Array, "... groups"]:
    """Of a few scales near each group's absolute maximum, the one with the least squared error."""
    max_level = MAX_LEVELS["int4"]
    candidates = jnp.abs(groups).max(-1, keepdims=True) / max_level * jnp.array(_INT4_CLIP_RATIOS)
    candidates = lax.reduce_precision(candidates, exponent_bits=8, mantissa_bits=7)  # as they are stored
    rounded = jnp.round(_scale_to_levels(groups[..., None, :], candidates, max_level) + max_level) - max_level
    errors = jnp.square(rounded * candidates[..., None] - groups[..., None, :]).sum(-1)
    # XLA may compute a sum twice in different orders, so that none equals the minimum. The smallest candidate
    # is then chosen. `argmin` would take a GPU more launches.
    is_best = errors == errors.min(-1, keepdims=True)
    return jnp.where(is_best, candidates, candidates[..., -1:]).max(-1)
