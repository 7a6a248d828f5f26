"""The sizer's report, as labeled rows for the terminal and the web UI, and as JSON."""

import dataclasses

from jaxkv.config.cache_layout import LayerShape
from jaxkv.config.dtypes import BITS
from jaxkv.config.units import format_bytes, format_count
from jaxkv.config.validation import Table
from jaxkv.reporting.tables import format_table
from jaxkv.sizer.devices import get_memory_fraction
from jaxkv.sizer.fit import MAX_BATCH, MAX_CONTEXT, Fit, format_batch_shape
from jaxkv.sizer.metrics import CacheMetrics
from jaxkv.sizer.paging import PagingComparison
from jaxkv.sizer.shape import IndexKeyShape

type ReportRow = tuple[str, str]  # a label and its text; a row with an empty label continues the previous one

_SIZE_KEYS = (
    "kv_bytes",
    "state_bytes",
    "allocated_bytes",
    "bytes_per_token",
    "weight_bytes",
    "kv_values",
    "device_bytes",
    "parameters",
    "score_bytes",
    "crossover_context",
    "kv_dtype",
    "kv_budget",
    "prefill_bytes",
    "dtype",
)
_FIT_KEYS = ("fits", "needed_bytes", "longest_context", "largest_batch", "tokens_per_second")


def format_text_report(size: CacheMetrics) -> str:
    table = format_table(list_report_rows(size), left_aligned_columns=2)
    sections = f"{format_title(size)} in {size.kv_dtype}", table, "\n".join(list_notes(size))
    return "\n\n".join(filter(None, sections))


def create_json_report(size: CacheMetrics) -> Table:
    report = {key: getattr(size, key) for key in _SIZE_KEYS}
    report |= {"batch": size.layout.batch, "context": size.layout.context}
    report["max_context"] = size.shape.max_context
    if fit := size.fit:
        report |= {"device": fit.device.name, "memory_bytes": fit.device.memory}
        report["usable_bytes"] = fit.device.usable_memory
        report |= {key: getattr(fit, key) for key in _FIT_KEYS}
    if paging := size.paging:
        report |= dataclasses.asdict(paging)
        report |= {key: getattr(paging, key) for key in ("inline_wasted_bytes", "paged_wasted_bytes")}
    return report | {"notes": list_notes(size)}


def format_title(size: CacheMetrics) -> str:
    return f"{size.shape.name}: {format_batch_shape(size.layout.batch, size.layout.context)}"


def list_report_rows(size: CacheMetrics) -> list[ReportRow]:
    rows = [
        ("KV cache", f"{_format_with_binary_unit(size.kv_bytes)}, {format_count(size.kv_values, 'value')}")
    ]
    for index, (cache, layer_count) in enumerate(size.layer_counts.items()):
        rows.append(("", f"{'+' if index else '='} {_format_formula(size, cache, layer_count)}"))
    suffix = ", until a sliding window is full" if any(cache.window for cache in size.layer_counts) else ""
    suffix = ", until the budget is full" if size.layout.is_budgeted else suffix
    rows.append(("Per token", _format_exact_bytes(size.bytes_per_token) + suffix))
    if size.state_bytes:
        rows += _list_state_rows(size)
    allocated = _format_exact_bytes(size.allocated_bytes)
    positions = ", the slots' positions" if size.layout.is_budgeted else ""
    state = "the state, " if size.state_bytes else ""
    rows.append(
        ("Allocated", f"{allocated}, including {state}any scales{positions} and the sequence lengths")
    )
    if size.prefill_bytes:
        prefill_bytes = _format_exact_bytes(size.prefill_bytes)
        rows.append(("During prefill", f"{prefill_bytes} more, for the one prompt that is being compressed"))
    if size.mesh.device_count > 1:
        per_device = _format_exact_bytes(size.device_bytes)
        rows.append(("Per device", f"{per_device} on each of {size.mesh.device_count} ({size.mesh})"))
    if size.paging:
        rows += _list_paging_rows(size.paging)
    rows += _list_weight_rows(size)
    if size.score_bytes:
        scores = format_bytes(size.score_bytes)
        rows.append(("Prefill scores", f"{scores} for one layer, if not chunked or fused"))
    return rows + (_list_fit_rows(size.fit) if size.fit else [])


def list_notes(size: CacheMetrics) -> list[str]:
    """The assumptions and limits that qualify the report."""
    notes, max_context = list(size.shape.notes), size.shape.max_context
    if max_context and size.layout.context > max_context:
        notes.append(f"The context exceeds the model's maximum of {format_count(max_context, 'token')}.")
    elif max_context and size.fit and size.fit.longest_context > max_context:
        notes.append(f"The model's maximum context is {format_count(max_context, 'token')}.")
    if (config := size.shape.config) and config.kv_share:
        notes.append(f"Each group of {config.kv_share} layers shares one cache, which counts as one layer.")
    if size.layout.is_budgeted:
        notes.append("Slots are the mean per head. Calibration divides them unequally, with the same total.")
    elif size.shape.has_latents and size.mesh.model > 1:
        notes.append("The latent is shared by all heads, so it is replicated along the model axis.")
    elif any(cache.kv_heads % size.mesh.model for cache in size.layer_counts):
        notes.append("The model axis does not divide the KV heads, so they are replicated across devices.")
    if size.device:
        notes.append("The fit is an estimate: it counts the weights and the cache, but no activations.")
        if size.device.has_memory_fraction:
            notes.append(
                f"JAX uses {get_memory_fraction():.0%} of the GPU's {format_bytes(size.device.memory)}; "
                "XLA_CLIENT_MEM_FRACTION sets that fraction."
            )
    return notes


