"""The feed-forward block, gated or plain."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxkv.config.layer_spec import LayerSpec
from jaxkv.layers.base import BaseModule

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


class MLP(BaseModule):
    spec: LayerSpec

    @nn.compact
    def __call__(self, x: Float[Array, "batch n hidden"]) -> Float[Array, "batch n hidden"]:
        config, activation = self.config, ACTIVATIONS[self.config.activation]
        if config.gated_mlp:
            projections = self.apply_linears("gate_up", x, self.spec, config.mlp_bias)
        else:
            projections = [self.apply_linear("up", x, self.spec.mlp_size, config.mlp_bias)]

        def activate(*inputs: Array) -> Array:
            first, *gated = (y.astype(jnp.float32) for y in inputs)
            return gated[0] * activation(first) if gated else activation(first)

        if self.rounds_activations(x):  # the backward pass then keeps the 16-bit inputs, and nothing else
            y = jax.checkpoint(lambda *inputs: activate(*inputs).astype(config.dtype))(
                *(y.astype(config.dtype) for y in projections)
            )
        else:
            y = activate(*projections)
        return self.apply_linear("down", y, config.hidden_size, config.mlp_bias)
