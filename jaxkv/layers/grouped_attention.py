"""Grouped-query attention, of which MHA and MQA are the extremes."""

from jax import Array

from jaxkv.layers.attention_base import Attention, Heads, split_heads


class GroupedQueryAttention(Attention):
    def project_heads(self, x: Array, positions: Array) -> tuple[Heads, Heads | None, Heads | None]:
        config, clip = self.config, self.config.qkv_clip
        q, *kv = (
            split_heads(y.clip(-clip, clip) if clip else y, self.spec.head_dim)
            for y in self.apply_linears("qkv", x, self.spec, config.qkv_bias)
        )
        q = self.apply_qk_norm("query_norm", q)
        if self.spec.reuses_kv:
            return self.apply_positions(q, positions), None, None
        k, v = self.apply_qk_norm("key_norm", kv[0]), kv[-1]  # one projection may give both
        v = self.normalize_vectors(v) if config.value_norm else v
        if self.is_mutable_collection("heads") and not self.is_initializing():  # for KV smoothing
            self.sow("heads", "qkv_before_rope", (q, k, v))
        return self.apply_positions(q, positions), self.apply_positions(k, positions), v
