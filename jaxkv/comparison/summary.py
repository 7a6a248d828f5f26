"""The cells of the tables that the text, HTML and LaTeX reports share."""

from jaxkv.comparison.measurements import Speed, VariantResult
from jaxkv.comparison.paired_test import Difference
from jaxkv.config.units import format_bytes


def format_metrics(variant: VariantResult) -> dict[str, str]:
    """One row of the summary table, by column heading. All of it refers to the comparison's context."""
    mismatch = f" ({variant.parameter_mismatch:+.1%})" if variant.parameter_mismatch else ""
    row = {
        "Variant": variant.name,
        "Parameters": f"{variant.parameters:,}{mismatch}",
        "Cache bytes": f"{variant.cache_bytes:,}",
    }
    if variant.val_loss is not None:
        row["Loss"] = _format_estimate(variant.val_loss, variant.val_loss_std, ".4f")
        row["Loss difference"] = _format_difference(variant.difference, ".4f")
    if variant.recall is not None:
        row["Recall"] = _format_estimate(variant.recall, variant.recall_std, ".3f")
        row["Recall difference"] = _format_difference(variant.recall_difference, ".3f")
    return row | {f"Tokens/s at batch {speed.batch:,}": _format_speed(speed) for speed in variant.speeds[:2]}


def format_projections(variant: VariantResult) -> dict[str, str]:
    """One row of the table of other contexts."""
    row = {"Variant": variant.name}
    speeds = {speed.context: speed for speed in variant.speeds}
    for projection in variant.projections:
        row[f"Cache at {projection.context:,}"] = format_bytes(projection.cache_bytes)
        row[f"Largest batch at {projection.context:,}"] = f"{projection.largest_batch:,}"
        if speed := speeds.get(projection.context):
            row[f"Tokens/s at {speed.batch:,} x {speed.context:,}"] = _format_speed(speed)
    return row


def _format_estimate(value: float, spread: float | None, format_spec: str) -> str:
    return f"{value:{format_spec}}" + (
        "" if spread is None else f" \u00b1 {spread:{format_spec.lstrip('+')}}"
    )


def _format_difference(difference: Difference | None, format_spec: str) -> str:
    return (
        _format_estimate(difference.mean, difference.margin, f"+{format_spec}") if difference else "baseline"
    )


def _format_speed(speed: Speed) -> str:
    decimals = int(speed.tokens_per_second < 100)
    return _format_estimate(speed.tokens_per_second, speed.tokens_per_second_std, f",.{decimals}f")
