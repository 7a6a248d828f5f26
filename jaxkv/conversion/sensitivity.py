"""Backpropagates the loss layer by layer, and sums statistics of each layer's activations and gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxkv.config.model import ModelConfig
from jaxkv.conversion.dataset import Sequences
from jaxkv.conversion.layer_checkpoints import Arrays, LayerPass
from jaxkv.conversion.layer_hook import Activations, LayerHook, Residual, Weights, apply_layer, embed_tokens
from jaxkv.errors import create_not_finite_error
from jaxkv.ops.losses import compute_cross_entropy

# One batch's statistics, from a layer's activations and the loss's gradients at its "key" and "value".
type Summarizer = Callable[[LayerHook, dict[str, Activations], dict[str, Array]], Arrays]


def measure_moments(
    config: ModelConfig,
    non_layer_weights: Weights,
    layer_weights: list[Weights],
    sequences: Sequences,
    summarize: Summarizer,
    layer_pass: LayerPass,
) -> list[Arrays]:
    """For each layer, the sum of `summarize` over `sequences`, from one forward and one backward pass."""
    hooks = [LayerHook.from_config(config, index) for index in range(config.num_layers)]
    batches = list(sequences[:, None])
    residuals: list[list[Residual]] = []  # each layer's inputs. A resumed pass needs only the first few.

    def pop_inputs(layer_index: int) -> list[Residual]:
        if not residuals:
            residuals.append([embed_tokens(hooks[0], non_layer_weights, tokens) for tokens in batches])
            for hook, weights in zip(hooks[:layer_index], layer_weights, strict=False):
                residuals.append([apply_layer(hook, weights, x) for x in residuals[-1]])
        return residuals.pop()

    def compute_final_gradients() -> Arrays:
        pairs = zip(batches, pop_inputs(config.num_layers), strict=True)
        return {"gradients": [_compute_loss_gradient(hooks[0], non_layer_weights, *pair) for pair in pairs]}

    def measure_layer(step: int, state: Arrays) -> tuple[Arrays, Arrays]:
        index, gradients = config.num_layers - 1 - step, []
        hook, weights = hooks[index], layer_weights[index]
        total: Arrays = {}
        for x, output_gradient in zip(pop_inputs(index), state["gradients"], strict=True):
            gradient, moments = _backpropagate_layer(hook, summarize, weights, x, output_gradient)
            total = jax.tree.map(np.add, total, moments) if total else jax.device_get(moments)
            gradients.append(gradient)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(total)):
            raise create_not_finite_error(hook.config.dtype)
        return jax.tree.map(np.asarray, total), {"gradients": gradients}

    return layer_pass.run_steps(compute_final_gradients, measure_layer)[::-1]


@functools.partial(jax.jit, static_argnums=0)
def _compute_loss_gradient(
    hook: LayerHook, non_layer_weights: Weights, tokens: Int[Array, "batch n"], final_residual: Residual
) -> Residual:
    def compute_loss(residual: Residual) -> Array:
        logits = hook.run_without_layers(non_layer_weights, tokens, residual)[1]
        return compute_cross_entropy(logits[:, :-1], tokens[:, 1:]).sum()

    return jax.grad(compute_loss)(final_residual)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backpropagate_layer(
    hook: LayerHook, summarize: Summarizer, weights: Weights, x: Residual, output_gradient: Residual
) -> tuple[Residual, Arrays]:
    """The gradient at the layer's input `x`, and this batch's statistics."""
    zeros = jnp.zeros((*x.shape[:2], hook.spec.num_kv_heads * hook.config.head_dim))
    _, backward, activations = jax.vjp(
        lambda x, perturbations: hook.run_layer(weights, x, perturbations=perturbations),
        x,
        {"key": zeros, "value": zeros},
        has_aux=True,
    )
    input_gradient, kv_gradients = backward(output_gradient)
    return input_gradient, summarize(hook, activations, kv_gradients)
