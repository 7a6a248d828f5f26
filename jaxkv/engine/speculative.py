"""Speculative decoding inside the jitted loop: propose several draft tokens, and verify them in one step.

A draft token is accepted only if it equals the token that the sampler selects at its position. So the output
is that of plain decoding, for any sampling settings and seed, whatever the draft tokens were.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxkv.cache import KVCache
from jaxkv.config.cache_layout import RecurrentShape, get_layer_shapes
from jaxkv.config.model import ModelConfig
from jaxkv.decode import DecodeState, decode_token, prefill, should_continue
from jaxkv.model import Decoder, Variables
from jaxkv.runtime.backend import Backend

LOOKUP_DRAFT_LENGTH, MODEL_DRAFT_LENGTH = 7, 4  # draft tokens per step
# A shorter n-gram match is accepted too rarely to pay for the wider step. Longer ones count as equal.
_MIN_MATCH_LENGTH, _MAX_MATCH_LENGTH = 3, 8

type Carry = tuple[Any, DecodeState]  # the cache and the state


def verify_draft(
    model: Decoder, variables: Variables, cache: KVCache, state: DecodeState, draft: Int[Array, "batch n"]
) -> Carry:
    """Advance each running sequence by one token, and by one more for each accepted draft token."""
    inputs = jnp.concatenate([state.last_tokens, draft], axis=1)
    hidden, cache = model.apply(variables, inputs, cache, method="compute_hidden")
    logits = model.apply(variables, hidden, method="compute_logits")
    expected = jnp.pad(draft, [(0, 0), (0, 1)], constant_values=-1)

    def accept_token(carry: tuple[Array, DecodeState, Array]) -> tuple[Array, DecodeState, Array]:
        index, state, is_matching = carry
        state = state.append_token(logits[:, index], is_matching)
        is_matching = is_matching & state.is_running & (state.last_tokens[:, 0] == expected[:, index])
        return index + 1, state, is_matching

    initial = jnp.int32(0), state, state.is_running
    _, next_state, _ = lax.while_loop(lambda carry: carry[2].any(), accept_token, initial)
    counts = next_state.lengths - state.lengths
    if state.draft_counts is not None:
        draft_counts = jnp.stack([state.is_running * draft.shape[1], jnp.maximum(counts - 1, 0)]).sum(1)
        next_state = next_state.replace(draft_counts=state.draft_counts + draft_counts)
    return cache.commit(counts, model.backend), next_state


def look_up_draft(tokens: Int[Array, " capacity"], length: Array) -> tuple[Int[Array, " n"], Bool[Array, ""]]:
    """The tokens after the last occurrence of the sequence's suffix, and whether the match is long enough."""
    indices = jnp.arange(len(tokens))
    is_matching, match_lengths = indices < length - 1, jnp.zeros_like(indices)
    for offset in range(_MAX_MATCH_LENGTH):
        is_matching &= (indices >= offset) & (jnp.roll(tokens, offset) == tokens[length - 1 - offset])
        match_lengths += is_matching
    end = jnp.where(match_lengths == match_lengths.max(), indices, 0).max()
    # A continuation that reaches the end of the sequence wraps around.
    following = end + 1 + jnp.arange(LOOKUP_DRAFT_LENGTH) % jnp.maximum(length - 1 - end, 1)
    return tokens[following], match_lengths.max() >= _MIN_MATCH_LENGTH


