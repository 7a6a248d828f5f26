"""The plots of a comparison. A variant has the same color and marker in each."""

import functools
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jaxkv.comparison.measurements import VariantResult
from jaxkv.comparison.results import Comparison
from jaxkv.config.units import format_bytes
from jaxkv.reporting.plotting import COLORS, TEXT_COLOR, create_figure, set_title

type _Panel = Callable[[Axes, Comparison], None]

_PANEL_WIDTH, _PANEL_HEIGHT, _MIN_WIDTH = 4.4, 3.2, 6  # in inches
_MAX_LEGEND_COLUMNS, _MAX_LABEL_WIDTH = 6, 40
_MIN_SIZE_RATIO = 1.15  # points whose bytes are all closer than this would hide each other
_DODGE_FRACTION = 0.035  # of the x axis: the distance between variants of equal bytes
_COUNT_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 10 else f"{value:g}")


def plot_pareto_fronts(comparison: Comparison) -> Figure:
    """Loss against cache bytes, and recall if it was measured."""
    return _plot_panels(comparison, _list_pareto_panels(comparison))


def plot_comparison(comparison: Comparison) -> Figure:
    """The Pareto fronts, speed against context, and the training curves, if measured."""
    first, panels = comparison.variants[0], _list_pareto_panels(comparison) or [_plot_cache_sizes]
    panels += [_plot_speed_against_context] if first.speeds else []
    panels += [_plot_training_curves] if first.curves else []
    return _plot_panels(comparison, panels)


def _list_pareto_panels(comparison: Comparison) -> list[_Panel]:
    return [functools.partial(_plot_pareto_front, metric=metric) for metric in comparison.pareto_fronts]


def _plot_panels(comparison: Comparison, panels: Sequence[_Panel]) -> Figure:
    row_count = 2 if len(panels) == 4 else 1
    column_count = len(panels) // row_count
    figure, all_axes = create_figure(
        column_count, (max(_MIN_WIDTH, _PANEL_WIDTH * column_count), _PANEL_HEIGHT * row_count), row_count
    )
    for plot_panel, axes in zip(panels, all_axes, strict=True):
        plot_panel(axes, comparison)
    _add_legend(figure, comparison)
    return figure


def _add_legend(figure: Figure, comparison: Comparison) -> None:
    """Below the panels, in as many columns as fit. The figure grows by the legend's height."""
    handles = [
        Line2D([], [], ls="", ms=7, color=color, marker=marker)
        for _, color, marker in _assign_styles(comparison)
    ]
    # Dollar signs would start mathtext.
    labels = [textwrap.fill(x.name, _MAX_LABEL_WIDTH).replace("$", r"\$") for x in comparison.variants]
    for column_count in range(min(len(labels), _MAX_LEGEND_COLUMNS), 0, -1):
        figure.legends.clear()
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
        if (extent := legend.get_window_extent()).width <= figure.bbox.width:
            break
    figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def _plot_pareto_front(axes: Axes, comparison: Comparison, metric: str) -> None:
    """Each variant's mean, and each of its seeds. Variants of equal bytes are drawn side by side."""
    sizes = [variant.cache_bytes for variant in comparison.variants]
    is_equal, points = max(sizes) < _MIN_SIZE_RATIO * min(sizes), {}
    positions = range(len(sizes)) if is_equal else _dodge_equal_sizes(sizes)
    for x, (variant, color, marker) in zip(positions, _assign_styles(comparison), strict=True):
        values = variant.losses if metric == "loss" else variant.recalls
        points[variant.name] = x, np.mean(values)
        axes.plot(*points[variant.name], ls="", ms=7, color=color, marker=marker, zorder=3)
        if variant.val_loss_std is not None:
            axes.plot([x] * len(values), values, "_-", color=color, lw=0.8, ms=9)
    front = np.array([points[name] for name in comparison.pareto_fronts[metric]]).T
    axes.plot(*front, ls="" if is_equal else "--", drawstyle="steps-post", color=TEXT_COLOR, lw=0.8)
    axes.plot(*front, "o", ms=14, mfc="none", mec=TEXT_COLOR, mew=0.6)
    label = f"cache at {comparison.context:,} tokens"
    if is_equal:
        size_range = " to ".join(dict.fromkeys(map(format_bytes, (min(sizes), max(sizes)))))
        axes.set(xticks=[], xlabel=f"{label}: {size_range}")
    else:
        _set_log_ticks(
            axes, np.geomspace(min(sizes), max(sizes), min(len(set(sizes)), 4)).tolist(), format_bytes
        )
        axes.set_xlabel(label + ", equal sizes side by side" * (len(set(sizes)) < len(sizes)))
    axes.set_ylabel(f"loss ({comparison.setup.loss_unit})" if metric == "loss" else "accuracy")
    axes.margins(0.1)
    if metric == "recall":
        axes.set_ylim(-0.07, 1.07)
    set_title(axes, f"{metric.capitalize()}, with the Pareto front circled")


