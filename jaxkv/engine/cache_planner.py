"""Sizes a cache for a set of requests and the device's memory, or raises before anything is allocated."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxkv.config.cache_layout import CacheLayout, count_pages
from jaxkv.config.load_options import LoadOptions
from jaxkv.config.mesh import MeshShape
from jaxkv.config.units import format_bytes
from jaxkv.errors import JaxkvError
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.buckets import get_fine_bucket, get_tight_bucket
from jaxkv.runtime.devices import get_local_device, get_platform
from jaxkv.sizer.fit import compute_fit, count_required_bytes, find_largest

_MIN_CAPACITY = 256
_LARGE_BATCH_SIZE, _MIN_LARGE_BATCH_CAPACITY = 8, 64  # on a CPU
_DEFAULT_MAX_BATCH = {"cpu": 32, "gpu": 128, "tpu": 128}  # throughput gains little beyond these
# When the options leave the cache's size open, this fraction of the memory is reserved for activations.
_ACTIVATION_MEMORY_FRACTION = 0.15


def plan_cache(
    create_layout: Callable[[int, int], CacheLayout],
    max_lengths: Sequence[int],
    options: LoadOptions,
    max_context: int,
    weight_bytes: int,
    max_prompt_length: int,
) -> CacheLayout:
    """The layout for requests of these `max_lengths`. `create_layout` takes a batch size and a capacity."""
    device, mesh = get_local_device(), options.mesh_shape
    available_bytes = int(device.memory * (1 - _ACTIVATION_MEMORY_FRACTION)) - weight_bytes // mesh.model
    batch_size = _get_batch_size(len(max_lengths), options)
    capacity = get_tight_bucket(max(max_lengths), _MIN_CAPACITY)
    # A CPU reads a well-filled cache whole, so empty slots cost it more than further compilations do.
    is_cpu = Backend().is_cpu
    if is_cpu and not options.page_size:
        minimum = _MIN_CAPACITY if batch_size < _LARGE_BATCH_SIZE else _MIN_LARGE_BATCH_CAPACITY
        capacity = get_fine_bucket(max(max_lengths), minimum)
    capacity = min(options.context or capacity, max_context)

    def create_candidate(batch_size: int, capacity: int, page_count: int = 0) -> CacheLayout:
        layout = create_layout(mesh.pad_batch_size(batch_size), capacity)
        return dataclasses.replace(layout, page_size=options.page_size, pages=page_count)

    def count_bytes(batch_size: int, capacity: int, page_count: int = 0) -> int:
        return count_required_bytes(
            create_candidate(batch_size, capacity, page_count), mesh, device, prompt_capacity
        )

    page_count, prompt_capacity = options.pages or 0, get_prompt_capacity(max_prompt_length)
    if not options.page_size:
        if not options.context and count_bytes(1, capacity) > available_bytes:
            capacity = max(max_lengths)
        if not options.max_batch and count_bytes(batch_size, capacity) > available_bytes:
            batch_size = max(1, find_largest(lambda n: count_bytes(n, capacity), available_bytes, batch_size))
    elif not page_count:
        page_counts = sorted(count_pages(length, options.page_size) for length in max_lengths)
        max_pages = (get_fine_bucket if is_cpu else get_tight_bucket)(
            sum(page_counts[-batch_size:]), count_pages(_MIN_CAPACITY, options.page_size)
        )
        page_count = find_largest(lambda n: count_bytes(batch_size, capacity, n), available_bytes, max_pages)
        page_count = max(page_count, page_counts[-1])
    layout = create_candidate(batch_size, capacity, page_count)
    check_cache_fits(layout, mesh, weight_bytes, prompt_capacity)
    return layout


def get_prompt_capacity(length: int) -> int:
    """The capacity of the full cache in which a prompt is compressed under a `kv_budget`."""
    return get_tight_bucket(length, _MIN_CAPACITY)


def plan_uncached_shape(max_lengths: Sequence[int], options: LoadOptions, max_length: int) -> tuple[int, int]:
    """The batch size and the sequence length for these requests, when no cache is allocated."""
    batch_size = options.mesh_shape.pad_batch_size(_get_batch_size(len(max_lengths), options))
    return batch_size, min(get_fine_bucket(max(max_lengths), _MIN_CAPACITY), max_length)


def _get_batch_size(request_count: int, options: LoadOptions) -> int:
    return min(get_tight_bucket(request_count), options.max_batch or _DEFAULT_MAX_BATCH[get_platform()])


def check_cache_fits(
    layout: CacheLayout, mesh: MeshShape, weight_bytes: int, prompt_capacity: int = 0
) -> None:
    device = get_local_device()
    required_bytes = count_required_bytes(layout, mesh, device, prompt_capacity) + weight_bytes // mesh.model
    # `compute_fit` searches for sizes that would fit, which is too slow to run on every call.
    if (
        required_bytes > device.memory // 2
        and not (fit := compute_fit(layout, device, mesh, weight_bytes, 0, prompt_capacity)).fits
    ):
        if layout.page_size:
            raise JaxkvError(
                f"out of memory: {layout.pages:,} pages and the weights take "
                f"{format_bytes(fit.needed_bytes)}, and the device has {format_bytes(device.memory)}"
            )
        raise JaxkvError(f"out of memory: {fit}")


def check_weights_fit(weight_bytes: int, mesh: MeshShape) -> None:
    device = get_local_device()
    if (required_bytes := weight_bytes // mesh.model) > device.memory:
        raise JaxkvError(
            f"out of memory: the weights take {format_bytes(required_bytes)} and the device has "
            f'{format_bytes(device.memory)}; try a 16-bit dtype, weights="int8", or a mesh with a model axis'
        )
