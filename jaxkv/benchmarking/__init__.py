"""Measured and compiled performance."""
