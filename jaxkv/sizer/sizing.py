"""`cache_size` and `device_fit`, which parse the sizer's options."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict, Unpack

from msgspec import Meta

from jaxkv.config.cache_layout import LayerShape, create_layout
from jaxkv.config.dtypes import BITS, DTypeLike, KVDTypeLike, parse_model_dtype
from jaxkv.config.kv_budget import KVBudget, create_budgeted_layout
from jaxkv.config.mesh import MeshLike, parse_mesh
from jaxkv.config.units import Quantity, parse_bytes, parse_count, parse_parameters
from jaxkv.config.validation import Count, TokenCount, Width, validate_value
from jaxkv.errors import JaxkvError
from jaxkv.sizer.devices import Device, find_device
from jaxkv.sizer.fit import MAX_BATCH, Fit
from jaxkv.sizer.metrics import CacheMetrics
from jaxkv.sizer.paging import DEFAULT_PAGE_SIZE, compare_paging
from jaxkv.sizer.report import format_text_report
from jaxkv.sizer.shape import UNNAMED_MODEL, IndexKeyShape, ModelShape
from jaxkv.sizer.sources import ShapeSource, read_shape

DEFAULT_CONTEXT = 4096
DEFAULT_DTYPE = "bfloat16"


class CacheSize(CacheMetrics):
    """The result of `cache_size`. `print` and notebooks show it as the text report."""

    def __repr__(self) -> str:
        return format_text_report(self)


class SizingKwargs(TypedDict, total=False):
    """The keyword arguments of `cache_size`, except `device`."""

    context: Quantity | None
    batch: Quantity
    kv_dtype: KVDTypeLike | None
    kv_budget: Quantity | None
    dtype: DTypeLike | None
    mesh: MeshLike
    layers: Quantity | None
    heads: Quantity | None
    kv_heads: Quantity | None
    head_dim: Quantity | None
    window: Quantity | None
    parameters: Quantity | None
    weight_bytes: Quantity | None
    weights: Literal["int8"] | None
    lengths: Sequence[Quantity] | int
    page_size: Quantity


def cache_size(
    config: ShapeSource | None = None,
    *,
    context: Quantity | None = None,
    batch: Quantity = 1,
    kv_dtype: KVDTypeLike | None = None,
    kv_budget: Quantity | None = None,
    dtype: DTypeLike | None = None,
    device: Device | Quantity | None = None,
    mesh: MeshLike = None,
    layers: Quantity | None = None,
    heads: Quantity | None = None,
    kv_heads: Quantity | None = None,
    head_dim: Quantity | None = None,
    window: Quantity | None = None,
    parameters: Quantity | None = None,
    weight_bytes: Quantity | None = None,
    weights: Literal["int8"] | None = None,
    lengths: Sequence[Quantity] | int = (),
    page_size: Quantity = DEFAULT_PAGE_SIZE,
) -> CacheSize:
    """The exact size of a model's KV cache. Numbers may be strings, such as `"32k"` or `"16 GiB"`.

    Args:
        config: A `ModelConfig`, preset, TOML file or jaxkv directory; or a Hugging Face config.json, its
            parsed contents, its directory or a Hub id. If None, `layers`, `kv_heads` and `head_dim` are
            required.
        context: Tokens per sequence. Defaults to the model's maximum context, or else 4,096.
        batch: The number of sequences.
        kv_dtype: The cache's dtype, or the keys' and the values' (`"int8/int4"`). Defaults to `dtype`.
        kv_budget: The mean slots per KV head, if tokens are evicted as by `jaxkv.load`.
        dtype: The weights' dtype. Defaults to the config's, or else bfloat16.
        device: A name in `DEVICES` or a memory size, for which to compute the result's `fit`.
        mesh: The number of devices along each axis, such as `{"data": 2, "model": 4}`.
        layers, heads, kv_heads, head_dim, window: Override the config's values.
        parameters, weight_bytes: The size of the weights, if the config does not determine it.
        weights: "int8" counts the weights as `jaxkv.load` quantizes them.
        lengths: The token counts of concurrent requests, for comparing a contiguous cache with a paged one.
            They set `batch`, and the default of `context`.
        page_size: Tokens per page.
    """
    weights = validate_value("weights", weights, Literal["int8"] | None)
    lengths = [lengths] if isinstance(lengths, str | int) else lengths
    request_lengths = [parse_count("lengths", length, TokenCount) for length in lengths]
    if request_lengths:
        batch, context = len(request_lengths), max(request_lengths) if context is None else context
    overrides = {
        name: parse_count(name, value, annotation)
        for name, value, annotation in (
            ("layers", layers, Count),
            ("heads", heads, Count),
            ("kv_heads", kv_heads, Count),
            ("head_dim", head_dim, Width),
            ("window", window, TokenCount),
        )
        if value is not None
    }
    shape = _create_one_layer_shape(overrides) if config is None else read_shape(config)
    if overrides:
        shape = shape.override(**overrides)
    if dtype is None:
        dtype = shape.dtype or (shape.config.dtype if shape.config else DEFAULT_DTYPE)
        if shape.dtype is None and (kv_dtype is None or shape.config or parameters):
            note = f"No dtype is given: {dtype} is assumed."
            shape = dataclasses.replace(shape, notes=(*shape.notes, note))
    dtype = parse_model_dtype(dtype)
    if context is None:
        context = shape.max_context or DEFAULT_CONTEXT
    layout = create_layout(
        shape.caches + shape.states,
        parse_count("batch", batch, Annotated[int, Meta(ge=1, le=MAX_BATCH)]),
        parse_count("context", context, TokenCount),
        dtype if kv_dtype is None else kv_dtype,
    )
    mesh = parse_mesh(mesh)
    if shape.heads:
        mesh.check_heads(shape.heads)
    if kv_budget is not None:
        kv_budget = parse_count("kv_budget", kv_budget, KVBudget)
        if shape.config:
            shape.config.check_kv_budget(kv_budget)
        if request_lengths:
            raise JaxkvError("kv_budget gives every sequence the same size, so it takes no lengths")
        if any(isinstance(cache, IndexKeyShape) for cache in shape.caches):
            raise JaxkvError(f"kv_budget does not apply: {shape.name} selects tokens by sparse attention")
        layout = create_budgeted_layout(layout, kv_budget, mesh.model)

    parameter_count, total_weight_bytes = _count_weights(shape, dtype, weights, parameters)
    if weight_bytes is not None:
        total_weight_bytes = parse_bytes("weight_bytes", weight_bytes)
    paging = None
    if request_lengths:
        paging = compare_paging(layout, request_lengths, parse_count("page_size", page_size, TokenCount))
    device = None if device is None else find_device(device)
    return CacheSize(
        shape, layout, dtype, parameter_count, total_weight_bytes, mesh, device, paging, kv_budget
    )


def device_fit(config: ShapeSource | None, device: Device | Quantity, **options: Unpack[SizingKwargs]) -> Fit:
    """Whether a model and its cache fit on `device`, with the longest context and the largest batch that do.

    Args:
        config: As for `cache_size`.
        device: A name in `DEVICES`, or a memory size.
        options: As for `cache_size`.
    """
    return cache_size(config, **options).fit_on(device)


def _create_one_layer_shape(overrides: dict[str, int]) -> ModelShape:
    """The shape to which `overrides` apply when there is no config."""
    if "heads" in overrides:
        overrides = {"kv_heads": overrides["heads"]} | overrides
    if missing := [name for name in ("layers", "kv_heads", "head_dim") if name not in overrides]:
        raise JaxkvError(f"give a config, or layers, kv_heads and head_dim; missing: {', '.join(missing)}")
    cache = LayerShape(overrides["kv_heads"], overrides["head_dim"], overrides["head_dim"])
    return ModelShape(UNNAMED_MODEL, ((cache,),))


def _count_weights(
    shape: ModelShape, dtype: str, quantization: Literal["int8"] | None, parameters: Quantity | None
) -> tuple[int, int] | tuple[None, None]:
    """The number of parameters and their bytes, if `parameters` or the shape's config determines them."""
    if parameters is not None:
        parameter_count = parse_parameters("parameters", parameters)
        return parameter_count, parameter_count * BITS[quantization or dtype] // 8
    if shape.config is None:
        return None, None
    config = shape.config.replace(dtype=dtype)
    return config.parameters, config.count_weight_bytes(int8=bool(quantization))
