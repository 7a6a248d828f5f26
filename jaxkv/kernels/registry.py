"""The kernels by name, and which devices and models can use each."""

import dataclasses
import pkgutil

from jaxkv.config.load_options import Attention
from jaxkv.config.model import ModelConfig
from jaxkv.errors import JaxkvError, create_unknown_name_error
from jaxkv.kernels.base import AttentionKernel
from jaxkv.runtime.backend import Backend
from jaxkv.runtime.devices import get_platform

_PLATFORM_NAMES = {"cpu": "a CPU", "gpu": "an NVIDIA GPU", "tpu": "a TPU"}


@dataclasses.dataclass(frozen=True)
class KernelEntry:
    platform: str
    import_path: str  # imported on first use, since Pallas is slow to import
    is_decode: bool  # automatic selection keeps a decode kernel only if it is faster than XLA attention


KERNELS: dict[Attention, KernelEntry] = {
    "pallas": KernelEntry("tpu", "jaxkv.kernels.tpu_decode:TpuDecodeKernel", is_decode=True),
    "splash": KernelEntry("tpu", "jaxkv.kernels.splash:SplashKernel", is_decode=False),
    "mosaic": KernelEntry("gpu", "jaxkv.kernels.hopper_decode:HopperDecodeKernel", is_decode=True),
    "cudnn_decode": KernelEntry("gpu", "jaxkv.kernels.cudnn:CudnnDecodeKernel", is_decode=True),
    "cudnn": KernelEntry("gpu", "jaxkv.kernels.cudnn:CudnnKernel", is_decode=False),
}


def load_kernel(name: Attention) -> AttentionKernel:
    return pkgutil.resolve_name(KERNELS[name].import_path)()


def available(backend: Backend, config: ModelConfig) -> tuple[Attention, ...]:
    """The kernels that this device can run for this model. "xla" is not among them."""
    return tuple(name for name in KERNELS if not _find_unmet_requirement(name, backend.platform, config))


def require_kernel(name: Attention, config: ModelConfig) -> None:
    """Reject a kernel that this device or this model could never use."""
    if name not in ("auto", "xla") and (unmet := _find_unmet_requirement(name, get_platform(), config)):
        raise JaxkvError(f'attention="{name}" needs {unmet}; "auto" and "xla" run everywhere')


def has_kernel_shapes(config: ModelConfig) -> bool:
    """Kernels read ordinary keys and values, and are checked at one head count and size."""
    return (
        config.has_grouped_attention
        and not isinstance(config.num_kv_heads, tuple)
        and not config.global_head_dim
    )


def _find_unmet_requirement(name: Attention, platform: str, config: ModelConfig) -> str | None:
    if name not in KERNELS:
        raise create_unknown_name_error("kernel", name, KERNELS)
    if KERNELS[name].platform != platform:
        return f"{_PLATFORM_NAMES[KERNELS[name].platform]}, and JAX is running on a {platform.upper()}"
    if not has_kernel_shapes(config):
        return "MHA, GQA or MQA with one num_kv_heads for all layers, and no global_head_dim"
    try:
        return load_kernel(name).find_unmet_requirement(config)
    except ImportError as error:  # kernels use experimental modules, which JAX releases move
        return f"a JAX release that it can import from ({error})"
