"""A run's metrics as JSON Lines, one record per step, and the plot of its loss curve."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from jaxkv.storage.files import stage_directory, write_text
from jaxkv.storage.filesystem import path_exists
from jaxkv.storage.io_errors import report_io_errors

METRICS_FILE, CURVE_FILE = "metrics.jsonl", "loss.png"
_CURVE_POINTS = 50


class StepMetrics(TypedDict):
    step: int
    tokens: int  # the number of targets in the batch
    loss: float
    gradient_norm: float  # before clipping
    learning_rate: float
    val_loss: NotRequired[float]


type StepCallback = Callable[[StepMetrics], object]
type MetricsWriter = Callable[[Sequence[StepMetrics]], None]


def read_metrics(directory: Path) -> list[StepMetrics]:
    path, records = directory / METRICS_FILE, []
    for line in path.read_bytes().splitlines() if path_exists(path) else []:
        with contextlib.suppress(ValueError):  # a killed process can leave a truncated last line
            records.append(json.loads(line))
    return records


def append_metrics(directory: Path, records: Iterable[StepMetrics]) -> None:
    path = directory / METRICS_FILE
    with report_io_errors("write", path), path.open("a", encoding="utf-8") as file:
        file.write(_format_json_lines(records))


def truncate_metrics(directory: Path, step: int) -> None:
    """Delete the records after `step`, since a resumed run repeats those steps."""
    write_text(
        directory / METRICS_FILE,
        _format_json_lines(record for record in read_metrics(directory) if record["step"] <= step),
    )


def get_curve(records: Sequence[Mapping[str, object]], name: str) -> tuple[list[float], list[float]]:
    """The steps and values of one metric, averaged into at most `_CURVE_POINTS` points."""
    points = np.array([(record["step"], record[name]) for record in records if name in record])
    groups = np.array_split(points, min(len(points), _CURVE_POINTS)) if len(points) else []
    return [float(group[:, 0].mean()) for group in groups], [float(group[:, 1].mean()) for group in groups]


def plot_loss_curve(directory: Path, title: str) -> None:
    # matplotlib is slow to import.
    from jaxkv.reporting.plotting import create_figure, save_figure, set_title

    records = read_metrics(directory)
    figure, (axes,) = create_figure(size=(7, 4))
    axes.plot(*get_curve(records, "loss"), label="training")
    axes.plot(*get_curve(records, "val_loss"), "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend(frameon=False)
    set_title(axes, title)
    with stage_directory(directory, CURVE_FILE) as staging:
        save_figure(figure, staging / CURVE_FILE)


def _format_json_lines(records: Iterable[StepMetrics]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
