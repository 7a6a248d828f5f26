"""Reads and writes the buffers of a recurrent layer, which hold one fixed-size state for each sequence.

A state is "recurrent_state" and "conv_state". An update is either a new state, or a step's "keys", "deltas",
"log_decays" and "conv_inputs", from which the state after any number of its tokens follows.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxkv.config.cache_layout import BufferSpec
from jaxkv.ops.delta_rule import apply_deltas
from jaxkv.ops.kv_addressing import CacheAddressing

type Arrays = dict[str, Array]


class StateAddressing(CacheAddressing):
    counts: Int[Array, " batch"] | None = None  # see `KVCache.counts`

    def read_slots(self, array: Array, buffer: BufferSpec, start: Array | int, size: int) -> Array:
        """The whole state, which has no slots."""
        return self._select_sequences(array)

    def read_state(self, buffers: Arrays) -> Arrays:
        """Each sequence's state. That of an empty sequence is arbitrary, and its first token discards it."""
        return jax.tree.map(self._select_sequences, buffers)

    def write_state(self, buffers: Arrays, update: Arrays, counts: Int[Array, " batch"]) -> Arrays:
        """The buffers after `counts` tokens of `update`. A sequence with a count of 0 is not written."""
        if "deltas" in update:
            update = advance_state(self.read_state(buffers), update, counts)

        def write_buffer(array: Array, state: Array) -> Array:
            if self.segments is None:
                return lax.select(lax.broadcast_in_dim(counts > 0, state.shape, [0]), state, array)
            indices = jnp.where(counts > 0, self.segments[:, 0], len(array) + jnp.arange(len(counts)))
            return array.at[indices].set(state, mode="drop", unique_indices=True)

        return jax.tree.map(write_buffer, buffers, update)

    def _select_sequences(self, array: Array) -> Array:
        return array if self.segments is None else array[self.segments[:, 0]]


def advance_state(state: Arrays, update: Arrays, counts: Int[Array, " batch"]) -> Arrays:
    """`state` after each sequence's first `counts` tokens of a step."""
    history_length = state["conv_state"].shape[1]
    indices = counts[:, None, None] + jnp.arange(history_length)[:, None]
    return {
        "recurrent_state": apply_deltas(
            state["recurrent_state"], update["keys"], update["deltas"], update["log_decays"], counts
        ),
        "conv_state": jnp.take_along_axis(update["conv_inputs"], indices, 1, mode="clip"),
    }
