"""Defers SIGINT and SIGTERM until a checkpoint has been saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

type _Handler = Callable[[int, FrameType | None], object] | int | None


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Append the first SIGINT or SIGTERM to the yielded list, and raise it on exit. A second is immediate."""
    received: list[int] = []
    previous_handlers: dict[int, _Handler] = {}

    def restore_handlers() -> None:
        while previous_handlers:
            signal.signal(*previous_handlers.popitem())

    def record_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore_handlers()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous_handlers[number] = signal.signal(number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
    if received:
        signal.raise_signal(received[0])
