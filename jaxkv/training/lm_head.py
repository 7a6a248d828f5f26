"""The LM head as a function of its weight, so that training can differentiate it one chunk at a time."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxkv.model import Decoder
from jaxkv.ops.online_softmax import MASK_VALUE

_VOCABULARY_ALIGNMENT = 128  # tensor cores need an aligned vocabulary size, which GPT-2's 50,257 is not


def prepare_weight(
    model: Decoder, weight: Float[Array, "vocabulary hidden"]
) -> Float[Array, "padded hidden"]:
    """On an accelerator, cast and pad the weight once: XLA would repeat that for each chunk of logits."""
    if model.backend.is_cpu:
        return weight
    return jnp.pad(weight.astype(model.config.dtype), [(0, -len(weight) % _VOCABULARY_ALIGNMENT), (0, 0)])


def compute_padded_logits(
    model: Decoder, weight: Float[Array, "padded hidden"], hidden: Array, may_round: bool
) -> Float[Array, "batch n padded"]:
    """`Decoder.apply_head` for a prepared weight, with MASK_VALUE for the padding."""
    config, logits = model.config, model.apply_head(weight, hidden, may_round)
    if len(weight) == config.vocab_size:
        return logits
    return jnp.where(jnp.arange(len(weight)) < config.vocab_size, logits, MASK_VALUE)