def decode_with_lookup(
    model: Decoder,
    variables: Variables,
    cache: KVCache,
    initial: DecodeState,
    max_steps: Array,
    min_running: Array,
) -> Carry:
    """As `decode`, with prompt lookup while at least half of the running sequences have a match."""

    def propose_draft(state: DecodeState) -> tuple[Array, Array]:
        draft, has_match = jax.vmap(look_up_draft)(state.tokens, state.lengths)
        return draft, 2 * (has_match & state.is_running).sum() >= state.is_running.sum()

    def is_unfinished(carry: Carry) -> Array:
        return should_continue(initial, carry[1], max_steps, min_running)

    def run_loop(is_speculative: bool, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return lax.while_loop(
            lambda c: is_unfinished(c) & (propose_draft(c[1])[1] == is_speculative), body, carry
        )

    # Two loops in turn, since a `lax.cond` around the two kinds of step would copy the cache.
    def run_both_loops(carry: Carry) -> Carry:
        carry = run_loop(False, lambda c: decode_token(model, variables, *c), carry)
        return run_loop(True, lambda c: verify_draft(model, variables, *c, propose_draft(c[1])[0]), carry)

    return lax.while_loop(is_unfinished, run_both_loops, (cache, initial))


@dataclasses.dataclass(frozen=True)
class SpeculativePair:
    """A target model and its draft model. They share one cache, with the draft's layers last."""

    target: Decoder
    draft: Decoder

    @property
    def config(self) -> ModelConfig:
        return self.target.config

    @property
    def backend(self) -> Backend:
        return self.target.backend

    def apply(
        self, variables: tuple[Variables, Variables], tokens: Array, cache: KVCache, method: str
    ) -> Any:
        """As `Decoder.apply` with the method "compute_hidden", which is all that prefill calls."""
        (hidden, target_cache), (_, draft_cache) = (
            model.apply(model_variables, tokens, model_cache, method=method)
            for model, model_variables, model_cache in zip(
                (self.target, self.draft), variables, self.split_cache(cache), strict=True
            )
        )
        return hidden, cache.replace(pending=target_cache.pending + draft_cache.pending)

    def split_cache(self, cache: KVCache) -> tuple[KVCache, KVCache]:
        count = len(get_layer_shapes(self.config))
        return cache.select_layers(slice(count)), cache.select_layers(slice(count, None))


def decode_with_draft(
    pair: SpeculativePair,
    variables: tuple[Variables, Variables],
    cache: KVCache,
    initial: DecodeState,
    max_steps: Array,
    min_running: Array,
) -> Carry:
    """As `decode`. The draft samples from the same random streams as the target, so they tend to agree."""

    def propose_token(carry: Carry, _: None) -> tuple[Carry, Array]:
        draft_cache, state = decode_token(pair.draft, variables[1], *carry)
        return (draft_cache, state), state.last_tokens[:, 0]

    def run_speculative_step(carry: Carry) -> Carry:
        cache, state = carry
        target_cache, draft_cache = pair.split_cache(cache)
        # An extra step caches the last draft token. Rejected ones are overwritten: the draft has no rings.
        is_recurrent = draft_cache.layout.has_recurrent_state
        without_eos = state.replace(eos_ids=jnp.full_like(state.eos_ids, -1), logprobs=None)
        (advanced, _), draft = lax.scan(
            propose_token, (draft_cache, without_eos), length=MODEL_DRAFT_LENGTH + (not is_recurrent)
        )
        draft = draft[:MODEL_DRAFT_LENGTH].T
        target_cache, next_state = verify_draft(pair.target, variables[0], target_cache, state, draft)
        if is_recurrent:  # its extra step is a prefill of the accepted tokens, from the earlier states
            inputs, counts = jnp.hstack([state.last_tokens, draft]), next_state.lengths - state.lengths
            advanced = prefill(pair.draft, variables[1], _rewind_cache(advanced, draft_cache), inputs, counts)
        layers = target_cache.layers + advanced.layers
        return cache.replace(layers=layers, lengths=target_cache.lengths), next_state

    return lax.while_loop(
        lambda carry: should_continue(initial, carry[1], max_steps, min_running),
        run_speculative_step,
        (cache, initial),
    )


def _rewind_cache(cache: KVCache, earlier: KVCache) -> KVCache:
    """`cache` with the lengths and the recurrent states of `earlier`, so that only those are copied."""
    layers = zip(cache.layout.layers, earlier.layers, cache.layers, strict=True)
    return earlier.replace(
        layers=tuple(x if isinstance(shape, RecurrentShape) else y for shape, x, y in layers)
    )
