"""The sizes that follow from a model's cache layout and weights."""

import collections
import dataclasses
import functools

from jaxkv.config.cache_layout import CacheLayout, LayerShape, RecurrentShape
from jaxkv.config.dtypes import BITS
from jaxkv.config.kv_budget import create_budgeted_layout
from jaxkv.config.mesh import MeshShape
from jaxkv.config.units import Quantity
from jaxkv.sizer.devices import Device, find_device
from jaxkv.sizer.fit import MAX_CONTEXT, Fit, compute_fit, count_lookup_bytes, find_largest
from jaxkv.sizer.paging import PagingComparison
from jaxkv.sizer.shape import IndexKeyShape, ModelShape

_SCORE_BYTES = 4  # attention scores are float32 for every model dtype


@dataclasses.dataclass(frozen=True)
class CacheMetrics:
    """The memory of one model's cache and weights, for one batch size and context length."""

    shape: ModelShape
    layout: CacheLayout
    dtype: str  # of the weights
    parameters: int | None
    weight_bytes: int | None
    mesh: MeshShape
    device: Device | None
    paging: PagingComparison | None = None
    kv_budget: int | None = None

    @property
    def kv_values(self) -> int:
        """The number of elements in the keys and values."""
        return self.layout.batch * sum(
            layer_count
            * cache.kv_heads
            * (cache.key_dim + cache.value_dim)
            * cache.count_slots(self.layout.context)
            for cache, layer_count in self.layer_counts.items()
        )

    @property
    def kv_bytes(self) -> int:
        """The bytes of the keys and values, without quantization scales."""
        return self._count_kv_bytes(self.layout.context)

    @property
    def state_bytes(self) -> int:
        """The bytes of the recurrent layers' states, which do not depend on the context or `kv_dtype`."""
        return sum(x.nbytes for state in self.shape.states for x in self.layout.get_buffers(state).values())

    @property
    def allocated_bytes(self) -> int:
        """The bytes that jaxkv allocates: `kv_bytes`, `state_bytes`, scales, lengths and slot positions."""
        return self.layout.nbytes

    @property
    def device_bytes(self) -> int:
        """The bytes that each device of the mesh allocates."""
        return self.mesh.shard_layout(self.layout).nbytes

    @property
    def prefill_bytes(self) -> int:
        """Under a `kv_budget`, the bytes of the full cache that one prompt has until it is compressed."""
        return self.layout.prefill_layout.nbytes if self.layout.is_budgeted else 0

    @property
    def bytes_per_token(self) -> int:
        """The increase of `kv_bytes` for each token of one sequence, until a window or budget is full."""
        bits = sum(
            layer_count
            * self._count_slot_bits(cache)
            // (cache.tokens_per_key if isinstance(cache, IndexKeyShape) else 1)
            for cache, layer_count in self.layer_counts.items()
        )
        return -(-bits // 8)

    @property
    def score_bytes(self) -> int | None:
        """The bytes of one layer's attention scores in an unchunked prefill of the whole batch."""
        heads, layout = self.shape.heads, self.layout
        return heads and layout.batch * heads * layout.context**2 * _SCORE_BYTES

    @property
    def crossover_context(self) -> int | None:
        """The shortest context at which this batch's cache exceeds the weights, or None if there is none."""
        if self.weight_bytes is None:
            return None
        unbounded = dataclasses.replace(self, layout=self._unbounded_layout)
        context = find_largest(unbounded._count_kv_bytes, self.weight_bytes - self.state_bytes, MAX_CONTEXT)
        return context + 1 if context < MAX_CONTEXT else None

    @property
    def kv_dtype(self) -> str:
        return "/".join(dict.fromkeys((self.layout.key_dtype, self.layout.value_dtype)))

    @functools.cached_property
    def layer_counts(self) -> dict[LayerShape, int]:
        """The number of layers with each shape of keys and values."""
        return collections.Counter(x for x in self.layout.layers if not isinstance(x, RecurrentShape))

    @functools.cached_property
    def fit(self) -> Fit | None:
        """The fit on `device`, if one was given."""
        return self.fit_on(self.device) if self.device else None

    def fit_on(self, device: Device | Quantity) -> Fit:
        """The fit on a device given by name or by memory size."""
        config, weight_bytes = self.shape.config, self.weight_bytes
        lookup_bytes = count_lookup_bytes(config, weight_bytes) if config and weight_bytes else 0
        arguments = find_device(device), self.mesh, weight_bytes, lookup_bytes
        fit = compute_fit(self.layout, *arguments)
        if self.kv_budget and fit.longest_context > self.kv_budget:  # `layout` may be within the budget
            longest_context = compute_fit(self._unbounded_layout, *arguments).longest_context
            return dataclasses.replace(fit, longest_context=max(self.kv_budget, longest_context))
        return fit

    @functools.cached_property
    def _unbounded_layout(self) -> CacheLayout:
        layout = dataclasses.replace(self.layout, layers=self.shape.caches, context=MAX_CONTEXT)
        return create_budgeted_layout(layout, self.kv_budget, self.mesh.model)

    def _count_slot_bits(self, cache: LayerShape) -> int:
        key_bits, value_bits = BITS[self.layout.key_dtype], BITS[self.layout.value_dtype]
        return cache.kv_heads * (cache.key_dim * key_bits + cache.value_dim * value_bits)

    def _count_kv_bytes(self, context: int) -> int:
        bits = sum(
            layer_count * self._count_slot_bits(cache) * cache.count_slots(context)
            for cache, layer_count in self.layer_counts.items()
        )
        return -(-self.layout.batch * bits // 8)
