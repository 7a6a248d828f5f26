"""Reduces logits on the device to the log-probabilities of given tokens and of the most probable ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int


class Logprobs(NamedTuple):
    selected: Float[Array, " *tokens"]
    top: Float[Array, "*tokens k"]  # in descending order
    top_ids: Int[Array, "*tokens k"]


def compute_logprobs(
    logits: Float[Array, "*tokens vocabulary"], selected_ids: Int[Array, " *tokens"], top_count: int
) -> Logprobs:
    top_ids = logits.argmax(-1, keepdims=True) if top_count == 1 else lax.top_k(logits, top_count)[1]
    ids = jnp.concatenate([selected_ids[..., None], top_ids], -1)
    logprobs = jnp.take_along_axis(logits, ids, -1, mode="clip") - jax.nn.logsumexp(logits, -1, keepdims=True)
    return Logprobs(logprobs[..., 0], logprobs[..., 1:], top_ids)
