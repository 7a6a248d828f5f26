"""The sizer: the exact size of any decoder's KV cache, and what fits on a device."""

from jaxkv.sizer.devices import DEVICES, Device
from jaxkv.sizer.fit import Fit
from jaxkv.sizer.sizing import CacheSize, SizingKwargs, cache_size, device_fit

__all__ = ["DEVICES", "CacheSize", "Device", "Fit", "SizingKwargs", "cache_size", "device_fit"]
