"""Measurements of speed. `python -m benchmarks` runs them all, and each module runs alone."""
