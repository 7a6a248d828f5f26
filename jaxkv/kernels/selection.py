"""`attention="auto"`: checks and times the kernels once per device and workload, and stores the verdict."""

import contextlib
import functools
import math
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxkv.config.load_options import Attention
from jaxkv.errors import JaxkvError
from jaxkv.kernels.base import AttentionKernel
from jaxkv.kernels.checking import KernelChecker
from jaxkv.kernels.registry import KERNELS, available, load_kernel, require_kernel
from jaxkv.kernels.workload import Workload
from jaxkv.reporting.logs import logger
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_device_name, get_emulated_platform
from jaxkv.storage.files import get_cache_directory
from jaxkv.storage.hashing import hash_file, hash_json
from jaxkv.storage.records import read_record, write_record

# Each kernel's time relative to XLA attention; 0 if it passed and is not timed, and None if it is left out.
type Verdict = dict[Attention, float | None]


def select_kernels(
    attention: Attention, workload: Workload, mesh: Mesh | None
) -> tuple[AttentionKernel, ...]:
    """The kernels for `Backend.kernels`, fastest first. All processes of `mesh` must call this together."""
    require_kernel(attention, workload.config)
    if attention != "auto":
        return () if attention == "xla" else (load_kernel(attention),)
    if not (names := available(Backend(), workload.config)):
        return ()
    verdict = _load_verdict(workload, names)
    times = np.array([math.inf if verdict[name] is None else verdict[name] for name in names], np.float32)
    if mesh is not None and mesh.is_multi_process:
        times = multihost_utils.process_allgather(times).max(0)
    return tuple(load_kernel(names[index]) for index in np.argsort(times, stable=True) if times[index] < 1)


def _load_verdict(workload: Workload, names: tuple[Attention, ...]) -> Verdict:
    """The stored verdict, or a new one if that is missing, unreadable or of another version."""
    versions = jax.__version__, jax.local_devices()[0].client.platform_version, _hash_sources()
    key = repr((get_device_name(), *versions, workload, names))
    path = get_cache_directory() / "kernels" / f"{hash_json(key)}.json"
    verdict, failures = _read_verdict(path, names) or _measure_verdict(path, key, workload, names)
    for name, failure in failures.items():
        logger.warning(
            "the %s attention kernel is left out: %s (to check again, delete %s)", name, failure, path
        )
    return verdict


def _read_verdict(path: Path, names: tuple[Attention, ...]) -> tuple[Verdict, dict[Attention, str]] | None:
    with contextlib.suppress(JaxkvError, OSError, ValueError, KeyError, TypeError):
        record = read_record(path) or {}
        times = record["relative_times"]
        return {x: None if times[x] is None else float(times[x]) for x in names}, dict(record["failures"])
    return None


def _measure_verdict(
    path: Path, key: str, workload: Workload, names: tuple[Attention, ...]
) -> tuple[Verdict, dict[Attention, str]]:
    """The verdict, and what went wrong with each kernel that failed or disagreed."""
    checker, verdict, failures = KernelChecker(workload), dict.fromkeys(names), {}
    for name in names:
        try:
            verdict[name] = _evaluate_kernel(checker, name)
        except Exception as error:  # from JAX's lowering, the compiler or the driver
            failures[name] = describe_failure(error)
    # Running out of memory says nothing about the kernel, so the next process checks again.
    if not any("RESOURCE_EXHAUSTED" in failure for failure in failures.values()):
        with contextlib.suppress(OSError):  # a read-only cache directory costs only time
            write_record(path, {"key": key, "relative_times": verdict, "failures": failures})
    return verdict, failures


def _evaluate_kernel(checker: KernelChecker, name: Attention) -> float | None:
    """The kernel's entry in a `Verdict`. Raises an error if it disagrees with XLA attention."""
    if (result := checker.check(name)) is None:
        return None
    relative_time, is_timed = 0.0, KERNELS[name].is_decode and not get_emulated_platform()
    if result.passed and is_timed:
        relative_time, result = checker.time_decoding(name)
        logger.debug("%s takes %.2f of XLA attention's time", name, relative_time)
    if not result.passed:
        raise JaxkvError(str(result))
    return relative_time


def describe_failure(error: Exception) -> str:
    """One line for an error from a kernel."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@functools.cache
def _hash_sources() -> str:
    """A verdict holds only for the kernels' code that it was measured on."""
    return hash_json([hash_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))])
