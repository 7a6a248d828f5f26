"""Keeps a finished call's cache buffers, so that the next call with the same layout allocates nothing."""

import collections
import contextlib

from jaxkv.cache import KVCache, allocate
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_local_device

# A larger idle cache could take the memory that training or another model needs.
_MAX_IDLE_MEMORY_FRACTION = 1 / 16


class CachePool:
    """Holds at most one idle cache. Its contents are not reused, so no result depends on earlier calls."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle: collections.deque[KVCache] = collections.deque(maxlen=1)  # a deque is thread-safe

    def acquire(self, layout: CacheLayout) -> KVCache:
        """A cache that the caller owns until `release`. An idle cache of another layout is freed first."""
        with contextlib.suppress(IndexError):
            cache = self._idle.pop()
            if cache.layout == layout:
                return cache
            del cache
        return allocate(layout, self._backend)

    def release(self, cache: KVCache) -> None:
        if cache.layout.nbytes <= _MAX_IDLE_MEMORY_FRACTION * get_local_device().memory:
            self._idle.append(cache)
