"""Metrics, leakage checks and comparisons, on exactly the masks that prediction returns."""
