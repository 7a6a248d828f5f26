"""The cache as plain data: each buffer's shape and dtype.

Allocation, sharding and the sizer all derive from this, so they always agree.
"""

import collections
import dataclasses
import math

from jaxkv.config.dtypes import FLOAT_DTYPES, KVDTypeLike, parse_kv_dtypes
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError

# The array dtype for each `kv_dtype`.
STORAGE_DTYPES = {**{name: name for name in (*FLOAT_DTYPES, "int8")}, "fp8": "float8_e4m3fn", "int4": "uint8"}
_ITEM_BYTES = {
    "float32": 4,
    "int32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
}
_INT4_GROUP = 16
SINK_COUNT = 4  # under a `kv_budget`, every head keeps this many leading tokens, the attention sinks
MAX_SCORER_QUERIES = 256


@dataclasses.dataclass(frozen=True)
class BufferSpec:
    shape: tuple[int, ...]
    # For K and V: "batch" or "page", "kv_head" or "block", "slot", and "channel" or "kv_head_channel".
    axes: tuple[str, ...]
    dtype: str
    kv_heads: int = 0

    @property
    def slot_axis(self) -> int:
        return self.axes.index("slot")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclasses.dataclass(frozen=True)
class LayerShape:
    """The shape of one layer's keys and values, per token."""

    kv_heads: int
    key_dim: int
    value_dim: int  # 0 where one latent serves as both, as in MLA
    window: int | None = None

    def count_slots(self, context: int) -> int:
        return min(context, self.window or context)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetedShape(LayerShape):
    """A layer whose heads each have a fixed capacity, stored as consecutive blocks of one buffer."""

    capacities: tuple[int, ...]
    block_size: int
    recent_count: int  # the latest tokens, which every head keeps whatever their scores
    pinned_fraction: float  # see `jaxkv.Scorer`

    @property
    def block_counts(self) -> list[int]:
        return [capacity // self.block_size for capacity in self.capacities]

    @property
    def owners(self) -> list[int]:
        """The head that each block belongs to."""
        return [head for head, count in enumerate(self.block_counts) for _ in range(count)]

    @property
    def max_pinned_counts(self) -> list[int]:
        """The most slots of each head that are never overwritten."""
        counts = (min(int(x * self.pinned_fraction), x - self.recent_count) for x in self.capacities)
        return [max(SINK_COUNT, count) for count in counts]

    def count_slots(self, context: int) -> int:
        """The mean over the heads."""
        return min(context, sum(self.capacities) // self.kv_heads)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentShape(LayerShape):
    """A layer that caches nothing per token. Each sequence has a float32 state of a fixed size instead."""

    kv_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    state_shape: tuple[int, int, int]  # heads, key channels and value channels
    conv_shape: tuple[int, int]  # the latest inputs of a convolution: tokens and channels

    def count_slots(self, context: int) -> int:
        return 0

    def get_buffers(self, batch: int) -> dict[str, BufferSpec]:
        state_axes = "batch", "kv_head", "key_channel", "channel"
        return {
            "recurrent_state": BufferSpec((batch, *self.state_shape), state_axes, "float32"),
            "conv_state": BufferSpec((batch, *self.conv_shape), ("batch", "token", "channel"), "float32"),
        }


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerShape, ...]
    batch: int
    context: int  # the capacity, in tokens per sequence
    key_dtype: str
    value_dtype: str
    merged_heads: bool = False  # heads and channels are one axis, since a TPU pads the last axis to 128
    # With pages, the layers that are not rings share one pool of `pages`, through a page table.
    page_size: int | None = None
    pages: int = 0

    @property
    def is_quantized(self) -> bool:
        return not self.has_dtypes(*FLOAT_DTYPES)

    @property
    def is_budgeted(self) -> bool:
        return any(isinstance(layer, BudgetedShape) for layer in self.layers)

    @property
    def has_recurrent_state(self) -> bool:
        return any(isinstance(layer, RecurrentShape) for layer in self.layers)

    @property
    def prefill_layout(self) -> "CacheLayout":
        """The full cache of the one sequence that is being compressed under a `kv_budget`.

        Its ring buffers are longer than their windows, so that a scorer can repeat the last tokens.
        """
        layers = (
            LayerShape(x.kv_heads, x.key_dim, x.value_dim, x.window and x.window + MAX_SCORER_QUERIES)
            for x in self.layers
        )
        return dataclasses.replace(self, layers=tuple(layers), batch=1)

    @property
    def dtypes(self) -> set[str]:
        return {self.key_dtype, self.value_dtype}

    def has_dtypes(self, *dtypes: str) -> bool:
        return self.dtypes <= set(dtypes)

    def is_ring(self, layer: LayerShape) -> bool:
        return 0 < layer.count_slots(self.context) < self.context and not isinstance(layer, BudgetedShape)

    def is_paged(self, layer: LayerShape) -> bool:
        return self.page_size is not None and not (self.is_ring(layer) or isinstance(layer, RecurrentShape))

    def get_buffers(self, layer: LayerShape) -> dict[str, BufferSpec]:
        """One layer's arrays: `keys` and `values`, and `key_scales` and `value_scales` if quantized.

        A budgeted layer also stores the `positions` of its slots, and a recurrent layer only its state.
        """
        if isinstance(layer, RecurrentShape):
            return layer.get_buffers(self.batch)
        buffers = {}
        if isinstance(layer, BudgetedShape):
            buffers["positions"] = self._describe_buffer(layer, 1, "int32", True)
        for part, dtype, dim in (
            ("key", self.key_dtype, layer.key_dim),
            ("value", self.value_dtype, layer.value_dim),
        ):
            if dim:
                channels = -(-dim // 2) if dtype == "int4" else dim
                buffers[f"{part}s"] = self._describe_buffer(layer, channels, STORAGE_DTYPES[dtype])
                if dtype not in FLOAT_DTYPES:
                    group_count = count_scale_groups(dtype, dim)
                    buffers[f"{part}_scales"] = self._describe_buffer(
                        layer, group_count, get_scale_dtype(dtype), True
                    )
        return buffers

    @property
    def token_capacity(self) -> int:
        """The number of tokens in all sequences together, including any that are evicted."""
        return self.pages * self.page_size if self.page_size else self.batch * self.context

    @property
    def lengths(self) -> BufferSpec:
        """Each sequence's number of committed tokens."""
        return BufferSpec((self.batch,), ("batch",), "int32")

    @property
    def page_table(self) -> BufferSpec | None:
        """The pages of each sequence."""
        if self.page_size is None:
            return None
        return BufferSpec(
            (self.batch, count_pages(self.context, self.page_size)), ("batch", "entry"), "int32"
        )

    @property
    def index_bytes(self) -> int:
        return self.lengths.nbytes + (self.page_table.nbytes if self.page_table else 0)

    @property
    def nbytes(self) -> int:
        """The bytes of all buffers."""
        layer_counts = collections.Counter(self.layers).items()
        layers = sum(
            count * x.nbytes for layer, count in layer_counts for x in self.get_buffers(layer).values()
        )
        return layers + self.index_bytes

    def _describe_buffer(
        self, layer: LayerShape, channels: int, dtype: str, is_scales: bool = False
    ) -> BufferSpec:
        sizes, slots = {"batch": self.batch}, layer.count_slots(self.context)
        if self.page_size and self.is_paged(layer):
            sizes, slots = {"page": self.pages}, self.page_size
        heads = {"kv_head": layer.kv_heads}
        if isinstance(layer, BudgetedShape):
            heads, slots = {"block": sum(layer.block_counts)}, layer.block_size
        if is_scales:  # slots last, as in the scores that they multiply
            sizes |= heads | {"channel": channels, "slot": slots}
        elif self.merged_heads and "kv_head" in heads:
            sizes |= {"slot": slots, "kv_head_channel": layer.kv_heads * channels}
        else:
            sizes |= heads | {"slot": slots, "channel": channels}
        return BufferSpec(tuple(sizes.values()), tuple(sizes), dtype, layer.kv_heads)


def count_pages(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def get_scale_dtype(dtype: str) -> str:
    """int4 gains more from many low-precision scales than from few exact ones."""
    return "bfloat16" if dtype == "int4" else "float32"


def count_scale_groups(dtype: str, dim: int) -> int:
    """How many scales a quantized vector of `dim` channels has."""
    return dim // _INT4_GROUP if dtype == "int4" and dim % _INT4_GROUP == 0 else 1


def get_layer_shapes(config: ModelConfig) -> tuple[LayerShape, ...]:
    """One shape for each layer that has a cache of its own."""
    specs = (spec for spec in config.layer_specs if not spec.reuses_kv)
    return tuple(
        get_recurrent_shape(config)
        if spec.is_recurrent
        else LayerShape(*config.get_cache_shape(spec), spec.window)
        for spec in specs
    )


def get_recurrent_shape(config: ModelConfig) -> RecurrentShape:
    """The shape of each of `config.deltanet_layers`."""
    return RecurrentShape(
        state_shape=(config.deltanet_value_heads, config.deltanet_key_dim, config.deltanet_value_dim),
        conv_shape=(config.deltanet_conv_size - 1, config.deltanet_qkv_size),
    )


def cache_layout(
    config: ModelConfig, batch: int, context: int, kv_dtype: KVDTypeLike | None = None
) -> CacheLayout:
    """The cache of `config` for `batch` sequences of `context` tokens. `kv_dtype` defaults to the model's."""
    return create_layout(get_layer_shapes(config), batch, context, kv_dtype or config.dtype)


def create_layout(
    layers: tuple[LayerShape, ...], batch: int, context: int, kv_dtype: KVDTypeLike
) -> CacheLayout:
    key_dtype, value_dtype = parse_kv_dtypes(kv_dtype)
    if key_dtype != value_dtype and not any(layer.value_dim for layer in layers):
        raise JaxkvError(
            f"kv_dtype must be one dtype, not '{key_dtype}/{value_dtype}': a latent or tied cache has no "
            "separate values"
        )
    return CacheLayout(layers, batch, context, key_dtype, value_dtype)
