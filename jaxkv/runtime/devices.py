"""What the local device is, and which dtypes it has hardware for."""

import functools
import os
from pathlib import Path
from typing import Literal

import jax

from jaxkv.errors import create_unknown_name_error
from jaxkv.runtime.host_memory import get_host_memory
from jaxkv.sizer.devices import Device

AMPERE, HOPPER = 8, 9  # major compute capabilities. Ampere is the first with bfloat16.


def get_emulated_platform() -> str | None:
    """The accelerator whose code paths `JAXKV_EMULATE` makes the CPU run, with kernels interpreted."""
    platform = os.environ.get("JAXKV_EMULATE") or None
    if platform not in (None, "gpu", "tpu"):
        raise create_unknown_name_error("JAXKV_EMULATE", platform, ("gpu", "tpu"))
    return platform


def get_platform() -> str:
    return get_emulated_platform() or jax.default_backend()


def get_device_name(count: int = 1) -> str:
    kind = jax.local_devices()[0].device_kind
    if platform := get_emulated_platform():
        kind += f" (emulating a {platform.upper()})"
    return kind if count == 1 else f"{count} x {kind}"


def get_local_device() -> Device:
    """The first local device, as the sizer describes devices. Its `memory` is what JAX may allocate."""
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit") or get_host_memory()
    return Device(device.device_kind, memory, platform=get_platform())


@functools.cache
def read_cpu_info() -> str:
    """Linux's description of the processor. Empty on another system."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.is_file() else ""


def has_cpu_feature(name: str) -> bool:
    """Whether one of the processor's flags contains `name`. True on a system that does not list them."""
    return not read_cpu_info() or name in read_cpu_info()


def get_cuda_generation() -> int:
    """The device's major compute capability, or 0 if it is not an NVIDIA GPU."""
    if get_emulated_platform() == "gpu":
        return HOPPER
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def get_native_dtype(dtype: str, cuda_generation: int | None = None) -> str:
    """`dtype`, or float16 instead of bfloat16 on a GPU that has no hardware for it, such as the T4."""
    generation = get_cuda_generation() if cuda_generation is None else cuda_generation
    return "float16" if dtype == "bfloat16" and 0 < generation < AMPERE else dtype


def get_gradient_dtype() -> Literal["bfloat16", "float32"]:
    """The smallest dtype to differentiate in on this device. Small gradients would underflow float16."""
    return "bfloat16" if get_native_dtype("bfloat16") == "bfloat16" else "float32"
