"""Host-side communication in a multi-process run. Every process must make the same calls in order."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def all_reduce_max(*values: float) -> list[float]:
    """Element-wise maximum of `values` across processes. Also a barrier."""
    array = np.array(values, np.float64)
    if jax.process_count() > 1:  # sent as raw bits, since JAX would round float64 to float32
        array = np.array(multihost_utils.process_allgather(array.view(np.uint32))).view(np.float64).max(0)
    return array.tolist()


def wait_for_all_processes() -> None:
    all_reduce_max(0)


def gather_to_host(array: jax.Array) -> np.ndarray:
    """The whole of a sharded array, in every process."""
    return np.asarray(
        array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
    )
