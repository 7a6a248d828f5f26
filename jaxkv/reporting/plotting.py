"""The shared plot style. Figures are created without pyplot, so they need no display."""

import os

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxkv.config.sources import expand_path
from jaxkv.errors import create_unknown_name_error

# Okabe and Ito's palette, which is color-blind safe.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
TEXT_COLOR = "#444444"


def create_figure(
    columns: int = 1, size: tuple[float, float] = (8, 4), rows: int = 1
) -> tuple[Figure, list[Axes]]:
    """A figure of `size` inches, with a grid of subplots in row-major order."""
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    subplots = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in subplots:
        axes.set_prop_cycle(color=COLORS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e5e5e5")
        axes.set_axisbelow(True)
    return figure, subplots


def set_title(axes: Axes, title: str) -> None:
    """Set a literal title. matplotlib would parse dollar signs in a model's name as mathtext."""
    axes.set_title(title, loc="left", fontsize="medium", parse_math=False)


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that the file extension selects."""
    path, extensions = expand_path(path), (".png", ".svg", ".pdf", ".jpg")
    if path.suffix.lower() not in extensions:
        raise create_unknown_name_error("image extension", path.suffix, extensions)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: publishers reject the default, Type 3
        figure.savefig(path)
