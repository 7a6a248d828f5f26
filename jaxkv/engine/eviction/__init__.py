"""Compresses prompts into a cache with a fixed capacity for each head. See docs/eviction.md."""
