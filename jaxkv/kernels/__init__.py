"""Attention kernels for accelerators. `selection` chooses among them, and XLA attention takes the rest."""

from jaxkv.kernels.checking import check
from jaxkv.kernels.registry import available, require_kernel

__all__ = ["available", "check", "require_kernel"]
