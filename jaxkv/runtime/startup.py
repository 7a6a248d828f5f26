"""Starts JAX: claims the device, and sets up the cache directory."""

import functools

import jax

from jaxkv.errors import JaxkvError
from jaxkv.runtime.compilation_cache import enable_compilation_cache
from jaxkv.storage.eviction import trim_cache
from jaxkv.storage.files import get_cache_directory


@functools.cache
def start_runtime() -> None:
    """Claim the device, and keep compiled programs between processes unless the user has arranged that."""
    try:
        jax.devices()
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        if "TPU" in reason and any(sign in reason for sign in ("already in use", "busy", "lockfile")):
            raise JaxkvError(
                "the TPU is already in use, and only one process can hold it. In a notebook, call jaxkv's "
                "Python functions in place of `!jaxkv`; otherwise end the other process, or set "
                "JAX_PLATFORMS=cpu"
            ) from None
        raise JaxkvError(f"JAX could not start: {reason}") from None
    trim_cache()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        enable_compilation_cache(get_cache_directory() / "compiled")
