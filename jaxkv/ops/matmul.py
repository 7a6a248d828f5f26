"""Matrix multiplications with float32 accumulation. `cpu_matmul` has the forms that are faster on a CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int8

from jaxkv.ops import cpu_matmul
from jaxkv.runtime.backend import Backend


class Int8Matrix(struct.PyTreeNode):
    """A weight matrix quantized to int8, with a scale for each output."""

    values: Int8[Array, "outputs inputs"]
    scales: Float[Array, " outputs"]


type Matrix = Float[Array, "outputs inputs"] | Int8Matrix


def einsum(subscripts: str, left: Array, right: Array) -> Array:
    """Accumulates in float32, and multiplies float32 in full precision, unlike an accelerator's default."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def apply_weight(
    x: Float[Array, "*tokens inputs"], weight: Matrix, dtype: str, backend: Backend, may_round: bool = False
) -> Float[Array, "*tokens outputs"]:
    """`x @ weight.T` with operands in `dtype`, as float32.

    With `may_round`, the output is rounded to `dtype` where `backend.rounds_activations`.
    """
    tokens = x.reshape(math.prod(x.shape[:-1]), -1)
    matrix = weight.values if isinstance(weight, Int8Matrix) else weight.astype(dtype)
    y = cpu_matmul.apply_weight(tokens, matrix, backend) if backend.is_cpu else None
    if y is None:
        if matrix.dtype == jnp.int8:
            tokens, matrix = cpu_matmul.prevent_hoisting(tokens, matrix)
        tokens, matrix = tokens.astype(dtype), matrix.astype(dtype)
        if backend.is_cpu:
            y = einsum("bi,oi->bo", tokens, matrix)
        elif may_round and backend.rounds_activations(dtype, len(tokens)):
            y = (tokens @ matrix.T).astype(jnp.float32)
        else:
            y = multiply_transposed(tokens, matrix)
    return (y * weight.scales if isinstance(weight, Int8Matrix) else y).reshape(*x.shape[:-1], -1)


def dequantize_matrix(weight: Matrix) -> Float[Array, "outputs inputs"]:
    return weight.values * weight.scales[:, None] if isinstance(weight, Int8Matrix) else weight


def gather_embeddings(table: Matrix, indices: Array) -> Float[Array, "*indices inputs"]:
    if isinstance(table, Int8Matrix):
        return table.values[indices] * table.scales[indices][..., None]
    return table[indices].astype(jnp.float32)


def multiply_keys(
    queries: Float[Array, "batch kv_heads queries channels"],
    keys: Float[Array, "batch kv_heads slots channels"],
    backend: Backend,
) -> Float[Array, "batch kv_heads queries slots"]:
    if backend.is_cpu:
        return cpu_matmul.multiply_keys(queries, keys, backend)
    return multiply_transposed(queries, keys.astype(queries.dtype))


def multiply_values(
    probabilities: Float[Array, "batch kv_heads queries slots"],
    values: Float[Array, "batch kv_heads slots channels"],
    backend: Backend,
) -> Float[Array, "batch kv_heads queries channels"]:
    if backend.is_cpu:
        return cpu_matmul.multiply_values(probabilities, values, backend)
    return multiply_transposed(probabilities, values.astype(probabilities.dtype).mT)


_contract_last_axes = functools.partial(einsum, "...mk,...nk->...mn")


def multiply_transposed(left: Array, right: Array) -> Array:
    """`left @ right.mT` as float32."""
    return (_contract_last_axes if left.dtype == jnp.float32 else _multiply_16_bits)(left, right)


@jax.custom_vjp
def _multiply_16_bits(left: Array, right: Array) -> Array:
    """The backward pass multiplies in the operands' dtype too.

    JAX's own rule would promote 16-bit operands to the float32 of the output's cotangent.
    """
    return _contract_last_axes(left, right)


def _compute_cotangents(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = operands
    cotangent = cotangent.astype(left.dtype)
    return (
        _contract_last_axes(cotangent, right.mT).astype(left.dtype),
        _contract_last_axes(cotangent.mT, left.mT).astype(right.dtype),
    )


_multiply_16_bits.defvjp(lambda *operands: (_contract_last_axes(*operands), operands), _compute_cotangents)
