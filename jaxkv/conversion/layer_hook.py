"""Runs the decoder one layer at a time, and records the activations inside each layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from jax import Array
from jaxtyping import Float, Int

from jaxkv.config.layer_spec import LayerSpec
from jaxkv.config.model import ModelConfig
from jaxkv.layers.decoder_layer import DecoderLayer
from jaxkv.model import Decoder
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_gradient_dtype

type Weights = dict[str, Any]  # a pytree: one layer's arrays, or those outside the layers, by name
type Residual = Float[Array, "batch n hidden"]  # the residual stream

_HOOKED_METHODS = (DecoderLayer.apply_linear.__name__, DecoderLayer.apply_norm.__name__)


class Activations(NamedTuple):
    """The inputs and outputs of one linear map or norm."""

    inputs: Array
    outputs: Array


@dataclasses.dataclass(frozen=True)
class LayerHook:
    """Runs one decoder layer. Layers with equal specs have equal hooks, and so share compiled functions."""

    config: ModelConfig
    spec: LayerSpec

    @classmethod
    def from_config(cls, config: ModelConfig, layer_index: int) -> "LayerHook":
        # The error of low-precision matmuls is negligible compared with that of reducing the cache.
        # A float16 model can depend on more bits than bfloat16 has: Pythia's loss rises by 0.09.
        dtype = "float32" if config.dtype == "float16" else get_gradient_dtype()
        return cls(config.replace(dtype=dtype), config.get_layer_spec(layer_index))

    def run_layer(
        self,
        weights: Weights,
        x: Residual,
        cached_inputs: Mapping[str, Array] | None = None,
        perturbations: Mapping[str, Array] | None = None,
    ) -> tuple[Residual, dict[str, Activations]]:
        """The layer's output, and the activations of each linear map and norm, by weight name.

        Args:
            cached_inputs: Inputs of linear maps from an earlier run. XLA eliminates the code that would
                recompute them.
            perturbations: Added to the outputs of linear maps, to differentiate with respect to those.
        """
        activations = {}

        def record_call(
            method: Callable[..., Array], args: tuple, kwargs: dict, context: InterceptorContext
        ) -> Array:
            if context.method_name not in _HOOKED_METHODS:
                return method(*args, **kwargs)
            name, inputs, *rest = args
            inputs = (cached_inputs or {}).get(name, inputs)
            outputs = method(name, inputs, *rest, **kwargs) + (perturbations or {}).get(name, 0)
            activations[name] = Activations(inputs, outputs)
            return outputs

        layer, positions = (
            DecoderLayer(self.config, _create_backend(), self.spec),
            jnp.arange(x.shape[1])[None],
        )
        with nn.intercept_methods(record_call):
            output, _ = layer.apply({"params": weights}, x, positions, None)
        return cast(Array, output), activations

    def run_without_layers(
        self, weights: Weights, tokens: Int[Array, "batch n"], final_residual: Residual | None = None
    ) -> tuple[Residual, Float[Array, "batch n vocabulary"]]:
        """The first layer's input, and the logits given `final_residual` as the last layer's output."""
        layer_inputs = []

        def skip_layer(
            method: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext
        ) -> object:
            if not isinstance(context.module, DecoderLayer) or context.method_name != "__call__":
                return method(*args, **kwargs)
            layer_inputs.append(args[0])
            return args[0] if final_residual is None else final_residual, {}

        with nn.intercept_methods(skip_layer):
            logits = Decoder(self.config, _create_backend()).apply({"params": weights}, tokens)
        return layer_inputs[0], logits


@functools.partial(jax.jit, static_argnums=0)
def embed_tokens(hook: LayerHook, non_layer_weights: Weights, tokens: Int[Array, "batch n"]) -> Residual:
    return hook.run_without_layers(non_layer_weights, tokens)[0]


@functools.partial(jax.jit, static_argnums=0)
def apply_layer(
    hook: LayerHook, weights: Weights, x: Residual, cached_inputs: Mapping[str, Array] | None = None
) -> Residual:
    return hook.run_layer(weights, x, cached_inputs)[0]


def _create_backend() -> Backend:
    """Calibration rounds its operands to bfloat16 on every processor, with or without instructions for it."""
    return Backend(has_cpu_bfloat16=True)
