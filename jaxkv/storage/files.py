"""Atomic writes to an output directory, and recovery from interrupted ones.

Every write goes to a staging directory on the destination's file system, is flushed, and is then renamed. A
staging directory whose lock is free belongs to a killed process, and the next write beside it deletes it.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from jaxkv.errors import JaxkvError
from jaxkv.storage.filesystem import delete_path, flush_directory, flush_files, list_names, path_exists
from jaxkv.storage.io_errors import report_io_errors
from jaxkv.storage.locks import DIRECTORY_LOCK_FILE, hold_lock, lock_directory

_STAGING_PREFIX, _LOCK_SUFFIX = ".writing-", ".lock"
_LEGACY_STAGING_SUFFIX = ".partial"  # earlier releases staged a file as NAME.partial
_JOURNAL_FILE = ".journal"  # the names that a staging directory is adding to its parent, one per line
# File managers and Jupyter create these in any directory that they display.
_IGNORED_NAMES = (DIRECTORY_LOCK_FILE, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints")


def get_cache_directory() -> Path:
    """The directory for what jaxkv can recreate: compiled programs, kernel checks, tokens and demo models."""
    return Path(os.environ.get("JAXKV_CACHE") or platformdirs.user_cache_dir("jaxkv"))


@contextlib.contextmanager
def create_staging_directory(parent: Path, delete: Callable[[Path], None] = shutil.rmtree) -> Iterator[Path]:
    """A temporary directory in `parent`. On exit, `delete` removes it with whatever is still in it."""
    delete_abandoned_staging(parent)
    name = _STAGING_PREFIX + secrets.token_hex(4)
    with hold_lock(parent / (name + _LOCK_SUFFIX)):
        staging = parent / name
        staging.mkdir()
        try:
            yield staging
        finally:
            with contextlib.suppress(OSError):  # the next write deletes what remains
                _roll_back(staging)
                delete(staging)


@contextlib.contextmanager
def stage_directory(directory: Path, marker_name: str) -> Iterator[Path]:
    """Yield a staging directory, and move its files into `directory` unless the block raises.

    The file `marker_name` moves last, so its presence marks a complete write. If it never moves, the other
    new files are deleted again.
    """
    with report_io_errors("write to", directory), create_staging_directory(directory, delete_path) as staging:
        yield staging
        _commit(staging, marker_name)


def write_text(path: Path, text: str) -> None:
    """Create or replace a UTF-8 file atomically."""
    with stage_directory(path.parent, path.name) as staging:
        (staging / path.name).write_text(text, encoding="utf-8", newline="")


def delete_abandoned_staging(parent: Path) -> None:
    """Undo the writes to `parent` that a killed process left unfinished."""
    for name in {x.removesuffix(_LOCK_SUFFIX) for x in list_names(parent) if x.startswith(_STAGING_PREFIX)}:
        with (
            contextlib.suppress(PermissionError),  # it belongs to another user
            hold_lock(parent / (name + _LOCK_SUFFIX), blocking=False) as is_abandoned,
        ):
            if is_abandoned:
                _roll_back(parent / name)
                delete_path(parent / name)


def require_empty_directory(directory: Path, marker_name: str | None = None) -> None:
    """Reject an output directory that has contents, apart from what an interrupted write left behind.

    Args:
        marker_name: The first file that the caller writes.
    """
    ignored = (*_IGNORED_NAMES, f"{marker_name}{_LEGACY_STAGING_SUFFIX}")
    with report_io_errors("open", directory):
        delete_abandoned_staging(directory)
        try:
            is_empty = all(x in ignored or x.startswith(_STAGING_PREFIX) for x in os.listdir(directory))
        except (FileNotFoundError, NotADirectoryError):
            if path_exists(directory):
                raise JaxkvError(f"{directory} is a file: choose a new or empty output directory") from None
            return
    if not is_empty:
        raise JaxkvError(f"the output directory {directory} is not empty: choose a new or empty one")


@contextlib.contextmanager
def reserve_empty_directory(directory: Path) -> Iterator[None]:
    """Lock an output directory that must be new or empty."""
    require_empty_directory(directory)
    with lock_directory(directory):
        require_empty_directory(directory)  # the lock's previous holder may have written to it
        yield


def _commit(staging: Path, marker_name: str) -> None:
    directory, names = staging.parent, [name for name in list_names(staging) if name != marker_name]
    if names:
        new_names = set(names).difference(list_names(directory))
        (staging / _JOURNAL_FILE).write_text("\n".join(new_names), encoding="utf-8")
    flush_files(staging)
    for name in names:
        if name.endswith(".safetensors"):  # safetensors creates files with mode 0600
            shutil.copymode(staging / marker_name, staging / name)
        if (staging / name).is_dir():  # `os.replace` cannot replace a directory that has contents
            delete_path(directory / name)
        os.replace(staging / name, directory / name)
    if names:
        flush_directory(directory)
    os.replace(staging / marker_name, directory / marker_name)
    with contextlib.suppress(OSError):  # the write is complete, so a retry would be rejected
        flush_directory(directory)


def _roll_back(staging: Path) -> None:
    """Delete the files that an incomplete commit added. After a complete one, only the journal remains."""
    names = list_names(staging)
    if _JOURNAL_FILE in names and len(names) > 1:
        added_names = (staging / _JOURNAL_FILE).read_text(encoding="utf-8", errors="replace").splitlines()
        for name in set(added_names).difference(names).intersection(list_names(staging.parent)):
            delete_path(staging.parent / name)
        (staging / _JOURNAL_FILE).unlink()
