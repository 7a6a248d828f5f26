"""The properties of a model that decide whether a kernel is correct and fast, and test inputs with them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.attention import Queries
from jaxkv.cache import KVBlock, LayerCache, allocate
from jaxkv.config.cache_layout import cache_layout, count_pages
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.model import ModelConfig
from jaxkv.kernels.registry import has_kernel_shapes
from jaxkv.ops.kv_quantization import quantize
from jaxkv.ops.kv_smoothing import HeadStatistics, KVSmoother
from jaxkv.runtime.backend import Backend


class Case(NamedTuple):
    query_length: int
    lengths: tuple[int, ...]  # cached tokens in each sequence
    capacity: int  # 0 for no cache
    window: int | None = None
    is_smoothed: bool = False


class AttentionInputs(NamedTuple):
    queries: Queries
    new_kv: KVBlock | None
    cache: LayerCache | None


@dataclasses.dataclass(frozen=True)
class Workload:
    config: ModelConfig  # one layer, with only the fields that attention depends on
    has_window: bool
    is_training: bool = False
    kv_dtype: str | None = None
    page_size: int | None = None

    @classmethod
    def for_training(cls, config: ModelConfig) -> "Workload":
        names = "num_heads", "num_kv_heads", "head_dim", "dtype", "attention_softcap", "positions"
        if not has_kernel_shapes(config):  # no kernel will be available
            return cls(config, config.window is not None, True)
        fields = {name: getattr(config, name) for name in names}
        return cls(ModelConfig(num_layers=1, hidden_size=1, **fields), config.window is not None, True)

    @classmethod
    def for_inference(cls, config: ModelConfig, options: LoadOptions) -> "Workload":
        changes: dict[str, Any] = {"kv_dtype": options.kv_dtype, "page_size": options.page_size}
        return dataclasses.replace(cls.for_training(config), is_training=False, **changes)

    @property
    def kv_heads(self) -> int:
        return self.config.get_layer_spec(0).num_kv_heads

    def list_check_cases(self) -> list[Case]:
        """Decode, draft and prefill steps over empty, short and long sequences, and an uncached pass."""
        windows = [None, 128] if self.has_window else [None]
        if self.is_training:
            return [Case(1024, (0,), 0, window) for window in windows]
        variants = [(window, False) for window in windows]
        if cache_layout(self.config, 1, 1, self.kv_dtype).is_quantized:
            variants.append((windows[-1], True))
        cached = [Case(n, (0, 3, 512 - n), 512, *variant) for n in (1, 5, 256) for variant in variants]
        return [*cached, Case(256, (0,), 0, windows[-1])]

    def create_inputs(self, case: Case, backend: Backend) -> AttentionInputs:
        config, batch_size, generator = self.config, len(case.lengths), np.random.default_rng(0)
        head_shape = self.kv_heads, config.head_dim
        shapes = [
            (batch_size, config.num_heads, case.query_length, config.head_dim),
            (2, batch_size, self.kv_heads, case.query_length, config.head_dim),
            (2, 1, self.kv_heads, case.capacity, config.head_dim),
            (3, *head_shape),
        ]
        samples = [generator.standard_normal(shape, np.float32) for shape in shapes]
        return _build_inputs(self, case, backend, *samples)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _build_inputs(workload: Workload, case: Case, backend: Backend, *samples: jax.Array) -> AttentionInputs:
    (q, new, cached, statistics), config, lengths = samples, workload.config, np.int32(case.lengths)
    batch_size, dtype = len(case.lengths), backend.get_attention_dtype(config.dtype)
    positions = jnp.arange(case.query_length) + np.reshape(lengths, (-1, 1))
    q = q.reshape(batch_size, workload.kv_heads, -1, *q.shape[2:]) * 2 * config.score_scale
    queries = Queries(q.astype(dtype), positions, case.window, config.attention_softcap)
    if not case.capacity:
        keys, values = (quantize(x, dtype.name) for x in new)
        return AttentionInputs(queries, KVBlock(keys, values, positions), None)
    if case.is_smoothed:
        head_statistics = HeadStatistics(statistics[0], jnp.exp(statistics[1] / 4), statistics[2])
        smoother = KVSmoother.create(head_statistics, config.get_layer_spec(0).rope, workload.kv_heads)
        queries = queries.replace(
            vectors=smoother.smooth_queries(q).astype(dtype), smoother=smoother, unsmoothed=q
        )

    layout = cache_layout(config.replace(window=case.window), batch_size, case.capacity, workload.kv_dtype)
    page_count = batch_size * count_pages(case.capacity, workload.page_size or case.capacity)
    cache = allocate(dataclasses.replace(layout, page_size=workload.page_size, pages=page_count), backend)
    if workload.page_size:
        cache = cache.replace(page_table=jnp.arange(page_count)[::-1].reshape(-1, batch_size).T)
    # Each sequence gets its own rotation of one sample, so that reading another's tokens shows.
    cached = jnp.concatenate([jnp.roll(cached, 7 * index, -2) for index in range(batch_size)], 1)
    cache = cache.replace(pending=(cache.get_layer(0).create_update(*cached),))
    layer = cache.commit(jnp.asarray(lengths), backend).get_layer(0)
    update = layer.create_update(*new)
    if case.query_length == 1 and backend.writes_before_attention:  # as in the decode loop
        counts = jnp.ones(batch_size, jnp.int32)
        return AttentionInputs(
            queries, None, layer.include_tokens(layer.write_tokens(update, counts, backend), counts)
        )
    return AttentionInputs(queries, layer.create_block(update, positions), layer)
