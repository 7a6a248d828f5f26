"""Attention with keys tied to values: one projection is cached, and keys are that with any norm and RoPE."""

from jax import Array

from jaxkv.layers.attention_base import Attention, Heads, split_heads


class TiedAttention(Attention):
    def project_heads(self, x: Array, positions: Array) -> tuple[Heads, Heads | None, None]:
        config = self.config
        q, *tied = (
            split_heads(y, config.head_dim) for y in self.apply_linears("qkv", x, self.spec, config.qkv_bias)
        )
        q = self.apply_qk_norm("query_norm", q)
        return self.apply_positions(q, positions), None if self.spec.reuses_kv else tied[0], None

    @property
    def expands_kv(self) -> bool:
        return self.config.qk_norm or self.spec.rope is not None

    def expand_kv(self, keys: Heads, values: Heads, positions: Array) -> tuple[Heads, Heads]:
        keys = self.apply_qk_norm("key_norm", keys)
        return self.rotate_cached_keys(keys, positions), values
