"""Runs requests on the device: continuous batching, prefix caching, pages and speculative decoding."""
