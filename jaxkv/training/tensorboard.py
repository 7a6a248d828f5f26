"""A run's metrics as TensorBoard scalars, written with the optional tensorboardX."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxkv.errors import JaxkvError
from jaxkv.storage.filesystem import delete_path, list_names
from jaxkv.training.metrics import MetricsWriter, StepMetrics, read_metrics

TENSORBOARD_DIRECTORY = "tensorboard"
_FILE_PREFIX = "events"


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise JaxkvError("TensorBoard logs need tensorboardX: install jaxkv's tensorboard extra")


@contextlib.contextmanager
def open_tensorboard(run_directory: Path) -> Iterator[MetricsWriter]:
    """Replace the run's event files with one that has its metrics so far, so that no step appears twice."""
    # `SummaryWriter` writes in a background thread, whose I/O errors would not reach the caller.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import scalar

    def write_events(records: Sequence[StepMetrics]) -> None:
        for record in records:
            for name, value in record.items():
                if name != "step":
                    summary = scalar(name, value)
                    writer.write_event(Event(wall_time=time.time(), step=record["step"], summary=summary))
        writer.flush()

    directory = run_directory.resolve() / TENSORBOARD_DIRECTORY
    directory.mkdir(exist_ok=True)
    for name in list_names(directory):
        if name.startswith(_FILE_PREFIX):
            delete_path(directory / name)
    with contextlib.closing(EventsWriter(str(directory / _FILE_PREFIX))) as writer:
        write_events(read_metrics(run_directory))
        yield write_events
