"""Compares variants of a model by loss, memory and speed."""
