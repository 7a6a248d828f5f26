"""Prefill, scoring, and the decode loop that steps, samples and stops on the device.

These are pure functions of pytrees. Put them in a `jax.jit` with `model` static and the cache donated.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxkv.cache import KVCache
from jaxkv.model import Decoder, Variables
from jaxkv.ops.logprobs import Logprobs, compute_logprobs
from jaxkv.ops.sampling import Sampler

# A sequence's status. STOPPED follows an EOS token, and also marks an idle sequence.
RUNNING, STOPPED, MAX_LENGTH, NOT_FINITE = range(4)


class DecodeState(struct.PyTreeNode):
    """The sequences being generated. The cache holds all of a sequence's tokens but the last."""

    tokens: Int[Array, "batch capacity"]  # the prompt, then the sampled tokens
    lengths: Int[Array, " batch"]
    max_lengths: Int[Array, " batch"]
    status: Int[Array, " batch"]
    eos_ids: Int[Array, "batch ids"]  # padded with -1
    sampler: Sampler
    draft_counts: Int[Array, "2"] | None = None  # in speculative decoding, the tokens proposed and accepted
    # If set, a ring buffer of [batch, entries] in which each sampled token is recorded, by its position.
    logprobs: Logprobs | None = None

    @property
    def is_running(self) -> Bool[Array, " batch"]:
        return self.status == RUNNING

    @property
    def last_tokens(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(self.tokens, self.lengths[:, None] - 1, axis=1, mode="clip")

    def append_token(
        self, logits: Float[Array, "batch vocabulary"], is_active: Bool[Array, " batch"]
    ) -> "DecodeState":
        """Sample a token from `logits` for each active sequence, and update its status."""
        sampled = self.sampler(logits, self.tokens, self.lengths)[:, None]
        is_finite = jnp.isfinite(logits.sum(-1))
        lengths = self.lengths + (is_active & is_finite)
        status = jnp.where(lengths >= self.max_lengths, MAX_LENGTH, RUNNING)
        status = jnp.where((sampled == self.eos_ids).any(-1), STOPPED, status)
        status = jnp.where(is_active, jnp.where(is_finite, status, NOT_FINITE), self.status)
        is_new = is_active[:, None] & (jnp.arange(self.tokens.shape[1]) == self.lengths[:, None])
        state = self._record_logprobs(logits, sampled[:, 0])
        return state.replace(tokens=jnp.where(is_new, sampled, self.tokens), lengths=lengths, status=status)

    def _record_logprobs(self, logits: Array, sampled: Int[Array, " batch"]) -> "DecodeState":
        """An inactive sequence also writes the entry after its last token, which is never read."""
        if self.logprobs is None:
            return self
        batch_size, entry_count, top_count = self.logprobs.top.shape
        indices = jnp.arange(batch_size), self.lengths % entry_count
        updates = compute_logprobs(logits, sampled, top_count)
        return self.replace(logprobs=jax.tree.map(lambda x, y: x.at[indices].set(y), self.logprobs, updates))


def prefill(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    tokens: Int[Array, "batch n"],
    counts: Int[Array, " batch"],
) -> KVCache:
    """Append the first `counts` of each sequence's tokens to the cache. No logits are computed."""
    _, cache = model.apply(variables, tokens, cache.replace(counts=counts), method="compute_hidden")
    return cache.commit(counts, model.backend)


def step(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    tokens: Int[Array, "batch n"],
    counts: Int[Array, " batch"],
) -> tuple[Float[Array, "batch n vocabulary"], KVCache]:
    """As `prefill`, with the logits after each token."""
    hidden, cache = model.apply(variables, tokens, cache.replace(counts=counts), method="compute_hidden")
    logits = model.apply(variables, hidden, method="compute_logits")
    return logits, cache.commit(counts, model.backend)


def score(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    tokens: Int[Array, "batch n+1"],
    counts: Int[Array, " batch"],
) -> tuple[Logprobs, KVCache]:
    """`step` on all of `tokens` but the last, with the log-probabilities of all but the first."""
    logits, cache = step(model, variables, cache, tokens[:, :-1], counts)
    return compute_logprobs(logits, tokens[:, 1:], top_count=1), cache


def decode(
    model: Decoder,
    variables: Variables,
    cache: KVCache | None,
    state: DecodeState,
    max_steps: Array | int,
    min_running: Array | int = 1,
) -> tuple[KVCache | None, DecodeState]:
    """Generate for `max_steps`, or until fewer than `min_running` sequences are running.

    With no cache, every step recomputes all of `state.tokens`: the quadratic reference.
    """
    return lax.while_loop(  # the carry is (cache, state)
        lambda carry: should_continue(state, carry[1], max_steps, min_running),
        lambda carry: decode_token(model, variables, *carry),
        (cache, state),
    )


def should_continue(
    initial: DecodeState, state: DecodeState, max_steps: Array | int, min_running: Array | int
) -> Bool[Array, ""]:
    return ((state.lengths - initial.lengths).max() < max_steps) & (state.is_running.sum() >= min_running)


def decode_token(
    model: Decoder, variables: Variables, cache: KVCache | None, state: DecodeState
) -> tuple[KVCache | None, DecodeState]:
    """Append one token to each running sequence."""
    if cache is None:
        hidden, _ = model.apply(variables, state.tokens, method="compute_hidden")
        hidden = jnp.take_along_axis(hidden, state.lengths[:, None, None] - 1, axis=1)
    else:
        write_counts = state.is_running.astype(jnp.int32) if model.backend.writes_before_attention else None
        hidden, cache = model.apply(
            variables, state.last_tokens, cache, write_counts, method="compute_hidden"
        )
    logits = model.apply(variables, hidden[:, 0], method="compute_logits")
    next_state = state.append_token(logits, state.is_running)
    if cache is not None:
        cache = cache.commit(next_state.lengths - state.lengths, model.backend)
    return cache, next_state
