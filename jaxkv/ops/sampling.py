"""Samples the next token on the device. Top-k and top-p are exact, and neither sorts the vocabulary."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

_BLOCK_SIZE = 256


class Sampler(struct.PyTreeNode):
    """Each sequence's settings, as arrays, so that changing a value compiles nothing."""

    temperature: Float[Array, " batch"]  # 0 is greedy
    top_k: Int[Array, " batch"]  # 0 is off
    top_p: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    repetition_penalty: Float[Array, " batch"]
    stream: UInt32[Array, "batch 3"]  # the seed's two halves, and the prompt's index
    # A feature that no sequence uses can be left out of the program. The tokens are the same without it.
    uses_penalty: bool = struct.field(pytree_node=False, default=True)
    uses_sampling: bool = struct.field(pytree_node=False, default=True)
    uses_truncation: bool = struct.field(pytree_node=False, default=True)  # top-k or top-p, which need loops
    # Each of these tokens is excluded while its sequence is shorter than the length at the same index.
    suppressed_ids: Int[Array, "batch ids"] | None = None
    suppression_lengths: Int[Array, "batch ids"] | None = None

    def __call__(
        self,
        logits: Float[Array, "batch vocabulary"],
        history: Int[Array, "batch capacity"],
        lengths: Int[Array, " batch"],
    ) -> Int[Array, " batch"]:
        """The token that follows the first `lengths` of `history`. Filters apply in transformers' order."""
        if self.uses_penalty:
            logits = jax.vmap(_apply_penalty)(logits, history, lengths, self.repetition_penalty)
        if self.suppressed_ids is not None and self.suppression_lengths is not None:
            ids = jnp.where(lengths[:, None] < self.suppression_lengths, self.suppressed_ids, logits.shape[1])
            logits = logits.at[jnp.arange(len(ids))[:, None], ids].set(-jnp.inf, mode="drop")
        # Two small argmaxes are faster on a CPU than one over the vocabulary.
        blocks = _split_into_blocks(logits, -jnp.inf)
        block_maxima = blocks.max(-1)
        best_block = block_maxima.argmax(-1)
        best = best_block * _BLOCK_SIZE + blocks[jnp.arange(len(blocks)), best_block].argmax(-1)
        if not self.uses_sampling:
            return best
        is_greedy = (self.temperature == 0) | (self.top_k == 1)
        temperature = jnp.where(is_greedy, 1, self.temperature)[:, None]
        weights = jnp.exp((logits - block_maxima.max(-1, keepdims=True)) / temperature)
        return jnp.where(
            is_greedy, best, self._sample_tokens(weights, jax.vmap(_derive_key)(self.stream, lengths))
        )

    def _sample_tokens(self, weights: Float[Array, "batch vocabulary"], keys: Array) -> Int[Array, " batch"]:
        """Rejection sampling: resamples among the more probable tokens until the sample is in the nucleus.

        Each attempt's candidates include the whole nucleus in its true proportions, so the result is exact.
        """

        def sample_above(threshold: Array, attempt: Array | int) -> Array:
            attempt_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, attempt)
            candidates = jnp.where(weights >= threshold[:, None], weights, 0)
            return jax.vmap(_sample_categorical)(attempt_keys, candidates)

        # The most probable token's weight is 1, so min_p is a threshold on the weights.
        if not self.uses_truncation:
            return sample_above(self.min_p, 0)
        threshold = find_top_k_threshold(weights, self.top_k)
        nucleus_weight = self.top_p * weights.sum(-1, where=weights >= threshold[:, None])

        def resample(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            attempt, tokens, is_accepted, threshold = carry
            sampled = sample_above(threshold, attempt)
            weight = jnp.take_along_axis(weights, sampled[:, None], 1)[:, 0]
            is_inside = (self.top_p >= 1) | is_in_nucleus(weights, weight, nucleus_weight)
            tokens = jnp.where(is_accepted, tokens, sampled)
            return attempt + 1, tokens, is_accepted | is_inside, jnp.nextafter(weight, 2)

        zeros = jnp.zeros(len(weights), jnp.int32)
        initial: tuple[Array, ...] = (jnp.int32(0), zeros, zeros > 0, jnp.maximum(threshold, self.min_p))
        return lax.while_loop(lambda carry: ~carry[2].all(), resample, initial)[1]


def find_top_k_threshold(
    weights: Float[Array, "batch vocabulary"], k: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    """A threshold that only the k largest of `weights`, which lie in [0, 1], and their ties reach.

    Found by bisection on its bits, since non-negative floats are ordered as their bits are.
    """

    def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        count = (weights >= lax.bitcast_convert_type(middle, jnp.float32)[:, None]).sum(-1, jnp.float32)
        high = jnp.where(count == k, middle + 1, jnp.where(count < k, middle, high))
        return jnp.where(count >= k, middle, low), high

    above_one = lax.bitcast_convert_type(jnp.float32(1), jnp.int32) + 1
    bounds = jnp.zeros_like(k), jnp.where((k > 0) & (k < weights.shape[-1]), above_one, 1)
    low, _ = lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), bisect, bounds)
    return lax.bitcast_convert_type(low, jnp.float32)


def is_in_nucleus(
    weights: Float[Array, "batch vocabulary"],
    weight: Float[Array, " batch"],
    nucleus_weight: Float[Array, " batch"],
) -> Bool[Array, " batch"]:
    """Whether the weights above `weight` sum to less than `nucleus_weight`."""
    # NaN counts as inside, so that rejection sampling ends. The caller reports it.
    return ~(weights.sum(-1, where=weights > weight[:, None]) >= jnp.maximum(nucleus_weight, 1e-30))


def _sample_categorical(key: Array, weights: Float[Array, " vocabulary"]) -> Array:
    """Samples a block by its sum, then a token within it, which takes only hundreds of random numbers."""
    blocks = _split_into_blocks(weights, 0)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK_SIZE,))
    block = (jnp.log(blocks.sum(-1)) + noise[_BLOCK_SIZE:]).argmax()
    return block * _BLOCK_SIZE + (jnp.log(blocks[block]) + noise[:_BLOCK_SIZE]).argmax()


def _split_into_blocks(x: Array, padding: float) -> Array:
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK_SIZE)]
    return jnp.pad(x, widths, constant_values=padding).reshape(*x.shape[:-1], -1, _BLOCK_SIZE)


def _apply_penalty(logits: Array, history: Array, length: Array, penalty: Array) -> Array:
    seen = jnp.where(jnp.arange(len(history)) < length, history, history[0])
    scores = logits[seen]
    return logits.at[seen].set(jnp.where(scores > 0, scores / penalty, scores * penalty))


def _derive_key(stream: UInt32[Array, " 3"], position: Array) -> Array:
    seed = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(seed, stream[2]), position)
