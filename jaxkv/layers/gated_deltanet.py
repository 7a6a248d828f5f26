"""Gated DeltaNet: linear attention with a fixed-size state, which replaces attention in `deltanet_layers`."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxkv.cache import Buffers, LayerCache
from jaxkv.config.cache_layout import get_recurrent_shape
from jaxkv.config.layer_spec import LayerSpec
from jaxkv.layers.attention_base import Heads, split_heads
from jaxkv.layers.base import BaseModule
from jaxkv.layers.mlp import ACTIVATIONS
from jaxkv.ops.delta_rule import RESET_LOG_DECAY, apply_delta_rule
from jaxkv.ops.state_addressing import StateAddressing, advance_state

_L2_NORM_EPSILON = 1e-6


class GatedDeltaNet(BaseModule):
    spec: LayerSpec
    # The convolution's weight has three axes, so it is excluded from int8, Muon and weight decay.
    max_weight_ndim: ClassVar[int] = 3

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch n hidden"],
        positions: Int[Array, "#batch n"],
        cache: LayerCache | None = None,
        write_counts: Int[Array, " batch"] | None = None,
    ) -> tuple[Float[Array, "batch n hidden"], Buffers]:
        """Returns the output and the state's update or, with `write_counts`, the buffers after it."""
        state = self._read_state(cache, len(x))
        qkv, gates, betas, time_steps = self.apply_linears("deltanet_inputs", x, self.spec, has_bias=False)
        is_first = positions[:, :, None] == 0  # such a token discards what the buffers held
        conv_inputs = jnp.concatenate([jnp.where(is_first[:, :1], 0, state["conv_state"]), qkv], 1)
        queries, keys, values = self._split_qkv(self._convolve(conv_inputs))
        rates, offsets = (
            self.get_weight(name, time_steps.shape[2]).astype(jnp.float32)
            for name in ("deltanet_log_rate", "deltanet_step_offset")
        )
        log_decays = jnp.where(
            is_first, RESET_LOG_DECAY, -jnp.exp(rates) * jax.nn.softplus(time_steps + offsets)
        ).mT
        y, deltas = apply_delta_rule(
            state["recurrent_state"], queries, keys, values, log_decays, jax.nn.sigmoid(betas).mT
        )
        result = {"keys": keys, "deltas": deltas, "log_decays": log_decays, "conv_inputs": conv_inputs}
        if cache is not None and write_counts is not None:
            result = cache.write_tokens(result, write_counts, self.backend)
        elif cache is not None and (counts := _get_addressing(cache).counts) is not None:
            # The barrier frees this layer's per-token arrays before the next layer runs.
            y, result = lax.optimization_barrier((y, advance_state(state, result, counts)))

        y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.config.norm_eps)
        y *= self.get_weight("deltanet_norm", y.shape[3]).astype(jnp.float32)
        y = y.swapaxes(1, 2).reshape(gates.shape) * jax.nn.silu(gates)
        return self.apply_linear("deltanet_output", y, self.config.hidden_size), result

    def _read_state(self, cache: LayerCache | None, batch_size: int) -> Buffers:
        if cache is None:
            specs = get_recurrent_shape(self.config).get_buffers(batch_size)
            return {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
        return _get_addressing(cache).read_state(jax.tree.map(self.backend.pin_memory_layout, cache.buffers))

    def _convolve(self, inputs: Float[Array, "batch history+n channels"]) -> Float[Array, "batch n channels"]:
        """A causal convolution of each channel, and the activation."""
        size = self.config.deltanet_conv_size
        weight = self.get_weight("deltanet_conv", inputs.shape[2], 1, size).astype(jnp.float32)
        n = inputs.shape[1] - size + 1
        terms = [inputs[:, offset : offset + n] * weight[:, 0, offset] for offset in range(size)]
        return ACTIVATIONS[self.config.activation](sum(terms[1:], terms[0]))

    def _split_qkv(self, qkv: Float[Array, "batch n channels"]) -> tuple[Heads, Heads, Heads]:
        """Queries and keys have unit length, and are repeated for each value head of their group."""
        config, key_dim = self.config, self.config.deltanet_key_dim
        qk, values = jnp.split(qkv, [2 * config.deltanet_key_heads * key_dim], -1)
        qk = split_heads(qk, key_dim)
        qk *= lax.rsqrt(jnp.square(qk).sum(-1, keepdims=True) + _L2_NORM_EPSILON)
        queries, keys = jnp.split(
            qk.repeat(config.deltanet_value_heads // config.deltanet_key_heads, 1), 2, 1
        )
        return queries * key_dim**-0.5, keys, split_heads(values, config.deltanet_value_dim)


def _get_addressing(cache: LayerCache) -> StateAddressing:
    assert isinstance(cache.addressing, StateAddressing)
    return cache.addressing
