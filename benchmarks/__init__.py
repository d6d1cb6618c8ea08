"""Measurements of speed, scaling and learning. Run each with `python -m benchmarks.NAME`."""
