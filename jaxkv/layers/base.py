"""What every module of the decoder has: the config, the backend, named weights, linear maps and norms."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxkv.config.layer_spec import LayerSpec
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError
from jaxkv.layers.initialization import get_initial_distribution
from jaxkv.ops.matmul import Matrix, apply_weight, dequantize_matrix
from jaxkv.runtime.backend import Backend


class BaseModule(nn.Module):
    config: ModelConfig
    backend: Backend
    max_weight_ndim: ClassVar[int] = 2

    def get_weight(self, name: str, *shape: int) -> Array:
        """A vector or a matrix, as floats."""
        return dequantize_matrix(self.get_stored_weight(name, *shape))

    def get_stored_weight(self, name: str, *shape: int) -> Matrix:
        # Flax's `param` traces the initializer again on every call, which would double the time to compile.
        if self.has_variable("params", name):
            return self.get_variable("params", name)
        if not 1 <= len(shape) <= self.max_weight_ndim:
            raise JaxkvError(f"the weight {name!r} must be a vector or a matrix, and has shape {shape}")
        mean, standard_deviation = get_initial_distribution(self.config, name, shape)
        return super().param(name, lambda key: mean + standard_deviation * jax.random.normal(key, shape))

    def apply_linear(self, name: str, x: Array, output_size: int, has_bias: bool = False) -> Array:
        weight = self.get_stored_weight(name, output_size, x.shape[-1])
        y = apply_weight(x, weight, self.config.dtype, self.backend, may_round=True)
        if not has_bias:
            return y
        bias = self.get_weight(f"{name}_bias", output_size)
        dtype = self.config.dtype if self.rounds_activations(x) else jnp.float32
        return (y.astype(dtype) + bias.astype(dtype)).astype(jnp.float32)

    def rounds_activations(self, x: Array) -> bool:
        return self.backend.rounds_activations(self.config.dtype, x.size // x.shape[-1])

    def apply_linears(self, name: str, x: Array, spec: LayerSpec, has_bias: bool) -> list[Array]:
        """Several linear maps of `x`: one matmul if loading has fused their weights as `name`."""
        output_sizes = self.config.get_fused_sizes(spec)[name]
        if not self.has_variable("params", name):
            return [self.apply_linear(part, x, size, has_bias) for part, size in output_sizes.items()]
        *offsets, total = np.cumsum(list(output_sizes.values())).tolist()
        y = self.apply_linear(name, x, total, has_bias)
        # XLA would move the split into a matrix-vector product, and so launch one for each part.
        return jnp.split(lax.optimization_barrier(y) if y.size == total else y, offsets, -1)

    def apply_norm(self, name: str, x: Array, epsilon: float | None = None) -> Array:
        if not name.endswith("norm"):  # initialization goes by the name
            raise JaxkvError(f'the name of a norm must end in "norm", unlike {name!r}')
        config, size, x = self.config, x.shape[-1], self.normalize_vectors(x, epsilon)
        if config.norm_weights is False:
            return x
        x *= self.get_weight(name, size).astype(jnp.float32) + config.norm_offset
        return x + self.get_weight(f"{name}_bias", size) if config.norm == "layer" else x

    def normalize_vectors(self, x: Array, epsilon: float | None = None) -> Array:
        """The config's norm over the last axis, with no weights."""
        if self.config.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + (epsilon or self.config.norm_eps))

    def apply_qk_norm(self, name: str, heads: Float[Array, "batch heads n channels"]) -> Array:
        """Normalize queries or keys, if the config has `qk_norm`."""
        if not self.config.qk_norm_across_heads:
            return self.apply_norm(name, heads) if self.config.qk_norm else heads
        by_token = heads.swapaxes(1, 2)
        return self.apply_norm(name, lax.collapse(by_token, 2)).reshape(by_token.shape).swapaxes(1, 2)
