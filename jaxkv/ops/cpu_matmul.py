"""The matmul forms that XLA:CPU runs fastest. All accumulate in float32."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int8

from jaxkv.ops import cpu_streaming
from jaxkv.runtime.backend import Backend

_VECTOR_LANES = 16
_MAX_SWAPPED_TOKENS = 64
# For more tokens XLA's matmul is faster: sooner if the processor can multiply the matrix's dtype.
_MAX_STREAMED_TOKENS, _MAX_EMULATED_STREAMED_TOKENS = 24, 96
_MAX_STREAMED_QUERIES = 16  # for each KV head

type Matmul = Callable[[Array, Array], Array]

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def apply_weight(
    x: Float[Array, "tokens inputs"], matrix: Array, backend: Backend
) -> Float[Array, "tokens outputs"] | None:
    """`x @ matrix.T`, or None where a plain matmul is fastest."""
    is_emulated = matrix.dtype == jnp.float16 or (
        matrix.dtype == jnp.bfloat16 and not backend.has_cpu_bfloat16
    )
    max_streamed_tokens = _MAX_EMULATED_STREAMED_TOKENS if is_emulated else _MAX_STREAMED_TOKENS
    if backend.streams_matmuls and backend.mesh is None and len(x) <= max_streamed_tokens:
        return cpu_streaming.multiply_transposed(*prevent_hoisting(x, matrix))
    if matrix.dtype == jnp.int8:
        return _multiply_int8(x, matrix)
    if matrix.dtype == jnp.float32 and len(x) <= _MAX_SWAPPED_TOKENS:
        return _multiply_swapped(x, matrix)
    if is_emulated:  # the second barrier keeps XLA from undoing the conversion
        x, matrix = prevent_hoisting(x, matrix)
        return _einsum("bi,oi->bo", *prevent_hoisting(x.astype(jnp.float32), matrix.astype(jnp.float32)))
    return None


def multiply_keys(queries: Array, keys: Array, backend: Backend) -> Array:
    if _streams_keys(queries.shape[-2], keys.shape[-2], backend):
        return cpu_streaming.multiply_transposed(queries, keys)

    def multiply(left: Array, right: Array) -> Array:
        if right.dtype == jnp.float32 and left.shape[-2] < _VECTOR_LANES <= right.shape[-2]:
            return _multiply_swapped(left, right)
        return _einsum("...qd,...sd->...qs", left, right)

    return _multiply_per_head(multiply, queries, keys)


def multiply_values(probabilities: Array, values: Array, backend: Backend) -> Array:
    if streams_values(probabilities.shape[-2], values.shape[-2], values.dtype, backend):
        return cpu_streaming.multiply_matrices(probabilities, values)
    return _multiply_per_head(functools.partial(_einsum, "...qs,...sd->...qd"), probabilities, values)


def prevent_hoisting(x: Array, weight: Array) -> tuple[Array, Array]:
    """Make `weight` depend on `x`, so that XLA keeps no upcast copy of it across the decode loop."""
    return lax.optimization_barrier((x, weight))


def streams_values(query_count: int, slot_count: int, dtype: DTypeLike, backend: Backend) -> bool:
    """Whether `multiply_values` converts values of `dtype` as it reads them. XLA is as fast for float32."""
    has_tiles = query_count > 1 and slot_count % cpu_streaming.ROW_ALIGNMENT == 0
    return has_tiles and jnp.dtype(dtype) != jnp.float32 and _streams_keys(query_count, slot_count, backend)


def _streams_keys(query_count: int, slot_count: int, backend: Backend) -> bool:
    is_narrow = query_count <= _MAX_STREAMED_QUERIES and slot_count >= cpu_streaming.ROW_ALIGNMENT
    return backend.streams_matmuls and is_narrow


def _multiply_per_head(multiply: Matmul, per_query: Array, per_slot: Array) -> Array:
    # With batch or head axes of size 1, XLA:CPU would transpose the keys.
    left, right = (
        x.reshape(*(size for size in x.shape[:2] if size > 1), *x.shape[2:]) for x in (per_query, per_slot)
    )
    if left.dtype != right.dtype:
        result = _multiply_high_low(multiply, left, right)
    elif left.shape[-2] == 1:  # as in MHA: XLA:CPU multiplies two rows faster than one
        result = multiply(jnp.concatenate([left, left], -2), right)[..., :1, :]
    else:
        result = multiply(left, right)
    return result.reshape(*per_query.shape[:-1], -1)


def _multiply_high_low(multiply: Matmul, left: Array, right: Array) -> Array:
    """float32 by bfloat16 with no float32 copy of `right`. The high/low split keeps 16 bits of `left`."""
    high = lax.reduce_precision(left, exponent_bits=8, mantissa_bits=7)
    halves = jnp.concatenate([high, left - high], -2).astype(jnp.bfloat16)
    right = right.astype(jnp.bfloat16) if right.dtype.itemsize == 1 else right  # exact for int8 and fp8
    high_result, low_result = jnp.split(multiply(halves, right), 2, -2)
    return high_result + low_result


def _multiply_swapped(
    small: Float[Array, "*heads m k"], large: Float[Array, "*heads n k"]
) -> Float[Array, "*heads m n"]:
    """XLA:CPU repacks the right operand at every call, so in float32 the small operand goes there."""
    heads, last = tuple(range(small.ndim - 2)), (small.ndim - 1,)
    return lax.optimization_barrier(lax.dot_general(large, small, ((last, last), (heads, heads)))).mT


def _multiply_int8(
    x: Float[Array, "tokens inputs"], matrix: Int8[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """CPUs multiply int8 only by int8. `x` gets a high/low split: 8 bits are too few for its outliers."""
    scales = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), 1e-30) / 127
    high = jnp.round(x / scales)
    low = jnp.round((x / scales - high) * 254)
    halves = jnp.concatenate([high, low]).astype(jnp.int8)
    result = jnp.einsum("bi,oi->bo", halves, matrix, preferred_element_type=jnp.int32)
    high_result, low_result = jnp.split(result, 2)
    return (high_result + low_result / 254) * scales
