"""KV smoothing: transforms that make keys and values easier to quantize and leave exact attention unchanged.

Each channel's mean is subtracted, keys are scaled against the queries, and a Hadamard rotation spreads the
remaining outliers. The statistics belong to the model (see `jaxkv.engine.calibration`), never to a request.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxkv.config.layer_spec import RopeConfig
from jaxkv.config.rope import compute_frequencies
from jaxkv.ops.matmul import einsum
from jaxkv.ops.rope import apply_rope


class HeadStatistics(NamedTuple):
    key_mean: Float[Array, "kv_heads head_dim"]  # before RoPE
    key_scale: Float[Array, "kv_heads head_dim"]
    value_mean: Float[Array, "kv_heads head_dim"]


class KVSmoother(struct.PyTreeNode):
    statistics: HeadStatistics  # each as [kv_heads, 1, head_dim]
    rope: RopeConfig | None = struct.field(pytree_node=False)

    @classmethod
    def create(cls, statistics: HeadStatistics, rope: RopeConfig | None, kv_heads: int) -> "KVSmoother":
        """Repeats the heads of `statistics` up to `kv_heads`, as a sharded cache does."""
        return cls(jax.tree.map(lambda x: jnp.repeat(x, kv_heads // len(x), 0)[:, None], statistics), rope)

    def smooth_queries(self, queries: Float[Array, "batch kv_heads group n head_dim"]) -> Array:
        return _apply_hadamard(queries * self.statistics.key_scale[:, None])

    def smooth_keys(self, keys: Float[Array, "batch kv_heads n head_dim"], positions: Array) -> Array:
        # RoPE rotates the mean with each position, so a fixed offset would not remove a large key bias.
        mean, scale, _ = self.statistics
        mean = apply_rope(mean, positions[:, None], self.rope) if self.rope else mean
        return _apply_hadamard((keys - mean) / scale)

    def smooth_values(self, values: Float[Array, "batch kv_heads n head_dim"]) -> Array:
        return _apply_hadamard(values - self.statistics.value_mean)

    def restore_output(self, output: Float[Array, "batch kv_heads group n head_dim"]) -> Array:
        return _apply_hadamard(output) + self.statistics.value_mean[:, None]

    def compute_mean_scores(
        self,
        queries: Float[Array, "batch kv_heads group n head_dim"],
        positions: Int[Array, "batch slots"],
        may_wrap: bool,
    ) -> Float[Array, "batch kv_heads group n #slots"]:
        """The term that smoothed keys omit: each unsmoothed query's score with the mean key at `positions`.

        That is a sum of sinusoids in the position. A block's positions are consecutive from one origin, or
        from two if a ring buffer `may_wrap`, so one table of sinusoids serves all sequences and heads.
        """
        if (rope := self.rope) is None:
            return (queries * self.statistics.key_mean[:, None]).sum(-1, keepdims=True)
        offsets = jnp.arange(positions.shape[1])
        coefficients, sinusoids = self._factorize_mean_scores(queries, offsets, rope)

        def compute_scores(origins: Int[Array, " batch"]) -> Array:
            shifted = apply_rope(coefficients, -origins[:, None, None, None], rope)
            return einsum("bhgnd,ds->bhgns", shifted, sinusoids.T)

        origins, is_filled = positions - offsets, positions >= 0
        newest = origins.max(-1, where=is_filled, initial=-(2**30))
        if not may_wrap:
            return compute_scores(newest)
        oldest = origins.min(-1, where=is_filled, initial=2**30)
        is_newest = (origins == newest[:, None])[:, None, None, None]
        return jnp.where(is_newest, compute_scores(newest), compute_scores(oldest))

    def gather_mean_scores(
        self,
        queries: Float[Array, "batch kv_heads group n head_dim"],
        positions: Int[Array, "batch kv_heads slots"],
        context: int,
    ) -> Float[Array, "batch kv_heads group n #slots"]:
        """As `compute_mean_scores`, for any `positions` below `context`."""
        if (rope := self.rope) is None:
            return self.compute_mean_scores(queries, positions, False)
        uses_table = context <= positions.size  # a table is faster, but its size must not follow the context
        coefficients, sinusoids = self._factorize_mean_scores(
            queries, jnp.arange(context) if uses_table else positions, rope
        )
        if uses_table:  # without the barrier, XLA would compute the sinusoids again for every slot
            sinusoids = (
                lax.optimization_barrier(sinusoids)
                .at[positions]
                .get(mode="clip", wrap_negative_indices=False)
            )
        return einsum("bhgnd,bhsd->bhgns", apply_rope(coefficients, jnp.zeros(()), rope), sinusoids)

    def _factorize_mean_scores(
        self, queries: Array, positions: Array, rope: RopeConfig
    ) -> tuple[Array, Array]:
        """Each query's coefficients, which `apply_rope` shifts to an origin, and sinusoids of `positions`."""
        head_dim, mean = queries.shape[-1], self.statistics.key_mean[:, None]
        pair_count = len(compute_frequencies(rope, head_dim))
        (q1, q2, q3), (m1, m2, m3) = (jnp.split(x, [pair_count, 2 * pair_count], -1) for x in (queries, mean))
        # `apply_rope` multiplies by RoPE's amplitude, and is applied to both factors.
        rotary = jnp.concatenate([q1 * m1 + q2 * m2, q2 * m1 - q1 * m2], -1) / rope.amplitude
        sinusoids = apply_rope(jnp.ones(head_dim).at[pair_count : 2 * pair_count].set(0), positions, rope)
        return jnp.concatenate([rotary, q3 * m3], -1), sinusoids


def _apply_hadamard(x: Float[Array, "... head_dim"]) -> Float[Array, "... head_dim"]:
    return einsum("...i,io->...o", x, jnp.asarray(_build_hadamard(x.shape[-1])))


@functools.cache
def _build_hadamard(size: int) -> np.ndarray:
    """An orthogonal matrix that is its own inverse. It is block-diagonal if `size` is not a power of two."""
    if size % 2:
        return np.eye(size, dtype=np.float32)
    return np.kron(_build_hadamard(size // 2), np.array([[1, 1], [1, -1]], np.float32) * 0.5**0.5)
