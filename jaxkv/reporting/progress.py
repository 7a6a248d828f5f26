"""Progress on standard error: a live bar in a terminal or a notebook, and periodic log lines elsewhere."""

import time
from types import TracebackType

from rich import progress
from rich.console import Console

from jaxkv.reporting.logs import logger

_LOG_INTERVAL_SECONDS = 10.0


class ProgressBar:
    def __init__(self, title: str, total: int, done: int = 0, visible: bool = True) -> None:
        console = Console(stderr=True)
        is_live = console.is_terminal or console.is_jupyter
        self._should_log, self._logged_at = visible and not is_live, time.monotonic()
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=console,
            disable=not (visible and is_live),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task_id = self._display.add_task(title, total=total, completed=done, note="")

    def __enter__(self) -> "ProgressBar":
        self._display.start()
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        if not self._display.disable:
            self._display.stop()

    def update(self, done: int, note: str) -> None:
        self._display.update(self._task_id, completed=done, note=note)
        if self._should_log and time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at, task = time.monotonic(), self._display.tasks[0]
            remaining = "" if task.time_remaining is None else f"  {task.time_remaining:,.0f} s left"
            logger.info(f"{task.description} {done}/{task.total}  {note}{remaining}")
