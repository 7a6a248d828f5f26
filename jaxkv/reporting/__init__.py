"""Logs, progress bars, tables and plots."""