def _dodge_equal_sizes(sizes: list[int]) -> list[float]:
    """Positions on a logarithmic axis. The variants of one size are centered on it."""
    ratio = (max(sizes) / min(sizes)) ** min(_DODGE_FRACTION, 0.5 / len(sizes))
    return [x * ratio ** (sizes[:index].count(x) - (sizes.count(x) - 1) / 2) for index, x in enumerate(sizes)]


def _plot_cache_sizes(axes: Axes, comparison: Comparison) -> None:
    for index, (variant, color, marker) in enumerate(_assign_styles(comparison)):
        axes.plot([0, variant.cache_bytes], [-index] * 2, color=color, marker=marker, ms=7, markevery=[1])
        label, point = format_bytes(variant.cache_bytes), (variant.cache_bytes, -index)
        axes.annotate(label, point, (8, 0), textcoords="offset points", va="center")
    largest_size = max(variant.cache_bytes for variant in comparison.variants)
    axes.set(xticks=[], yticks=[], xlim=(0, 1.25 * largest_size), ylim=(0.4 - len(comparison.variants), 0.6))
    set_title(axes, f"Cache per sequence of {comparison.context:,} tokens")


def _plot_speed_against_context(axes: Axes, comparison: Comparison) -> None:
    for variant, color, marker in _assign_styles(comparison):
        speeds = sorted(variant.speeds[1:], key=lambda speed: speed.context)  # those at the large batch
        contexts = [speed.context for speed in speeds]
        medians, spreads = zip(*((x.tokens_per_second, x.tokens_per_second_std) for x in speeds), strict=True)
        axes.errorbar(contexts, medians, spreads, color=color, marker=marker, elinewidth=0.8)
    projected = {x.context for x in variant.projections} if variant.losses else set()
    _set_log_ticks(axes, contexts, lambda context: f"{context:,}" + "\n(projection)" * (context in projected))
    axes.margins(x=0.12)
    axes.set(yscale="log", xlabel="context length (tokens)", ylabel="tokens per second")
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=_COUNT_FORMATTER,
        minor_formatter=NullFormatter(),
    )
    set_title(axes, f"Decode speed at batch {speeds[0].batch:,}")


def _plot_training_curves(axes: Axes, comparison: Comparison) -> None:
    for variant, color, marker in _assign_styles(comparison):
        axes.plot(*_average_curves(variant, "loss"), color=color, lw=0.7, alpha=0.5)
        axes.plot(*_average_curves(variant, "val_loss"), color=color, marker=marker, ms=3)
    # Clip the high losses of the first steps, which would compress the rest of the y axis.
    val_losses = [loss for variant in comparison.variants for loss in variant.curves[0]["val_loss"][1]]
    if len(val_losses) > len(comparison.variants):
        axes.set_ylim(top=max(val_losses) + 0.1 * (max(val_losses) - min(val_losses)))
    axes.set(xlabel="step", ylabel=f"loss ({comparison.setup.loss_unit})")
    set_title(axes, "Validation and training (thin), mean of seeds")


def _average_curves(variant: VariantResult, metric: str) -> np.ndarray:
    """Steps and values of `metric`, averaged over the seeds that logged the same steps as the first."""
    steps = variant.curves[0][metric][0]
    return np.mean([curves[metric] for curves in variant.curves if curves[metric][0] == steps], 0)


def _assign_styles(comparison: Comparison) -> Iterator[tuple[VariantResult, str, str]]:
    """Each variant with its color and marker."""
    return zip(comparison.variants, itertools.cycle(COLORS), itertools.cycle("os^DvPX"))


def _set_log_ticks(axes: Axes, ticks: Sequence[float], format_tick: Callable[[float], str]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [format_tick(tick) for tick in ticks])
    axes.set_xticks([], minor=True)
