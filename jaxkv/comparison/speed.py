"""Measures a variant's decoding throughput."""

import functools
import statistics
from collections.abc import Sequence

from jaxkv.benchmarking.timing import measure_decode_speeds
from jaxkv.comparison.measurements import Speed
from jaxkv.comparison.variants import Variant
from jaxkv.config.units import format_bytes
from jaxkv.errors import JaxkvError
from jaxkv.loading import random_model
from jaxkv.reporting.logs import logger
from jaxkv.runtime.devices import get_local_device

_DEFAULT_BATCH_SIZE = 32
_MIN_CONTEXT = 4  # a prompt and two steps
_SMALL_MODEL_PARAMETERS = 10**7  # a smaller model needs more steps to amortize the dispatch overhead


def choose_batch_size(variants: Sequence[Variant], context: int, requested: int | None) -> int:
    """`requested`, or the largest batch up to the default at which all variants fit in half of the memory."""
    memory, sizes = get_local_device().memory, [variant.get_cache_size(context) for variant in variants]

    def find_largest_batch(available_bytes: int) -> int:
        return min(size.fit_on(available_bytes).largest_batch for size in sizes)

    batch_size = requested or max(1, min(_DEFAULT_BATCH_SIZE, find_largest_batch(memory // 2)))
    if batch_size > find_largest_batch(memory):
        raise JaxkvError(
            f"timing a batch of {batch_size:,} at a context of {context:,} exceeds the device's "
            f"{format_bytes(memory)}: lower speed_batch or speed_contexts, or pass --no-speed"
        )
    return batch_size


def measure_speeds(variant: Variant, contexts: Sequence[int], batch_size: int, progress: bool) -> list[Speed]:
    """Time the last steps up to each context at `batch_size`, and up to the first also at batch size 1."""
    max_steps = 32 if variant.config.parameters < _SMALL_MODEL_PARAMETERS else 8
    # A step's cost depends neither on the weights' values nor on the context that they were trained at.
    max_length = max(*contexts, _MIN_CONTEXT)
    config = variant.config.replace(max_context=max(variant.config.max_context, max_length))
    lm = random_model(config, **variant.load_options).extend_context(max_length)

    @functools.cache
    def measure_speed(batch: int, context: int) -> Speed:
        if progress:
            logger.info(f"timing {variant.name} at {batch} x {context:,}")
        length = max(context, _MIN_CONTEXT)
        steps = min(max_steps, length // 2)
        speeds = measure_decode_speeds(lm, batch, length - steps - 1, steps)
        return Speed(batch, context, statistics.median(speeds), statistics.stdev(speeds))

    return [measure_speed(1, contexts[0]), *(measure_speed(batch_size, context) for context in contexts)]
