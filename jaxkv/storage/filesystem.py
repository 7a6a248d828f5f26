"""Listing, flushing and deleting files. Unlike `Path.glob` and `Path.is_file`, these hide no I/O error."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path


def list_names(directory: Path) -> list[str]:
    """The sorted names in `directory`, or none if it does not exist."""
    try:
        return sorted(os.listdir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return []


def path_exists(path: Path) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def list_files(path: Path) -> list[Path]:
    """The regular files under `path`, or `path` itself. Symbolic links are not followed."""
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        return [file for name in list_names(path) for file in list_files(path / name)]
    return [path] if stat.S_ISREG(mode) else []


def flush_files(path: Path) -> None:
    """`fsync` each file under `path`, which also reports a write that failed after its `close`."""
    for file_path in list_files(path):
        with file_path.open("rb+", buffering=0) as file:
            os.fsync(file.fileno())


def flush_directory(directory: Path) -> None:
    """Make earlier renames into `directory` durable, where the file system supports that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def delete_path(path: Path) -> None:
    """Delete a file or a directory tree that no process has memory-mapped.

    Files are truncated first, since Google Drive moves a deleted file to its Trash, where it still counts
    toward the quota. A file with another hard link keeps its contents.
    """
    with contextlib.suppress(FileNotFoundError):
        for file_path in list_files(path):
            if os.stat(file_path).st_nlink <= 1:
                with contextlib.suppress(PermissionError):  # a read-only file can still be deleted
                    os.truncate(file_path, 0)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()
