"""Maps token positions to slots in a layer whose heads each have a fixed capacity (see `BudgetedShape`).

A head's first slots are pinned: they hold the attention sinks and the prompt's highest-scoring tokens. The
others are a ring buffer, so each new token evicts the ring's oldest. Compression puts a prompt's tokens into
the ring by ascending score, so that decoding evicts them in that order and needs no scores.

A slot's expiry is the position of the token that overwrites it. Queries from there on do not attend to it,
so a step of many tokens gives the same result as one token at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, Shaped

from jaxkv.config.cache_layout import SINK_COUNT, BudgetedShape, BufferSpec
from jaxkv.ops.kv_addressing import CacheAddressing

_NEVER = np.iinfo(np.int32).max


class BudgetAddressing(CacheAddressing):
    shape: BudgetedShape = struct.field(pytree_node=False)
    prompt_lengths: Int[Array, " batch"]

    @property
    def owners(self) -> Int[np.ndarray, " blocks"]:
        return np.array(self.shape.owners)

    def get_slot_expiries(self, lengths: Int[Array, " batch"]) -> Int[Array, "batch blocks block_size"]:
        """Each slot's expiry, or 0 if it is empty."""
        pinned_counts, ring_sizes = self._get_partitions()
        lengths, slots = lengths[:, None, None], np.arange(sum(self.shape.capacities), dtype=np.int32)
        slots = slots.reshape(-1, self.shape.block_size) - self._get_first_slots()[self.owners]
        next_slots = pinned_counts + (lengths - pinned_counts) % ring_sizes
        pinned_counts, ring_sizes, next_slots = (
            x[:, self.owners] for x in (pinned_counts, ring_sizes, next_slots)
        )
        expiries = lengths + slots - next_slots + jnp.where(slots < next_slots, ring_sizes, 0)
        return jnp.where(slots < lengths, jnp.where(slots < pinned_counts, _NEVER, expiries), 0)

    def get_token_expiries(self, positions: Int[Array, "batch n"]) -> Int[Array, "batch kv_heads n"]:
        """The expiries of the slots that new tokens at `positions` are written to."""
        pinned_counts, ring_sizes = self._get_partitions()
        return jnp.where(positions[:, None] < pinned_counts, _NEVER, positions[:, None] + ring_sizes)

    def scatter_tokens(
        self,
        array: Array,
        buffer: BufferSpec,
        update: Shaped[Array, "batch kv_heads n channels"],
        starts: Int[Array, " batch"],
        counts: Int[Array, " batch"],
    ) -> Array:
        pinned_counts, ring_sizes = self._get_partitions()
        positions = starts[:, None] + jnp.arange(update.shape[2])
        ends = (starts + jnp.minimum(counts, update.shape[2]))[:, None, None]
        is_kept = (positions[:, None] < ends) & (self.get_token_expiries(positions) >= ends)
        ring_slots = pinned_counts + (positions[:, None] - pinned_counts) % ring_sizes
        slots = self._get_first_slots() + jnp.minimum(positions[:, None], ring_slots)
        blocks, slots = jnp.divmod(slots, self.shape.block_size)
        blocks = jnp.where(is_kept, blocks, len(self.owners) + np.arange(blocks.size).reshape(blocks.shape))

        def scatter(target: Array, tokens: Array, slots: Array, *leading_indices: Array) -> Array:
            indices = (*leading_indices, *[slice(None)] * (buffer.slot_axis - 2), slots)
            return target.at[indices].set(tokens.view(target.dtype), mode="drop", unique_indices=True)

        if self.segments is None:  # a batched scatter stays local to each shard of the batch
            return jax.vmap(scatter)(array, update, slots, blocks)
        return scatter(array, update, slots, self.segments[:, :, None], blocks)

    def _get_first_slots(self) -> Int[np.ndarray, "kv_heads 1"]:
        return np.cumsum([0, *self.shape.capacities[:-1]], dtype=np.int32)[:, None]

    def _get_partitions(self) -> tuple[Int[Array, "batch kv_heads 1"], Int[Array, "batch kv_heads 1"]]:
        """The number of pinned slots in each head, and the size of its ring."""
        max_counts, capacities = np.array([self.shape.max_pinned_counts, self.shape.capacities], np.int32)
        pinned_counts = jnp.clip(self.prompt_lengths[:, None], SINK_COUNT, max_counts)
        return pinned_counts[..., None], jnp.subtract(capacities, pinned_counts)[..., None]
