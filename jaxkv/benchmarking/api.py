"""Measures a model's prefill and decode speed on the local device, against its memory bandwidth."""

import dataclasses
import importlib.metadata
import itertools
from collections.abc import Iterator, Sequence
from typing import Unpack

import jax

from jaxkv import kernels
from jaxkv.benchmarking.timing import measure_memory_bandwidth, time_decode, time_prefill
from jaxkv.cache import allocate
from jaxkv.config.cache_layout import CacheLayout
from jaxkv.config.load_options import BatchSize, LoadKwargs, LoadKwargsWithoutContext
from jaxkv.config.model import ModelConfig
from jaxkv.config.sources import Source, resolve_source
from jaxkv.config.validation import TokenCount, validate_value
from jaxkv.errors import JaxkvError
from jaxkv.kernels.selection import describe_failure
from jaxkv.lm import LM
from jaxkv.loading import ensure_loaded, random_model
from jaxkv.reporting.logs import logger
from jaxkv.runtime.devices import get_device_name, get_local_device
from jaxkv.sizer.fit import compute_fit, count_lookup_bytes

_DEFAULT_STEPS = {"cpu": 16}  # elsewhere, 128
_LONG_CONTEXT = 4096


@dataclasses.dataclass(frozen=True)
class Measurement:
    batch: int
    context: int  # tokens cached in each sequence
    prefill_speed: float  # tokens per second, over the batch
    decode_speed: float
    bandwidth: float  # measured bytes per second, for one device
    bandwidth_share: float  # the decode speed as a fraction of the bandwidth limit
    sized_bytes: int  # the sizer's prediction for this cache, on one device
    device_bytes: int  # the bytes that were allocated there
    device: str
    jax_version: str
    attention: str  # "auto", "xla", or the one kernel that was timed
    kernel_error: float | None  # see `KernelCheckResult`
    kernel_agrees: bool | None


def bench(
    model: LM | ModelConfig | Source,
    *,
    batch: Sequence[int] | None = None,
    context: Sequence[int] | None = None,
    steps: int | None = None,
    **options: Unpack[LoadKwargsWithoutContext],
) -> list[Measurement]:
    """Time prefill and greedy decoding at every `batch` and `context`, without compilation.

    `model` is an `LM`, a source for `jaxkv.load` with its `options`, or a config, for random weights.
    Each kernel that the device can run is checked against XLA attention, and timed too.
    The default is batches of 1, 8 and 32 at 128 tokens, and one sequence at 4,096 or the maximum length.
    """
    return list(run_cases(load_or_create_model(model, **options), batch, context, steps))


def load_or_create_model(model: LM | ModelConfig | Source, **options: Unpack[LoadKwargs]) -> LM:
    if isinstance(model, ModelConfig) or (
        not isinstance(model, LM) and not resolve_source(model).has_weights
    ):
        return random_model(model, **options)
    return ensure_loaded(model, **options)


def run_cases(
    lm: LM, batch: Sequence[int] | None, context: Sequence[int] | None, steps: int | None
) -> Iterator[Measurement]:
    """As `bench`, yielding each case when it is done."""
    batch = validate_value("batch", () if batch is None else batch, tuple[BatchSize, ...])
    context = validate_value("context", () if context is None else context, tuple[TokenCount, ...])
    steps = validate_value("steps", steps, TokenCount | None) or max(
        1, min(_DEFAULT_STEPS.get(jax.default_backend(), 128), lm.max_length // 4)
    )
    lm = lm.extend_context(max(context, default=1) + steps + 1)
    if steps + max(context, default=1) >= lm.max_length:
        raise JaxkvError(
            f"context ({max(context, default=1)}) plus steps ({steps}) must be below the model's "
            f"maximum length of {lm.max_length}"
        )
    short, long = (min(tokens, lm.max_length - steps - 1) for tokens in (128, _LONG_CONTEXT))
    cases = [(1, short), (8, short), (32, short), (1, long)]
    if batch or context:
        cases = list(itertools.product(batch or [1], context or [short]))
    names = kernels.available(lm.model.backend, lm.config)
    for name in ("auto", "xla", *names) if names else ("xla",):
        variant = lm if name == lm.options.attention else lm.with_options(attention=name)
        try:
            yield from _measure_cases(variant, list(dict.fromkeys(cases)), steps)
        except Exception as error:
            if name not in names:
                raise
            logger.warning("the %s attention kernel failed: %s", name, describe_failure(error))


def _measure_cases(lm: LM, cases: list[tuple[int, int]], steps: int) -> Iterator[Measurement]:
    mesh, attention = lm.options.mesh_shape, lm.options.attention
    check_result = None if attention in ("auto", "xla") else kernels.check(lm, attention)
    for batch_size, tokens in cases:
        prefill_speed = time_prefill(lm, batch_size, tokens)
        decode_speed = time_decode(lm, batch_size, tokens, steps)
        # Measured next to each case, since on a shared machine it drifts within minutes.
        device = dataclasses.replace(get_local_device(), bandwidth=int(measure_memory_bandwidth()))
        layout = lm.get_cache_layout(mesh.pad_batch_size(batch_size), tokens)
        lookup_bytes = count_lookup_bytes(lm.config, lm.weight_bytes)
        fit = compute_fit(layout, device, mesh, lm.weight_bytes, lookup_bytes, prompt_capacity=0)
        assert fit.tokens_per_second and device.bandwidth
        yield Measurement(
            batch_size,
            tokens,
            prefill_speed,
            decode_speed,
            device.bandwidth,
            decode_speed / fit.tokens_per_second,
            fit.cache_bytes,
            _measure_allocated_bytes(layout, lm),
            get_device_name(mesh.device_count),
            importlib.metadata.version("jax"),
            attention,
            check_result.error if check_result else None,
            check_result.passed if check_result else None,
        )


def _measure_allocated_bytes(layout: CacheLayout, lm: LM) -> int:
    buffers = jax.tree.leaves(allocate(layout, lm.model.backend))
    return sum(buffer.addressable_shards[0].data.on_device_size_in_bytes() for buffer in buffers)
