"""Chooses microbatches and rematerialization so that a step fits the device, from XLA's memory analysis."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxkv.config.dtypes import BITS
from jaxkv.config.model import ModelConfig
from jaxkv.config.units import format_bytes
from jaxkv.errors import JaxkvError
from jaxkv.runtime.devices import get_local_device
from jaxkv.training.collectives import all_reduce_max

HEADROOM = 0.1  # of the available memory, for fragmentation and for allocations that the compiler omits


class MemoryPlan(NamedTuple):
    accumulate: int  # microbatches per step
    remat: bool


class MemoryUsage(NamedTuple):
    """Bytes on one device."""

    resident_bytes: float  # the weights, the optimizer state, the teacher and the tokens
    temporary_bytes: float  # infinite if the compiler rejected the program for its size

    @property
    def total_bytes(self) -> float:
        return self.resident_bytes + self.temporary_bytes


def get_available_bytes() -> float:
    """The device's memory limit minus what other arrays occupy, such as the model to fine-tune."""
    return get_local_device().memory - (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def estimate_activation_bytes(config: ModelConfig, context: int) -> int:
    """A low estimate of what one sequence keeps for the backward pass without `remat`."""
    kv_heads = min(spec.num_kv_heads for spec in config.layer_specs)
    heads_size = 2 * (config.num_heads + kv_heads) * config.head_dim
    matmul_values = 2 * config.hidden_size + heads_size + config.mlp_size * (2 + config.gated_mlp)
    residual_bytes = 2 * config.hidden_size * 4
    return context * config.num_layers * (matmul_values * BITS[config.dtype] // 8 + residual_bytes)


def compile_and_measure(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled | None, float]:
    """The executable and its temporary bytes, or None and infinity if the compiler runs out of memory."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # XLA:TPU rejects a program that exceeds the memory
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None, math.inf
    analysis = compiled.memory_analysis()
    return compiled, getattr(analysis, "temp_size_in_bytes", 0)


def fit_step(
    measure: Callable[[MemoryPlan, float], float],
    requested: MemoryPlan,
    batch_size: int,
    resident_bytes: int,
    gradient_bytes: int,
    activation_bytes: int,
) -> tuple[MemoryPlan, MemoryUsage]:
    """The first plan that fits, starting at `requested`. A collective call: all processes get one plan.

    Microbatches come before `remat`, since they add no FLOPs.

    Args:
        measure: Compiles a plan and returns its temporary bytes. It may stop once they exceed its second
            argument.
        batch_size: Sequences per device and step.
        activation_bytes: A low estimate per sequence, which avoids compiling a plan that is far too large.
    """
    available_bytes = -all_reduce_max(-get_available_bytes())[0]
    max_temporary_bytes = (1 - HEADROOM) * available_bytes - resident_bytes
    if resident_bytes > available_bytes:
        raise _create_memory_error(MemoryUsage(resident_bytes, math.inf), available_bytes)
    plan, max_size = requested, max(1, int(max_temporary_bytes - gradient_bytes) // activation_bytes)
    if not plan.remat and max_size < math.ceil(batch_size / plan.accumulate):
        plan = MemoryPlan(_count_microbatches(batch_size, max_size), remat=False)
    # Temporary memory is about linear in the microbatch size. At size 0 it is the gradient and its sum.
    previous = 0, 2.0 * gradient_bytes
    while True:
        size = math.ceil(batch_size / plan.accumulate)
        is_last_plan = size == 1 and plan.remat
        if is_last_plan:  # the last resort may use the headroom
            max_temporary_bytes = available_bytes - resident_bytes
        usage = MemoryUsage(resident_bytes, all_reduce_max(measure(plan, max_temporary_bytes))[0])
        if usage.temporary_bytes <= max_temporary_bytes:
            return plan, usage
        if is_last_plan:
            raise _create_memory_error(usage, available_bytes)
        next_size = _extrapolate_size(previous, (size, usage.temporary_bytes), max_temporary_bytes)
        # Only two measurements predict well enough to skip a microbatch of one sequence without `remat`.
        needs_remat = size == 1 or (next_size < 1 and previous[0] > 0)
        plan = MemoryPlan(_count_microbatches(batch_size, max(1, next_size)), plan.remat or needs_remat)
        previous = size, usage.temporary_bytes


def _extrapolate_size(first: tuple[int, float], last: tuple[int, float], max_temporary_bytes: float) -> int:
    """The microbatch size at `max_temporary_bytes`, extrapolated from two (size, bytes) points."""
    size, temporary_bytes = last
    slope = (temporary_bytes - first[1]) / (size - first[0])
    if not 0 < slope < math.inf:
        return max(1, size // 4)
    # Halving after a wrong prediction bounds the number of compilations.
    return min(
        size // 2 if first[0] else size - 1,
        math.floor(size - (temporary_bytes - max_temporary_bytes) / slope),
    )


def _count_microbatches(batch_size: int, max_size: int) -> int:
    """The count that pads the batch least, among those with over half of `max_size` sequences each."""
    size = min(range(max_size, max_size // 2, -1), key=lambda size: -batch_size % size)
    return math.ceil(batch_size / size)


def _create_memory_error(usage: MemoryUsage, available_bytes: float) -> JaxkvError:
    step = ""
    if math.isfinite(usage.temporary_bytes):
        step = f" and a step of one sequence with remat {format_bytes(int(usage.temporary_bytes))}"
    elif usage.resident_bytes <= available_bytes:
        step = ", the compiler finds no memory for a step of one sequence with remat"
    return JaxkvError(
        f"out of memory: the weights and optimizer state take {format_bytes(int(usage.resident_bytes))}{step}"
        f", and the device has {format_bytes(int(available_bytes))} available; try a smaller model, "
        "a shorter context, or a mesh with a model axis"
    )
