"""The next-token loss, for training, evaluation and conversion."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


@jax.custom_vjp
def compute_cross_entropy(
    logits: Float[Array, "batch n vocabulary"], targets: Int[Array, "batch n"]
) -> Float[Array, "batch n"]:
    """Gathers the target's logit, and has a gradient without the scatter that a gather's would be."""
    return _compute_forward(logits, targets)[0]


def _compute_forward(logits: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    log_sum_exp = jax.nn.logsumexp(logits, -1, keepdims=True)
    losses = log_sum_exp - jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")
    return losses[..., 0], (logits, log_sum_exp, targets)


def _compute_backward(residuals: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, None]:
    logits, log_sum_exp, targets = residuals
    one_hot = jax.nn.one_hot(targets, logits.shape[-1])
    return (jnp.exp(logits - log_sum_exp) - one_hot) * cotangent[..., None], None


compute_cross_entropy.defvjp(_compute_forward, _compute_backward)
