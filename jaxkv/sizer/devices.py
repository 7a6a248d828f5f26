"""The memory and bandwidth of the accelerators that the sizer accepts by name."""

import dataclasses
import math
import os
import re

from jaxkv.config.units import Quantity, format_bytes, parse_bytes
from jaxkv.errors import JaxkvError, create_unknown_name_error

GB = 10**9
_DEFAULT_MEMORY_FRACTION = 0.75
_MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    memory: int  # bytes
    bandwidth: int | None = None  # bytes per second
    platform: str | None = None  # "tpu" or "gpu"
    has_memory_fraction: bool = False  # JAX limits itself to a fraction of `memory`, as it does on a GPU

    @property
    def usable_memory(self) -> int:
        """The bytes that JAX may allocate."""
        return int(self.memory * get_memory_fraction()) if self.has_memory_fraction else self.memory


def _create_gpu(name: str, memory: int, bandwidth: int) -> Device:
    return Device(name, memory, bandwidth, "gpu", has_memory_fraction=True)


# The memory is what the runtime reports, and the bandwidth is the vendor's specification.
DEVICES = {
    "v5e": Device("TPU v5e", 16_909_332_480, 819 * GB, "tpu"),
    "v6e": Device("TPU v6e", 33_550_237_696, 1640 * GB, "tpu"),
    "t4": _create_gpu("T4", 15_637_086_208, 320 * GB),
    "l4": _create_gpu("L4", 23_659_151_360, 300 * GB),
    "a100-40gb": _create_gpu("A100 40GB", 42_331_013_120, 1555 * GB),
    "a100-80gb": _create_gpu("A100 80GB", 85_100_068_864, 2039 * GB),
    "h100": _create_gpu("H100 SXM", 84_942_979_072, 3350 * GB),
    "h200": _create_gpu("H200", 151_397_597_184, 4800 * GB),
    "b200": _create_gpu("B200", 191_514_411_008, 8000 * GB),
    "g4": _create_gpu("RTX PRO 6000", 103_079_215_104, 1597 * GB),
}
# The names that Colab, nvidia-smi and JAX report, after `_normalize_name`.
_ALIASES = {
    **dict.fromkeys(("v5e1", "v5lite"), "v5e"),
    **dict.fromkeys(("v6e1", "v6lite", "trillium"), "v6e"),
    **dict.fromkeys(("a100", "a10040"), "a100-40gb"),
    "a10080": "a100-80gb",
    "h10080": "h100",
    **dict.fromkeys(("rtxpro6000", "rtxpro6000blackwellserveredition"), "g4"),
}
# Dense matmul TFLOP/s of one chip, by normalized `device_kind`. The float32 peaks exclude TF32, which jaxkv
# does not use. TPUs have no published float32 peak, and a T4 has no bfloat16 hardware.
_PEAK_TERAFLOPS: dict[str, dict[str, float]] = {
    "t4": {"float32": 8.1},
    "l4": {"float32": 30.3, "bfloat16": 121},
    **{name: {"float32": 19.5, "bfloat16": 312} for name in ("a10040", "a10080", "a100pcie40", "a10080pcie")},
    **{name: {"float32": 66.9, "bfloat16": 989.4} for name in ("h10080", "h200")},
    "h100pcie": {"float32": 51.2, "bfloat16": 756},
    "v4": {"bfloat16": 275},
    **{name: {"bfloat16": 197} for name in ("v5lite", "v5e")},
    **{name: {"bfloat16": 459} for name in ("v5", "v5p")},
    **{name: {"bfloat16": 920} for name in ("v6lite", "v6e")},
}


def get_peak_flops(device_kind: str, dtype: str) -> float | None:
    """FLOP/s for matmuls in `dtype` on a JAX device of this `device_kind`, or None if that is not known."""
    teraflops = _PEAK_TERAFLOPS.get(_normalize_name(device_kind), {})
    return teraflops[dtype] * 1e12 if dtype in teraflops else None


def get_memory_fraction() -> float:
    """The fraction of a GPU's memory that JAX would use in this environment."""
    for name in _MEMORY_FRACTION_VARIABLES:
        if text := os.environ.get(name):
            try:
                fraction = float(text)
            except ValueError:
                fraction = math.nan
            if not fraction > 0:
                raise JaxkvError(f"{name} must be a positive number, such as 0.9, not {text!r}")
            return min(fraction, 1)
    return _DEFAULT_MEMORY_FRACTION


def find_device(device: Device | Quantity) -> Device:
    """The device with this name (`"TPU v5e"`, `"h100"`), or a generic one with this memory (`"24GB"`)."""
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device.strip()[:1].isalpha():
        keys = {_normalize_name(key): key for key in DEVICES} | _ALIASES
        if _normalize_name(device) not in keys:
            raise create_unknown_name_error("device", device, [*DEVICES, "or a memory size such as 24GB"])
        return DEVICES[keys[_normalize_name(device)]]
    memory = parse_bytes("device", device)
    return Device(f"a {format_bytes(memory)} device", memory)


def _normalize_name(name: str) -> str:
    return re.sub(r"nvidia|tesla|[tg]pu|sxm\d?|hbm3|gb|[\W_]", "", name.lower())