def _format_formula(size: CacheMetrics, cache: LayerShape, layer_count: int) -> str:
    """The product that gives the bytes of `layer_count` layers of shape `cache`."""
    layout = size.layout
    key_bytes, value_bytes = BITS[layout.key_dtype] / 8, BITS[layout.value_dtype] / 8
    heads = format_count(cache.kv_heads, "KV head")
    if isinstance(cache, IndexKeyShape) or (size.shape.has_latents and not cache.value_dim):
        kind = "index" if isinstance(cache, IndexKeyShape) else "latent"
        slot = f"{cache.key_dim:,} {kind} channels x {key_bytes:g} B"
    elif not cache.value_dim:
        slot = f"{heads} x {cache.key_dim:,} channels (K tied to V) x {key_bytes:g} B"
    elif (cache.key_dim, key_bytes) == (cache.value_dim, value_bytes):
        slot = f"{heads} x {cache.key_dim:,} channels x 2 (K, V) x {key_bytes:g} B"
    else:
        slot = (
            f"{heads} x (K {cache.key_dim:,} x {key_bytes:g} B + V {cache.value_dim:,} x {value_bytes:g} B)"
        )
    factors = (
        format_count(layout.batch, "sequence"),
        format_count(layer_count, "sliding-window layer" if cache.window else "layer"),
        format_count(cache.count_slots(layout.context), "slot"),
        slot,
    )
    return " x ".join(factors)


def _list_state_rows(size: CacheMetrics) -> list[ReportRow]:
    states = size.shape.states
    state, conv = (
        " x ".join(f"{x:,}" for x in shape) for shape in (states[0].state_shape, states[0].conv_shape)
    )
    counts = f"{format_count(size.layout.batch, 'sequence')} x {format_count(len(states), 'layer')}"
    return [
        ("Recurrent state", f"{_format_exact_bytes(size.state_bytes)}, at any context"),
        ("", f"= {counts} x ({state} + {conv} for the convolution) x 4 B"),
    ]


def _list_paging_rows(paging: PagingComparison) -> list[ReportRow]:
    pool = f"{format_count(paging.pages, 'page')} of {paging.page_size:,}"
    return [
        ("Used", f"{_format_exact_bytes(paging.used_bytes)} by these lengths"),
        ("Contiguous", _format_waste(paging.inline_bytes, paging.inline_wasted_bytes)),
        ("Paged", f"{_format_waste(paging.paged_bytes, paging.paged_wasted_bytes)}, in {pool}"),
    ]


def _list_weight_rows(size: CacheMetrics) -> list[ReportRow]:
    if size.weight_bytes is None:
        return [("Weights", "unknown; give parameters or weight_bytes to count them")]
    weights = _format_with_binary_unit(size.weight_bytes)
    if size.parameters:
        weights += f", {format_count(size.parameters, 'parameter')}"
    crossover = "the cache never exceeds them"
    if context := size.crossover_context:
        crossover = f"the cache exceeds them at {format_count(context, 'token')} per sequence"
    return [("Weights", weights), ("", crossover)]


def _list_fit_rows(fit: Fit) -> list[ReportRow]:
    status = {True: "fits", False: "does not fit", None: "the cache alone fits"}[fit.fits]
    usage = f"{format_bytes(fit.needed_bytes)} of {format_bytes(fit.device.usable_memory)}"
    rows = [("Device", f"{fit.device.name}: {status}, {usage}")]
    if (fit.weight_bytes or 0) > fit.device.usable_memory:
        return [*rows, ("", "the weights alone are too large: try int8 weights, or a mesh with a model axis")]
    if fit.device.platform == "tpu":
        rows.append(("", f"the cache takes an estimated {format_bytes(fit.cache_bytes)} with tile padding"))
    suffix = ", for the cache alone" if fit.weight_bytes is None else ""
    longest_context = _format_maximum(fit.longest_context, "token", MAX_CONTEXT)
    rows.append(("Longest context", f"{longest_context}, at {format_count(fit.batch, 'sequence')}{suffix}"))
    largest_batch = _format_maximum(fit.largest_batch, "sequence", MAX_BATCH)
    rows.append(("Largest batch", f"{largest_batch}, at {format_count(fit.context, 'token')}{suffix}"))
    if fit.tokens_per_second and fit.device.bandwidth and fit.fits:
        bandwidth = f"reading the weights and the full cache at {format_bytes(fit.device.bandwidth)}/s"
        rows.append(("Roofline", f"an estimated {fit.tokens_per_second:,.0f} tokens/s, {bandwidth}"))
    return rows


def _format_waste(allocated_bytes: int, wasted_bytes: int) -> str:
    fraction = wasted_bytes / allocated_bytes
    return f"{format_bytes(allocated_bytes)} allocated, {format_bytes(wasted_bytes)} wasted ({fraction:.0%})"


def _format_maximum(count: int, noun: str, unbounded_count: int) -> str:
    return {0: "none", unbounded_count: "any"}.get(count) or format_count(count, noun)


def _format_exact_bytes(byte_count: int) -> str:
    return format_count(byte_count, "byte") + (f" ({format_bytes(byte_count)})" if byte_count >= 1000 else "")


def _format_with_binary_unit(byte_count: int) -> str:
    rounded = f" ({format_bytes(byte_count)}, {format_bytes(byte_count, binary=True)})"
    return format_count(byte_count, "byte") + (rounded if byte_count >= 1024 else "")
