"""Keeps the cache directory's tokens and compiled programs under a size limit.

Trained models and unfinished conversions are never evicted, since they can take hours to recreate.
"""

import atexit
import contextlib
import functools
import os
import re
import secrets
from pathlib import Path

from jaxkv.config.units import parse_bytes
from jaxkv.storage.files import create_staging_directory, delete_abandoned_staging, get_cache_directory
from jaxkv.storage.filesystem import list_files, list_names
from jaxkv.storage.locks import hold_lock

_DEFAULT_LIMIT = "20GB"
# `JAXKV_CACHE` may hold other files, so only names that jaxkv and JAX generate are evicted.
_ENTRY_PATTERNS = {"tokens": r"[0-9a-f]{24}", "compiled": r".+-[0-9a-f]{64}-cache"}
_LEASE_DIRECTORY, _LOCK_FILE = "leases", "eviction.lock"

_leases = contextlib.ExitStack()
atexit.register(_leases.close)


@functools.cache
def lease_cache_entry(path: Path) -> None:
    """Protect an entry from eviction until this process exits, and mark it as recently used."""
    directory = get_cache_directory()
    with contextlib.suppress(OSError), hold_lock(directory / _LOCK_FILE):  # the cache may be read-only
        _leases.enter_context(hold_lock(directory / _LEASE_DIRECTORY / f"{path.name}.{secrets.token_hex(4)}"))
        os.utime(path)


def trim_cache() -> None:
    """Evict least recently used entries until the rest fit in `JAXKV_CACHE_LIMIT`.

    The most recently used tokens are kept, or a corpus over the limit would be tokenized on every resume.
    """
    limit = parse_bytes("JAXKV_CACHE_LIMIT", os.environ.get("JAXKV_CACHE_LIMIT") or _DEFAULT_LIMIT)
    directory = get_cache_directory()
    with contextlib.suppress(OSError), hold_lock(directory / _LOCK_FILE):  # the next process tries again
        delete_abandoned_staging(directory / "tokens")
        entries, kept_names = sorted(_list_entries(directory)), _list_leased_names(directory)
        kept_names.update([path.name for _, _, path in entries if path.parent.name == "tokens"][-1:])
        excess_bytes = sum(size for _, size, _ in entries) - limit
        for _, size, path in entries:
            if excess_bytes > 0 and path.name not in kept_names:
                with create_staging_directory(directory / "tokens") as staging:  # deletes it atomically
                    path.rename(staging / path.name)
                excess_bytes -= size


def _list_entries(directory: Path) -> list[tuple[float, int, Path]]:
    """Each entry's time of last use, size in bytes and path."""
    entries = []
    for kind, pattern in _ENTRY_PATTERNS.items():
        for name in filter(re.compile(pattern).fullmatch, list_names(directory / kind)):
            path = directory / kind / name
            entries.append((path.stat().st_mtime, sum(x.stat().st_size for x in list_files(path)), path))
    return entries


def _list_leased_names(directory: Path) -> set[str]:
    """The entries that a running process has leased. Other processes' leases are deleted."""
    leased_names = set()
    for name in list_names(directory / _LEASE_DIRECTORY):
        with hold_lock(directory / _LEASE_DIRECTORY / name, blocking=False) as is_expired:
            if not is_expired:
                leased_names.add(name.rpartition(".")[0])
    return leased_names
