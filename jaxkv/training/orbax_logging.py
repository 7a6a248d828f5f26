"""Hides the tracebacks that Orbax's background work prints after an error that Orbax has already raised."""

import functools
import logging
import os
import sys
from types import TracebackType


@functools.cache
def hide_orbax_tracebacks() -> None:
    """A failed save or restore abandons its threads and coroutines, and each of them then fails too."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(arguments: "sys.UnraisableHookArgs") -> None:
        stack = arguments.exc_traceback
        # TensorStore raises this when it completes a future whose event loop has closed.
        is_closed_loop = stack is not None and stack.tb_frame.f_code.co_name == "call_soon_threadsafe"
        if not (is_closed_loop or _starts_in_orbax(stack)):
            previous_hook(arguments)

    sys.unraisablehook = handle_unraisable
    logging.getLogger("absl").addFilter(lambda x: not (x.exc_info and _starts_in_orbax(x.exc_info[2])))
    # asyncio reports an abandoned task with the path of its coroutine's source file.
    logging.getLogger("asyncio").addFilter(lambda x: f"{os.sep}orbax{os.sep}" not in x.getMessage())


def _starts_in_orbax(stack: TracebackType | None) -> bool:
    return stack is not None and stack.tb_frame.f_globals.get("__name__", "").startswith("orbax.")
