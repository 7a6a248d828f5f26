"""One model's cache size across KV head counts and cache dtypes, as a table and as a plot."""

import dataclasses
import typing

from jaxkv.config.dtypes import parse_kv_dtypes
from jaxkv.config.kv_budget import create_budgeted_layout
from jaxkv.config.units import format_bytes
from jaxkv.reporting.tables import format_table
from jaxkv.sizer.metrics import CacheMetrics
from jaxkv.sizer.report import format_title

if typing.TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Variant:
    """The model with one KV head count."""

    label: str
    kv_heads: int | None  # None for the unchanged model, if it has no single KV head count
    allocated_bytes: dict[str, int]  # by cache dtype


def list_sweep_variants(size: CacheMetrics) -> list[Variant]:
    """The allocated bytes for every KV head count that divides the query heads, in each cache dtype."""
    current_kv_heads, heads = size.shape.kv_heads, size.shape.heads
    kv_head_counts: list[int | None] = [] if current_kv_heads else [None]
    if not size.shape.has_latents and (maximum := heads or current_kv_heads):
        kv_head_counts += [count for count in range(maximum, 0, -1) if maximum % count == 0]
    kv_dtypes = ["float32", "float16" if size.kv_dtype == "float16" else "bfloat16", "int8", "int4"]
    if size.kv_dtype not in kv_dtypes:
        kv_dtypes.insert(-1, size.kv_dtype)
    variants = []
    for kv_heads in kv_head_counts:
        layers = size.shape.override(kv_heads=kv_heads).caches + size.shape.states
        allocated_bytes = {}
        for kv_dtype in kv_dtypes:
            key_dtype, value_dtype = parse_kv_dtypes(kv_dtype)
            layout = dataclasses.replace(
                size.layout, layers=layers, key_dtype=key_dtype, value_dtype=value_dtype
            )
            allocated_bytes[kv_dtype] = create_budgeted_layout(layout, size.kv_budget, size.mesh.model).nbytes
        variants.append(Variant(_format_label(kv_heads, current_kv_heads, heads), kv_heads, allocated_bytes))
    return variants


def list_sweep_rows(size: CacheMetrics) -> list[list[str]]:
    """The sweep table's cells, with the header as the first row."""
    variants = list_sweep_variants(size)
    rows = [[variant.label, *map(format_bytes, variant.allocated_bytes.values())] for variant in variants]
    return [["KV heads", *variants[0].allocated_bytes], *rows]


def format_sweep_table(size: CacheMetrics) -> str:
    return format_table(list_sweep_rows(size))


def plot_sweep(size: CacheMetrics) -> "Figure":
    """A bar chart of the sweep, with lines at the weights' size and at the device's remaining memory."""
    # Lazy imports: matplotlib takes longer to import than sizing takes.
    from matplotlib.ticker import EngFormatter, NullFormatter

    from jaxkv.reporting.plotting import COLORS, TEXT_COLOR, create_figure, set_title

    variants = list_sweep_variants(size)
    figure, (axes,) = create_figure()
    kv_dtypes = list(variants[0].allocated_bytes)
    bar_width = 0.8 / len(kv_dtypes)
    for index, kv_dtype in enumerate(kv_dtypes):
        positions = [group + bar_width * (index + 0.5) - 0.4 for group in range(len(variants))]
        heights = [variant.allocated_bytes[kv_dtype] for variant in variants]
        axes.bar(positions, heights, bar_width, label=kv_dtype)
    if size.weight_bytes:
        axes.axhline(size.weight_bytes, color=TEXT_COLOR, linestyle=":", label="weights")
    if (fit := size.fit) and size.mesh.device_count == 1:
        available_bytes = fit.device.usable_memory - (fit.weight_bytes or 0)
        if available_bytes > 0:
            label = f"available on {fit.device.name}"
            axes.axhline(available_bytes, color=COLORS[-1], linestyle="--", label=label)
    axes.set_xticks(
        range(len(variants)), [variant.label.replace(" ", "\n", 1) for variant in variants], fontsize="small"
    )
    axes.set(xlabel="KV heads", ylabel="Allocated cache (log scale)", yscale="log")
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    set_title(axes, format_title(size))
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def _format_label(kv_heads: int | None, current_kv_heads: int | None, heads: int | None) -> str:
    if kv_heads is None:
        return "as configured"
    kind = "MQA" if kv_heads == 1 else "MHA" if kv_heads == heads else "GQA" if heads else ""
    return f"{kv_heads} {kind}".strip() + (" (current)" if kv_heads == current_kv_heads else "")
