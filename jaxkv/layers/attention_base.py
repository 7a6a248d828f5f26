"""What every kind of attention shares: the KV update, KV sharing, KV smoothing, and the output projection."""

import functools
from typing import NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxkv.attention import Queries, attend
from jaxkv.cache import Buffers, KVBlock, LayerCache
from jaxkv.config.layer_spec import LayerSpec
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError
from jaxkv.layers.attention_weights import measure_weights
from jaxkv.layers.base import BaseModule
from jaxkv.layers.budget_attention import attend_budgeted
from jaxkv.ops.kv_quantization import quantize
from jaxkv.ops.kv_smoothing import KVSmoother
from jaxkv.ops.rope import Sinusoids, apply_rope, compute_query_scale, rotate_pairs
from jaxkv.runtime.backend import Backend

type Heads = Float[Array, "batch heads n channels"]

_DECLARATION_HINT = "declare parameters with apply_linear, apply_norm or get_weight"
_RESERVED_NAMES = (
    *("gate", "up", "down", "gate_up", "embedding", "positions", "head"),
    *("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm"),
)


class Attention(BaseModule):
    """The base class of an attention kind, which defines `project_heads` and may override the next three.

    Parameters are declared where they are used, by `apply_linear`, `apply_norm` and `get_weight`.
    """

    spec: LayerSpec
    is_decode_step: bool = False  # the step has a cache and few tokens, so reading the cache dominates
    # The sinusoids of every position of the cache, for keys that are cached before RoPE.
    rope_table: Sinusoids | None = None

    def project_heads(
        self, x: Float[Array, "batch n hidden"], positions: Int[Array, "#batch n"]
    ) -> tuple[Heads, Heads | None, Heads | None]:
        """The queries, and the keys and values to cache. Values of None are tied to the keys."""
        raise NotImplementedError

    @staticmethod
    def get_cache_shape(config: ModelConfig, spec: LayerSpec) -> tuple[int, int, int]:
        """The heads, key channels and value channels that are cached per token. Tied values have 0."""
        return spec.num_kv_heads, config.head_dim, config.head_dim

    def expand_kv(self, keys: Heads, values: Heads, positions: Int[Array, "#batch n"]) -> tuple[Heads, Heads]:
        """The `spec.num_kv_heads` keys and values to attend to, from cached ones. It runs on every read."""
        return keys, values

    def project_values(self, output: Heads) -> Heads:
        """Transform each head's weighted sum of values, before the output projection."""
        return output

    @property
    def expands_kv(self) -> bool:
        """Whether `expand_kv` is called. Otherwise attention reads the cache in place."""
        return type(self).expand_kv is not Attention.expand_kv

    def project_to_heads(
        self, name: str, x: Array, head_count: int, channels: int, has_bias: bool = False
    ) -> Heads:
        return split_heads(self.apply_linear(name, x, head_count * channels, has_bias), channels)

    def apply_positions(self, heads: Heads, positions: Int[Array, "#batch n"]) -> Heads:
        """Apply RoPE, unless the model has learned positions."""
        return apply_rope(heads, positions[:, None], self.spec.rope) if self.spec.rope else heads

    def rotate_cached_keys(self, keys: Heads, positions: Int[Array, "#batch n"]) -> Heads:
        """`apply_positions` for the arguments of `expand_kv`, with any table of sinusoids."""
        if self.rope_table is None:
            return self.apply_positions(keys, positions)
        cos, sin = (jnp.take(x, positions[:, None], 0, mode="clip") for x in self.rope_table)
        # Fused with the read of a 16-bit cache, the rotation takes several times as long.
        return rotate_pairs(*jax.lax.optimization_barrier((keys, cos, sin)))

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch n hidden"],
        positions: Int[Array, "#batch n"],
        cache: LayerCache | None = None,
        write_counts: Int[Array, " batch"] | None = None,
        shared_kv: Buffers | None = None,
    ) -> tuple[Float[Array, "batch n hidden"], Buffers]:
        """Returns the output and the KV update or, with `write_counts`, the buffers after that update.

        Args:
            shared_kv: With `spec.reuses_kv`, that second result of the first layer of this layer's group.
        """
        config, spec, dtype = self.config, self.spec, self.backend.get_attention_dtype(self.config.dtype)
        q, k, v = self.project_heads(x, positions)
        stored_heads = self._check_cached_shapes(k, v)
        # A mesh with more shards than KV heads keeps a copy of a head on each of several devices.
        copy_count = 1 if cache is None else cache.layout.layers[0].kv_heads // stored_heads
        k, v = jax.tree.map(lambda y: jnp.repeat(y, copy_count, 1), (k, v))
        kv_heads = spec.num_kv_heads if self.expands_kv else stored_heads * copy_count
        q = q.reshape(len(q), kv_heads, -1, *q.shape[2:])
        q *= compute_query_scale(config, positions[:, None, None, :, None])

        smoother, unsmoothed = None, None
        if cache is not None and cache.layout.is_quantized and self.has_variable("smoothing", "statistics"):
            smoother = KVSmoother.create(self.get_variable("smoothing", "statistics"), spec.rope, kv_heads)
            q, unsmoothed = smoother.smooth_queries(q), q
            if k is not None and v is not None:
                k, v = smoother.smooth_keys(k, positions), smoother.smooth_values(v)
        queries = Queries(
            q.astype(dtype), positions, spec.window, config.attention_softcap, smoother, unsmoothed
        )

        expand = functools.partial(self._expand_block, copy_count) if self.expands_kv else None
        new_kv: KVBlock | None
        if cache is None:
            result = shared_kv or {"keys": k, "values": k if v is None else v}
            new_kv = KVBlock(
                quantize(result["keys"], dtype.name), quantize(result["values"], dtype.name), positions
            )
            new_kv = expand(new_kv) if expand else new_kv
        elif write_counts is None:
            # The step's own tokens are read as they will be stored, so that chunking changes nothing.
            result, cache = shared_kv or cache.create_update(k, v), cache.replace(expand=expand)
            new_kv = cache.create_block(result, positions)
        else:
            result = shared_kv or cache.write_tokens(cache.create_update(k, v), write_counts, self.backend)
            cache, new_kv = cache.include_tokens(result, write_counts).replace(expand=expand), None

        if cache is not None and cache.layout.is_budgeted:
            state = attend_budgeted(queries, new_kv, cache, self.backend)
        else:
            state = attend(queries, new_kv, cache, self.backend)
        if cache is not None and cache.observation:  # layers that share a cache report their maximum
            weights = measure_weights(queries, state, cache, self.backend)
            result = result | {"weights": jnp.maximum(weights, result.get("weights", 0))}
        y = smoother.restore_output(state.normalize()) if smoother else state.normalize()
        y = self.project_values(jax.lax.collapse(y, 1, 3)).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        if config.attention_gate:
            y *= jax.nn.sigmoid(
                self.apply_linear("output_gate", x, y.shape[-1], bool(config.attention_gate_bias))
            )
        return self.apply_linear("output", y, config.hidden_size, config.out_bias), result

    @classmethod
    @functools.cache
    def trace_weight_shapes(cls, config: ModelConfig, spec: LayerSpec) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that a forward pass declares."""
        x, positions = jnp.zeros((1, 2, config.hidden_size)), jnp.zeros((1, 2), jnp.int32)
        variables = jax.eval_shape(cls(config, Backend("cpu"), spec).init, jax.random.key(0), x, positions)
        for name, weight in variables["params"].items():
            if isinstance(weight, dict):
                raise JaxkvError(f"{cls.__name__} has the submodule {name}: {_DECLARATION_HINT}")
            if name.removesuffix("_bias") in _RESERVED_NAMES:
                raise JaxkvError(
                    f"{cls.__name__} has a weight named {name!r}, which the decoder uses: rename it"
                )
        return {name: weight.shape for name, weight in variables["params"].items()}

    def param(self, name: str, *arguments: object, **options: object) -> NoReturn:
        """Training initializes each weight by its name and shape, and would ignore an initializer."""
        raise JaxkvError(f"{type(self).__name__} calls self.param for {name!r}: {_DECLARATION_HINT}")

    def _expand_block(self, copy_count: int, block: KVBlock) -> KVBlock:
        dtype = self.backend.get_attention_dtype(self.config.dtype).name
        keys, values = (x.dequantize(jnp.float32)[:, ::copy_count] for x in (block.keys, block.values))
        keys, values = self.expand_kv(keys, values, block.positions)
        return KVBlock(quantize(keys, dtype), quantize(values, dtype), block.positions)

    def _check_cached_shapes(self, keys: Heads | None, values: Heads | None) -> int:
        """Require the shapes that the config declares, and return their number of heads."""
        expected = self.config.get_cache_shape(self.spec)
        if keys is not None:
            actual = keys.shape[1], keys.shape[3], 0 if values is None else values.shape[3]
            if values is not None and values.shape[1] != keys.shape[1]:
                raise JaxkvError(
                    f"{type(self).__name__} has {keys.shape[1]} key heads and {values.shape[1]} value heads"
                )
            if actual != expected:
                raise JaxkvError(
                    f"{type(self).__name__}.project_heads returns (heads, key channels, value channels) = "
                    f"{actual}, and get_cache_shape declares {expected}"
                )
        return expected[0]


def split_heads(x: Float[Array, "batch n features"], channels: int) -> Heads:
    return x.reshape(*x.shape[:2], -1, channels).swapaxes(1, 2)
