"""The online softmax, which computes attention in parts: over blocks of keys, and over blocks of queries."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

MASK_VALUE = -1e30  # finite, so that a fully masked block yields no NaN


class OnlineSoftmaxState(NamedTuple):
    """Attention over a subset of the keys, before normalization."""

    max_score: Float[Array, "batch kv_heads group n 1"]
    denominator: Float[Array, "batch kv_heads group n 1"]  # the sum of exp(score - max_score)
    accumulator: Float[Array, "batch kv_heads group n head_dim"]  # the values, summed with those weights

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> "OnlineSoftmaxState":
        """Attention over no keys, with an accumulator of this `shape`."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros[..., :1] + MASK_VALUE, zeros[..., :1], zeros)

    @classmethod
    def from_output(cls, output: Array, log_sum_exp: Array) -> "OnlineSoftmaxState":
        """The state for a normalized `output`. `log_sum_exp` has an element for each query."""
        log_sum_exp = log_sum_exp.reshape(*output.shape[:-1], 1)
        return cls(log_sum_exp, jnp.ones_like(log_sum_exp), output.astype(jnp.float32))

    def merge(self, other: "OnlineSoftmaxState") -> "OnlineSoftmaxState":
        max_score = jnp.maximum(self.max_score, other.max_score)
        own_factor, other_factor = jnp.exp(self.max_score - max_score), jnp.exp(other.max_score - max_score)
        return OnlineSoftmaxState(
            max_score,
            self.denominator * own_factor + other.denominator * other_factor,
            self.accumulator * own_factor + other.accumulator * other_factor,
        )

    def merge_along(self, axis: int) -> "OnlineSoftmaxState":
        """Merge the states that are stacked along an extra `axis`."""
        max_score = self.max_score.max(axis)
        factors = jnp.exp(self.max_score - jnp.expand_dims(max_score, axis))
        return OnlineSoftmaxState(max_score, *((part * factors).sum(axis) for part in self[1:]))

    def merge_segments(self, segment_ids: Int[Array, " batch"], segment_count: int) -> "OnlineSoftmaxState":
        """Merge the states of the first axis that have equal ids. An id of `segment_count` is dropped."""
        max_score = jnp.maximum(jax.ops.segment_max(self.max_score, segment_ids, segment_count), MASK_VALUE)
        factors = jnp.exp(self.max_score - max_score.at[segment_ids].get(mode="clip"))
        sums = (jax.ops.segment_sum(part * factors, segment_ids, segment_count) for part in self[1:])
        return OnlineSoftmaxState(max_score, *sums)

    def normalize(self) -> Float[Array, "batch kv_heads group n head_dim"]:
        """The attention output. The denominator is below 1 only for an empty sequence."""
        return self.accumulator / jnp.maximum(self.denominator, 0.5)


def merge_states(state: OnlineSoftmaxState | None, other: OnlineSoftmaxState) -> OnlineSoftmaxState:
    return other if state is None else state.merge(other)


def map_query_blocks(
    attend: Callable[[Int[Array, " block"]], OnlineSoftmaxState],
    queries: Float[Array, "batch kv_heads group n head_dim"],
    value_dim: int,
    min_block_count: int,
) -> OnlineSoftmaxState:
    """Concatenate what `attend` returns for the indices of each block of the n axis."""
    n = queries.shape[3]
    block_size = 1 << (n // min_block_count).bit_length() - 1  # rounded down to a power of two

    def write_block(index: Array, state: OnlineSoftmaxState) -> OnlineSoftmaxState:
        start = jnp.minimum(index * block_size, n - block_size)
        block_state = attend(start + jnp.arange(block_size))
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 3), state, block_state)

    # Overwriting a copy of the queries keeps XLA from allocating every layer's output at the start.
    buffer = lax.stop_gradient(queries).astype(jnp.float32)
    output = buffer if value_dim == buffer.shape[4] else buffer[..., :1].repeat(value_dim, 4)
    initial = OnlineSoftmaxState(buffer[..., :1], buffer[..., :1], output)
    return lax.fori_loop(0, math.ceil(n / block_size), write_block, initial)
