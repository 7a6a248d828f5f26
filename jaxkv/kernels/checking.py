"""Compares a kernel with XLA attention on the local device, for correctness and for speed."""

import dataclasses
import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.attention import attend
from jaxkv.config.load_options import Attention
from jaxkv.engine.loaded_model import LoadedModel
from jaxkv.errors import JaxkvError
from jaxkv.kernels.registry import load_kernel, require_kernel
from jaxkv.kernels.workload import AttentionInputs, Case, Workload
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_emulated_platform

# A step that is bound by latency, and one that is bound by memory bandwidth.
TIMING_CASES = (Case(1, (384,), 512), Case(1, (1536,) * 16, 2048))
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.02, "float16": 0.02}
_CALLS_PER_RUN, _RUN_COUNT = 8, 10


class KernelCheckResult(NamedTuple):
    kernel: str
    error: float  # the norm of the difference over the norm of XLA attention's output, in the worst sequence
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        verdict = "agrees with" if self.passed else "DIFFERS FROM"
        return (
            f"{self.kernel} {verdict} XLA attention: error {self.error:.2g}, tolerance {self.tolerance:.2g}"
        )


def check(lm: LoadedModel, name: Attention) -> KernelCheckResult:
    """How close a kernel is to XLA attention, for the heads and the cache of the `LM` `lm` on this device."""
    require_kernel(name, lm.config)
    workload = Workload.for_inference(lm.config, lm.options)
    # A kernel that takes no step with this cache is checked with the default cache.
    default_workload = dataclasses.replace(workload, kv_dtype=None, page_size=None)
    result = KernelChecker(workload).check(name) or KernelChecker(default_workload).check(name)
    if result is None:
        raise JaxkvError(f'attention="{name}" takes no step of this model')
    return result


class KernelChecker:
    """Computes each input, and XLA attention's result on it, once for all kernels."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._get_inputs = functools.cache(lambda case: workload.create_inputs(case, Backend()))
        self._get_expected = functools.cache(
            lambda case: _compute_outputs(Backend(), workload.is_training, self._get_inputs(case))
        )
        self._get_xla_timing = functools.cache(lambda case: _time_step(Backend(), self._get_inputs(case)))

    def check(self, name: Attention) -> KernelCheckResult | None:
        """None if the kernel takes no step of the workload."""
        backend = Backend(kernels=(load_kernel(name),))

        def compute_errors(case: Case) -> list[float]:
            if not _takes_step(backend, inputs := self._get_inputs(case)):
                return []
            outputs = _compute_outputs(backend, self.workload.is_training, inputs)
            return list(map(_compute_error, outputs, self._get_expected(case)))

        # Threads compile in parallel, but Pallas's interpreters have global state.
        with ThreadPoolExecutor(1 if get_emulated_platform() else 4) as pool:
            errors = list(itertools.chain(*pool.map(compute_errors, self.workload.list_check_cases())))
        return self._create_result(name, errors) if errors else None

    def time_decoding(self, name: Attention) -> tuple[float, KernelCheckResult]:
        """A decode step's time over XLA attention's, as a geometric mean, and a check on those inputs."""
        backend, ratios, errors = Backend(kernels=(load_kernel(name),)), [], []
        for case in TIMING_CASES:
            seconds, output = _time_step(backend, self._get_inputs(case))
            xla_seconds, expected = self._get_xla_timing(case)
            ratios.append(seconds / xla_seconds)
            errors.append(_compute_error(output, expected))
        return statistics.geometric_mean(ratios), self._create_result(name, errors)

    def _create_result(self, name: Attention, errors: list[float]) -> KernelCheckResult:
        return KernelCheckResult(name, float(np.max(errors)), _TOLERANCES[self.workload.config.dtype])


def _takes_step(backend: Backend, inputs: AttentionInputs) -> bool:
    def call_kernel(queries: Any, new_kv: Any, cache: Any) -> Any:
        (kernel,) = backend.kernels
        causal = new_kv and kernel.attend_causal(queries, new_kv, backend, is_only_block=cache is None)
        return causal or (cache and kernel.attend_cache(queries, cache, backend))

    return jax.eval_shape(call_kernel, *inputs) is not None


@jax.jit(static_argnums=(0, 1))
def _compute_outputs(backend: Backend, is_training: bool, inputs: AttentionInputs) -> list[jax.Array]:
    """The attention output and, in training, its gradients."""
    queries, new_kv, cache = inputs
    if not is_training:
        return [attend(queries, new_kv, cache, backend).normalize()]

    assert new_kv is not None

    def attend_uncached(vectors: jax.Array, keys: Any, values: Any) -> jax.Array:
        return attend(
            queries.replace(vectors=vectors), new_kv._replace(keys=keys, values=values), None, backend
        ).normalize()

    output, backward = jax.vjp(attend_uncached, queries.vectors, new_kv.keys, new_kv.values)
    return [output, *jax.tree.leaves(backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape)))]


def _compute_error(actual: jax.Array, expected: jax.Array) -> float:
    x, y = (np.asarray(array, np.float32).reshape(len(array), -1) for array in (actual, expected))
    return float((np.linalg.norm(x - y, axis=1) / np.linalg.norm(y, axis=1)).max())


@jax.jit(static_argnums=0)
def _repeat_step(backend: Backend, inputs: AttentionInputs) -> list[jax.Array]:
    """The outputs of several calls. Each is the next one's queries, so that they run in sequence."""
    (queries, new_kv, cache), outputs = inputs, []
    for _ in range(_CALLS_PER_RUN):
        # The barrier keeps XLA from sharing work on the cache between the calls.
        vectors, cache = jax.lax.optimization_barrier((queries.vectors, cache))
        outputs.append(attend(queries.replace(vectors=vectors), new_kv, cache, backend).normalize())
        queries = queries.replace(vectors=outputs[-1].astype(vectors.dtype))
    return [outputs[0], outputs[-1]]


def _time_step(backend: Backend, inputs: AttentionInputs) -> tuple[float, jax.Array]:
    """The shortest run's seconds, and the attention output."""
    durations = []
    for _ in range(1 + _RUN_COUNT):  # the first run compiles
        start_time = time.perf_counter()
        output, _ = jax.block_until_ready(_repeat_step(backend, inputs))
        durations.append(time.perf_counter() - start_time)
    return min(durations), output
