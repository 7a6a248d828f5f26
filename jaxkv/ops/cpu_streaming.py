"""Matmuls of a few rows by a large matrix, as loops that convert the matrix to float32 while they read it.

XLA:CPU's own matmul first repacks the matrix, which takes longer than multiplying a few rows by it. It
compiles a reduction with several results into one loop, with an accumulator in a register for each. LLVM
vectorizes that loop only with `Backend.compiler_options`.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Shaped

_TILE_SIZE = 3  # 3 x 3 accumulators and their operands fit the 16 vector registers of AVX2
_UNROLLED_ROWS = 8  # LLVM does not unroll a longer loop of this size
ROW_ALIGNMENT = 2 * _UNROLLED_ROWS


def multiply_transposed(
    x: Float[Array, "*heads m k"], matrix: Shaped[Array, "*heads n k"]
) -> Float[Array, "*heads m n"]:
    """`x @ matrix.mT`, vectorized along k."""
    x_parts, matrix_parts = _split_rows(x), _split_rows(matrix)
    products = [
        _upcast(rows)[..., None, :] * _upcast(part)[..., None, :, :]
        for part in x_parts
        for rows in matrix_parts
    ]
    sums = iter(_sum_each(products, x.ndim))
    per_part = [_join_rows([next(sums) for _ in matrix_parts], matrix.shape[-2]).mT for _ in x_parts]
    return _join_rows(per_part, x.shape[-2])


def multiply_matrices(
    x: Float[Array, "*heads m k"], matrix: Shaped[Array, "*heads k n"]
) -> Float[Array, "*heads m n"]:
    """`x @ matrix`, vectorized along n. k must be a multiple of `ROW_ALIGNMENT`.

    LLVM vectorizes only an innermost loop, so the reduction is short enough to unroll, and its partial sums
    are added afterwards.
    """
    *heads, _, column_count = matrix.shape
    first, second = jnp.unstack(matrix.reshape(*heads, 2, -1, 1, _UNROLLED_ROWS, column_count), axis=-5)

    def multiply_halves(part: Array) -> Array:
        weights = _upcast(part).reshape(*part.shape[:-1], 2, -1, _UNROLLED_ROWS, 1)
        left, right = (half.swapaxes(-3, -4) for half in jnp.unstack(weights, axis=-4))
        return left * _upcast(first) + right * _upcast(second)

    partial_sums = _sum_each([multiply_halves(part) for part in _split_rows(x)], x.ndim)
    return _join_rows([part.sum(-3) for part in partial_sums], x.shape[-2])


def _upcast(array: Array) -> Array:
    return array.astype(jnp.float32)


def _sum_each(arrays: list[Array], axis: int) -> list[Array]:
    return lax.reduce(arrays, [np.float32(0)] * len(arrays), lambda a, b: [*map(lax.add, a, b)], [axis])


def _split_rows(array: Array) -> list[Array]:
    """Up to `_TILE_SIZE` slices of equal size. The last may overlap the one before."""
    row_count = array.shape[-2]
    size = math.ceil(row_count / _TILE_SIZE)
    starts = *range(0, row_count - size, size), row_count - size
    return [array[..., start : start + size, :] for start in starts]


def _join_rows(parts: list[Array], row_count: int) -> Array:
    """The inverse of `_split_rows`."""
    *others, last = parts
    joined = jnp.concatenate([*others, last[..., len(parts) * last.shape[-2] - row_count :, :]], -2)
    return lax.optimization_barrier(joined)  # fused with another concatenation, it would not be vectorized
