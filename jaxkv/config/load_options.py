"""The options of `jaxkv.load`: how a model is stored on the device, and how it runs."""

import dataclasses
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from jaxkv.config.dtypes import DTypeLike, KVDTypeLike, parse_kv_dtypes
from jaxkv.config.kv_budget import KVBudget, get_block_size
from jaxkv.config.mesh import MeshLike, MeshShape, parse_mesh
from jaxkv.config.model import ModelConfig
from jaxkv.config.validation import TokenCount, validate_fields
from jaxkv.errors import JaxkvError

BatchSize = Annotated[int, Meta(ge=1, le=2**16)]
# Automatic selection, XLA attention alone, or one of the kernels in `jaxkv.kernels`.
Attention = Literal["auto", "xla", "pallas", "splash", "mosaic", "cudnn", "cudnn_decode"]


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    kv_dtype: str | None = None
    """The cache's dtype: fp32, bf16, fp16, fp8, int8, int4, or keys/values. By default the model's."""
    context: TokenCount | None = None
    """The cache's capacity in tokens per sequence. By default it is fitted to the requests."""
    max_batch: BatchSize | None = None
    """The most sequences in a continuous batch. By default it is fitted to the requests and the memory."""
    page_size: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    """Use paged attention, with this many tokens per page. By default the cache is contiguous."""
    pages: TokenCount | None = None
    """The number of pages in the pool. By default it is fitted to the requests and the memory."""
    weights: Literal["int8"] | None = None
    """Quantize the weights. By default they are not quantized."""
    mesh: MeshShape | None = None
    """The devices along each axis, as in data=2,model=4. By default one device."""
    attention: Attention = "auto"
    """auto uses the kernels that pass a check on this device, and xla uses none. Or name one kernel."""
    kv_budget: KVBudget | None = None
    """Evict tokens, to keep this many slots per KV head on average. By default none are evicted."""
    eviction: str | None = None
    """The scorer that ranks tokens under a kv_budget: reconstruction (the default), snapkv or recent."""

    def __post_init__(self) -> None:
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", "/".join(parse_kv_dtypes(self.kv_dtype)))
        mesh = parse_mesh(self.mesh)
        object.__setattr__(self, "mesh", mesh if mesh.device_count > 1 else None)
        validate_fields(self)
        if self.pages and not self.page_size:
            raise JaxkvError("pages needs a page_size")
        if self.eviction is not None and not self.kv_budget:
            raise JaxkvError("eviction needs a kv_budget")
        if self.kv_budget:
            get_block_size(self.kv_budget, mesh.model)  # rejects a budget that the mesh cannot divide
        if self.kv_budget and self.page_size:
            raise JaxkvError("kv_budget gives every sequence the same size, so it takes no page_size")
        if self.page_size and mesh.data > 1:
            raise JaxkvError(
                "all sequences share one pool of pages, so a mesh cannot shard them: use its model axis"
            )

    @property
    def mesh_shape(self) -> MeshShape:
        return self.mesh or MeshShape()

    def check_config(self, config: ModelConfig) -> None:
        """Reject a mesh or a `kv_budget` that `config` does not support."""
        self.mesh_shape.check_heads(config.num_heads)
        config.check_kv_budget(self.kv_budget)

    def requires_eviction(self, length: int) -> bool:
        """Whether a sequence of `length` tokens needs a budgeted cache. A shorter one loses no token."""
        return self.kv_budget is not None and length > self.kv_budget

    def limit_capacity(self, capacity: int, length: int) -> int:
        """A `capacity` for sequences of up to `length` tokens, reduced if only its excess would evict."""
        return capacity if self.requires_eviction(length) else min(capacity, self.kv_budget or capacity)

    def get_max_length(self, max_context: int) -> int:
        """The most tokens in one sequence, for a model with this `max_context`."""
        pool_size = self.pages and self.page_size and self.pages * self.page_size
        return min(self.context or max_context, pool_size or max_context, max_context)


class _CommonKwargs(TypedDict, total=False):
    kv_dtype: KVDTypeLike | None
    max_batch: int | None
    page_size: int | None
    pages: int | None
    weights: Literal["int8"] | None
    mesh: MeshLike
    attention: Attention
    kv_budget: int | None
    eviction: str | None


class LoadOptionsKwargs(_CommonKwargs, total=False):
    """`LoadOptions` as keyword arguments."""

    context: int | None


class LoadKwargsWithoutContext(_CommonKwargs, total=False):
    """The keyword arguments of `jaxkv.load`, for a function whose own `context` has another meaning."""

    dtype: DTypeLike | None


class LoadKwargs(LoadOptionsKwargs, LoadKwargsWithoutContext):
    """The keyword arguments of `jaxkv.load`."""
