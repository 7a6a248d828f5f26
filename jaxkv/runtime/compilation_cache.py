"""Sets up JAX's persistent compilation cache in jaxkv's cache directory."""

import contextlib
import os
import warnings
from pathlib import Path

import jax
from jax._src import compilation_cache


def enable_compilation_cache(directory: Path) -> None:
    """JAX writes an entry in place and never replaces it, so an entry that fails to load is deleted here."""
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
    load_entry = compilation_cache.get_executable_and_time

    def load_or_delete_entry(cache_key: str, *arguments: object) -> object:
        path = directory / f"{cache_key}-cache"
        try:
            entry = load_entry(cache_key, *arguments)  # type: ignore[arg-type]
        except Exception:  # from the decompressor or XLA
            with contextlib.suppress(OSError):
                path.unlink()
            return None, None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction is by modification time
        return entry

    compilation_cache.get_executable_and_time = load_or_delete_entry  # type: ignore[assignment]
