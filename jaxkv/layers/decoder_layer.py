"""One residual layer: attention or a Gated DeltaNet, then the MLP."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxkv.cache import Buffers, LayerCache
from jaxkv.config.attention_registry import get_attention_class
from jaxkv.config.layer_spec import LayerSpec
from jaxkv.config.model import ModelConfig
from jaxkv.layers.attention_base import Attention
from jaxkv.layers.base import BaseModule
from jaxkv.layers.gated_deltanet import GatedDeltaNet
from jaxkv.layers.grouped_attention import GroupedQueryAttention
from jaxkv.layers.latent_attention import LatentAttention
from jaxkv.layers.mlp import ACTIVATIONS, MLP
from jaxkv.layers.tied_attention import TiedAttention
from jaxkv.ops.rope import Sinusoids, compute_sinusoids
from jaxkv.runtime.backend import MIN_PREFILL_QUERIES

_MAX_ROPE_TABLE_SIZE = 2**14  # a larger table could cost more than the sinusoids of the filled slots


class DecoderLayer(BaseModule):
    spec: LayerSpec

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch n hidden"],
        positions: Int[Array, "#batch n"],
        cache: LayerCache | None = None,
        write_counts: Int[Array, " batch"] | None = None,
        shared_kv: Buffers | None = None,
        layer_embeddings: Float[Array, "batch n channels"] | None = None,
    ) -> tuple[Float[Array, "batch n hidden"], Buffers]:
        """Returns the output, and the second result of `Attention.__call__`."""
        # Both submodules share this scope, since the stored format names weights as in "layer_0.query".
        scope: Any = self.scope
        inputs = self._normalize_input("attention", x)
        if self.spec.is_recurrent:
            deltanet = GatedDeltaNet(self.config, self.backend, self.spec, parent=scope)
            y, buffers = deltanet(inputs, positions, cache, write_counts)
        else:
            is_decode_step = cache is not None and x.shape[1] < MIN_PREFILL_QUERIES
            rope_table = self._tabulate_rope(cache) if cache is not None and is_decode_step else None
            attention = select_attention_class(self.config)(
                self.config, self.backend, self.spec, is_decode_step, rope_table, parent=scope
            )
            y, buffers = attention(inputs, positions, cache, write_counts, shared_kv)
        mlp = MLP(self.config, self.backend, self.spec, parent=scope)
        attended = self._add_residual("attention", x, y)
        y = mlp(self._normalize_input("mlp", x if self.config.parallel_residual else attended))
        x = self._add_residual("mlp", attended, y)
        if layer_embeddings is not None:
            x += self._project_layer_embeddings(x, layer_embeddings)
        return x * self.get_weight("output_scale", 1) if self.config.output_scale else x, buffers

    def _tabulate_rope(self, cache: LayerCache) -> Sinusoids | None:
        """XLA:CPU computes sines one at a time. It merges the layers' equal tables."""
        if not self.spec.rope or self.config.has_grouped_attention or self.config.rope_head_dim:
            return None  # no key is cached before RoPE
        if not self.backend.is_cpu or cache.layout.context > _MAX_ROPE_TABLE_SIZE:
            return None
        positions = jnp.arange(cache.layout.context + MIN_PREFILL_QUERIES)  # a step may pass the capacity
        return compute_sinusoids(positions, self.spec.rope, self.spec.head_dim)

    def _normalize_input(self, block_name: str, x: Array) -> Array:
        return x if self.config.norm_position else self.apply_norm(f"{block_name}_norm", x)

    def _add_residual(self, block_name: str, x: Array, y: Array) -> Array:
        """The residual stream `x` after the block whose output is `y`."""
        config = self.config
        y = self.apply_norm(f"{block_name}_post_norm", y) if config.post_norms else y
        x += y * config.residual_scale if config.residual_scale else y
        return self.apply_norm(f"{block_name}_norm", x) if config.norm_position == "residual" else x

    def _project_layer_embeddings(self, x: Array, embeddings: Array) -> Array:
        gate = ACTIVATIONS[self.config.activation](
            self.apply_linear("per_layer_gate", x, embeddings.shape[-1])
        )
        y = self.apply_linear("per_layer_output", gate * embeddings, self.config.hidden_size)
        return self.apply_norm("per_layer_post_norm", y)


def select_attention_class(config: ModelConfig) -> type[Attention]:
    if config.attention_kind:
        return get_attention_class(config.attention_kind)
    return (
        LatentAttention if config.kv_lora_rank else TiedAttention if config.tie_kv else GroupedQueryAttention
    )
