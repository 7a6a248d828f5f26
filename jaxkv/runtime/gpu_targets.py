"""Compile-only GPUs: with the CUDA plugin installed, XLA compiles for these on a machine that has none."""

import dataclasses
import importlib.util

import jax
from jax.experimental import topologies

from jaxkv.errors import JaxkvError, create_unknown_name_error


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """What XLA's cost model needs to know of a GPU. The figures are approximate."""

    compute_capability: tuple[int, int]
    multiprocessor_count: int
    threads_per_multiprocessor: int
    shared_kibibytes: int  # of a multiprocessor
    l2_mebibytes: int
    clock_gigahertz: float
    memory_bytes: float
    bytes_per_second: float

    def format_config(self, name: str) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.compute_capability
        extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        fields = {
            "cuda_compute_capability": f"{{major: {major} minor: {minor} feature_extension: {extension}}}",
            "core_count": self.multiprocessor_count,
            "fpus_per_core": 128,
            "clock_rate_ghz": self.clock_gigahertz,
            "device_memory_size": int(self.memory_bytes),
            "memory_bandwidth": int(self.bytes_per_second),
            "l2_cache_size": self.l2_mebibytes * 2**20,
            "shared_memory_per_core": self.shared_kibibytes * 2**10,
            "shared_memory_per_block": 48 * 2**10,
            # From Ampere on, CUDA reserves 1 KiB for each thread block.
            "shared_memory_per_block_optin": (self.shared_kibibytes - (major >= 8)) * 2**10,
            "threads_per_core_limit": self.threads_per_multiprocessor,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
            **{f"block_dim_limit_{axis}": 2**31 - 1 if axis == "x" else 2**16 - 1 for axis in "xyz"},
            **{f"thread_dim_limit_{axis}": 64 if axis == "z" else 1024 for axis in "xyz"},
            **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")},
            "dnn_version": '"9.19.0"',
        }
        device = " ".join(f"{key}: {value}" for key, value in fields.items())
        return (
            f'gpu_device_info {{{device}}} platform_name: "CUDA" device_description_str: "{name}" '
            "dnn_version_info {major: 9 minor: 19}"
        )


GPU_TARGETS = {
    "h100": GpuTarget((9, 0), 132, 2048, 228, 50, 1.98, 85e9, 3352e9),
    "a100": GpuTarget((8, 0), 108, 2048, 164, 40, 1.41, 42.3e9, 1555e9),
    "l4": GpuTarget((8, 9), 58, 1536, 100, 48, 2.04, 23.5e9, 300e9),
    "t4": GpuTarget((7, 5), 40, 1024, 64, 4, 1.59, 15.6e9, 320e9),
}


def get_gpu_target(name: str) -> GpuTarget:
    if name.lower() not in GPU_TARGETS:
        raise create_unknown_name_error("GPU", name, GPU_TARGETS)
    return GPU_TARGETS[name.lower()]


def create_compile_only_devices(name: str, count: int = 1) -> list[jax.Device]:
    """Devices for the shardings of `jax.ShapeDtypeStruct` arguments. They can hold no array."""
    config = get_gpu_target(name).format_config(name)
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise JaxkvError('compiling for a GPU needs the CUDA plugin, but no GPU: pip install "jax[cuda13]"')
    jax.devices()  # registers the plugin
    return topologies.get_topology_desc(name, "cuda", target_config=config, topology=f"1x1x{count}").devices
