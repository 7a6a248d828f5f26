"""The decoder, as a Flax Linen module. A model family is a `ModelConfig`, not a subclass.

Each layer's `Attention` computes its step's keys and values, quantizes them with `LayerCache.create_update`,
and calls `attention.attend`. The residual stream is float32. The model's dtype is that of the weights and of
matmul operands.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxkv.cache import Buffers, KVCache
from jaxkv.layers.decoder_layer import DecoderLayer
from jaxkv.layers.embeddings import EmbeddingModule
from jaxkv.ops.matmul import Matrix, apply_weight
from jaxkv.runtime.backend import Backend

type Variables = dict[str, Any]  # Flax's: the weights are under "params"

# Layers with equal specs share one trace, since tracing dominates startup once compilation is cached.
_apply_layer = jax.jit(DecoderLayer.apply, static_argnums=0)


class Decoder(EmbeddingModule):
    """`Decoder(config).apply(variables, tokens)` gives logits, with no cache.

    With a cache, call the methods `compute_hidden` and `compute_logits`, as `jaxkv.decode` does.
    """

    backend: Backend = dataclasses.field(default_factory=Backend)
    remat: bool = False  # recompute each layer in the backward pass, to save memory

    if TYPE_CHECKING:  # Flax types the result as if variables were being mutated

        def apply(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, tokens: Int[Array, "batch n"]) -> Float[Array, "batch n vocabulary"]:
        return self.compute_logits(self.compute_hidden(tokens)[0])

    @nn.compact
    def compute_hidden(
        self,
        tokens: Int[Array, "batch n"],
        cache: KVCache | None = None,
        write_counts: Int[Array, " batch"] | None = None,
    ) -> tuple[Float[Array, "batch n hidden"], KVCache | None]:
        """The final hidden states of `tokens`, which follow the cached ones, and the cache to `commit`.

        By default the layers return KV updates, which `commit` writes.

        Args:
            write_counts: Makes each layer write this many of each sequence's tokens before it attends, so
                that `commit` only advances `lengths`. The states of the other tokens are then meaningless.
                A ring buffer needs n = 1.
        """
        config = self.config
        positions = jnp.arange(tokens.shape[1])[None]
        if cache is not None:
            positions += cache.lengths[:, None]
        x = self.embed_tokens(tokens, positions)
        layer_embeddings, cache_indices = self.embed_per_layer(tokens, x), config.cache_indices
        results: dict[int, Buffers] = {}  # by cache index, from the last layer that has used that cache
        for index, spec in enumerate(config.layer_specs):
            name, shared_kv = f"layer_{index}", results[cache_indices[index]] if spec.reuses_kv else None
            if cache is None:
                layer_class = nn.remat(DecoderLayer) if self.remat else DecoderLayer
                x, buffers = layer_class(config, self.backend, spec, name=name)(
                    x, positions, shared_kv=shared_kv, layer_embeddings=layer_embeddings[index]
                )
            else:
                layer = DecoderLayer(config, self.backend, spec, parent=None)
                variables = {collection: x[name] for collection, x in self.variables.items() if name in x}
                layer_cache = cache.get_layer(cache_indices[index])
                with jax.named_scope(name):
                    x, buffers = _apply_layer(
                        layer,
                        variables,
                        x,
                        positions,
                        layer_cache,
                        write_counts,
                        shared_kv,
                        layer_embeddings[index],
                    )
            results[cache_indices[index]] = buffers
        if cache is not None:  # the layers return their updates, or their buffers if they have written them
            outputs = tuple(results.values())
            cache = cache.replace(pending=outputs) if write_counts is None else cache.replace(layers=outputs)
        return self.prepare_head_input(x), cache

    @nn.compact
    def compute_logits(self, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocabulary"]:
        weight = self.get_stored_weight(self.head_weight_name, self.config.vocab_size, hidden.shape[-1])
        return self.apply_head(weight, hidden)

    @property
    def head_weight_name(self) -> str:
        return "embedding" if self.config.tie_embeddings else "head"

    @nn.nowrap
    def apply_head(self, weight: Matrix, hidden: Array, may_round: bool = False) -> Array:
        """The logits for a given LM head. With `may_round`, an accelerator rounds them to 16 bits."""
        logits = apply_weight(hidden, weight, self.config.dtype, self.backend, may_round)
        cap = self.config.logit_softcap
        return cap * jnp.tanh(logits / cap) if cap else logits
