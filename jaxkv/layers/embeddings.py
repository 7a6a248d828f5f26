"""The decoder's computation before its first layer, and between its last layer and the LM head."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxkv.layers.base import BaseModule
from jaxkv.ops.matmul import gather_embeddings


class EmbeddingModule(BaseModule):
    def embed_tokens(
        self, tokens: Int[Array, "batch n"], positions: Int[Array, "#batch n"]
    ) -> Float[Array, "batch n hidden"]:
        config, hidden = self.config, self.config.hidden_size
        x = self._gather_embeddings("embedding", tokens, config.vocab_size, config.embedding_size or hidden)
        x *= config.embed_scale
        if config.embedding_size:
            x = self.apply_linear("input_projection", x, hidden)
        if config.positions == "learned":
            x += self._gather_embeddings("positions", positions, config.max_context, hidden)
        return x

    def embed_per_layer(
        self, tokens: Int[Array, "batch n"], x: Float[Array, "batch n hidden"]
    ) -> tuple[Float[Array, "batch n channels"] | None, ...]:
        """Each layer's own embeddings: the sum of a table's rows and a projection of the embeddings `x`."""
        config, size = self.config, self.config.per_layer_embedding_size
        if not size:
            return (None,) * config.num_layers
        total_size, shape = config.num_layers * size, (*tokens.shape, config.num_layers, size)
        rows = (
            self._gather_embeddings("per_layer_embedding", tokens, config.vocab_size, total_size) * size**0.5
        )
        projected = self.apply_linear("per_layer_projection", x, total_size) * config.hidden_size**-0.5
        total = rows.reshape(shape) + self.apply_norm("per_layer_norm", projected.reshape(shape))
        return jnp.unstack(total * 0.5**0.5, axis=2)

    def prepare_head_input(self, x: Float[Array, "batch n hidden"]) -> Float[Array, "batch n channels"]:
        """The LM head is linear, so `logit_scale` applies to its input."""
        config = self.config
        x = x if config.final_norm is False else self.apply_norm("final_norm", x)
        x = self.apply_linear("output_projection", x, config.embedding_size) if config.embedding_size else x
        return x * config.logit_scale if config.logit_scale else x

    def _gather_embeddings(self, name: str, indices: Array, *table_shape: int) -> Array:
        return gather_embeddings(self.get_stored_weight(name, *table_shape), indices)
