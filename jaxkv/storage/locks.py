"""Locks against other jaxkv processes. The operating system releases a killed process's locks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxkv.reporting.logs import logger
from jaxkv.storage.io_errors import report_io_errors

DIRECTORY_LOCK_FILE = ".jaxkv.lock"


@contextlib.contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Yield whether the lock file `path` was acquired. It is deleted on release."""
    lock = filelock.FileLock(path, thread_local=False)
    with contextlib.suppress(filelock.Timeout), report_io_errors("write to", path.parent):
        lock.acquire(blocking=blocking)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                path.unlink()  # before the release, or it could be another process's lock
            with contextlib.suppress(OSError):
                lock.release()


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Block until `directory` is unlocked. If this creates it and nothing is written, it is removed again."""
    is_new, path = not directory.exists(), directory / DIRECTORY_LOCK_FILE
    try:
        with contextlib.ExitStack() as stack:
            if not stack.enter_context(hold_lock(path, blocking=False)):
                logger.info("waiting for another process that has locked %s", directory)
                stack.enter_context(hold_lock(path))
            yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()
