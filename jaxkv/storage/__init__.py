"""Atomic writes, I/O errors, locks, hashes and the cache directory."""
