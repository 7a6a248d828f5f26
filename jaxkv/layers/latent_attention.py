"""Multi-head latent attention (MLA): the cache holds one latent per token, followed by any rotary key.

Training and prefill expand the latent to keys and values. Decoding uses the absorbed form, in which the key
up-projection is applied to the queries, and the value up-projection to the attention output.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxkv.layers.attention_base import Attention, Heads
from jaxkv.ops.matmul import einsum

_LATENT_NORM_EPS = 1e-6  # DeepSeek's models use this for any `norm_eps`


class LatentAttention(Attention):
    @property
    def expands_kv(self) -> bool:
        """Keys that are rotated or normalized, or whose bias passes a softcap, cannot be absorbed."""
        config = self.config
        rotates_keys = self.spec.rope is not None and not config.rope_head_dim
        caps_bias = config.qkv_bias and config.attention_softcap is not None
        return not self.is_decode_step or rotates_keys or config.qk_norm or caps_bias

    def project_heads(self, x: Array, positions: Array) -> tuple[Heads, Heads | None, None]:
        return self._project_queries(x, positions), self._project_latent(x, positions), None

    def expand_kv(self, keys: Heads, values: Heads, positions: Array) -> tuple[Heads, Heads]:
        config, kv_heads = self.config, self.spec.num_kv_heads
        latent, rotary = self._split_latent(keys)
        keys = self.project_to_heads("key_up", latent[:, 0], kv_heads, config.head_dim, config.qkv_bias)
        if self.is_decode_step:  # the value up-projection is absorbed even if that of the keys cannot be
            values = jnp.repeat(latent, kv_heads, 1)
        else:
            values = self.project_to_heads(
                "value_up", latent[:, 0], kv_heads, config.value_size, config.qkv_bias
            )
        keys = self.apply_qk_norm("key_norm", keys)
        if not config.rope_head_dim:
            return self.rotate_cached_keys(keys, positions), values
        return jnp.concatenate([keys, jnp.repeat(rotary, kv_heads, 1)], -1), values

    def project_values(self, output: Heads) -> Heads:
        if not self.is_decode_step:
            return output
        config = self.config
        weight = self._get_up_projection("value_up", config.value_size)
        latent = self._group_heads(self._split_latent(output)[0]).astype(weight.dtype)
        values = einsum("bhgnr,hdr->bhgnd", latent, weight)
        if config.qkv_bias:  # the attention weights sum to 1
            values += self.get_weight("value_up_bias", weight.size // weight.shape[2]).reshape(
                len(weight), 1, 1, -1
            )
        return values.reshape(*output.shape[:3], -1)

    def _project_queries(self, x: Array, positions: Array) -> Heads:
        config, rotary_size = self.config, self.config.rope_head_dim or 0
        if config.q_lora_rank:
            x = self.apply_linear("query_latent", x, config.q_lora_rank)
            x = self.apply_norm("query_latent_norm", x, _LATENT_NORM_EPS)
        q = self.project_to_heads(
            "query", x, config.num_heads, config.head_dim + rotary_size, config.qkv_bias
        )
        q, rotary = jnp.split(q, [config.head_dim], -1)
        q = self.apply_qk_norm("query_norm", q)
        if not self.expands_kv:  # a key bias adds the same score to every token, which the softmax cancels
            weight = self._get_up_projection("key_up", config.head_dim)
            absorbed = einsum("bhgnd,hdr->bhgnr", self._group_heads(q).astype(weight.dtype), weight)
            q = absorbed.reshape(*q.shape[:3], -1)
        if not rotary_size:
            return self.apply_positions(q, positions)
        return jnp.concatenate([q, self.apply_positions(rotary, positions)], -1)

    def _project_latent(self, x: Array, positions: Array) -> Heads | None:
        if self.spec.reuses_kv:
            return None
        config, (_, size, _) = self.config, self.config.get_cache_shape(self.spec)
        latent, rotary = self._split_latent(self.project_to_heads("latent", x, 1, size, config.qkv_bias))
        if config.latent_norm is not False:
            latent = self.apply_norm("latent_norm", latent, _LATENT_NORM_EPS)
        if not config.rope_head_dim:
            return latent
        return jnp.concatenate([latent, self.apply_positions(rotary, positions)], -1)

    def _split_latent(self, x: Heads) -> list[Heads]:
        return jnp.split(x, [self.spec.kv_lora_rank], -1)

    def _group_heads(self, x: Heads) -> Float[Array, "batch kv_heads group n channels"]:
        return x.reshape(len(x), self.spec.num_kv_heads, -1, *x.shape[2:])

    def _get_up_projection(self, name: str, channels: int) -> Float[Array, "kv_heads channels rank"]:
        kv_heads, dtype = self.spec.num_kv_heads, self.backend.get_attention_dtype(self.config.dtype)
        weight = self.get_weight(name, kv_heads * channels, self.spec.kv_lora_rank)
        return weight.astype(dtype).reshape(kv_heads, channels, -1)
