"""Measurements of speed and learning, and the docs' tables of them.

There are five commands, and each has `--help`:

    python -m benchmarks.speed      times, beside other libraries and between our own settings
    python -m benchmarks.learning   returns
    python -m benchmarks.gpu        times on a GPU, or else the counts below
    python -m benchmarks.counts     kernel launches and bytes, compiled for an H100 with no card
    python -m benchmarks.pages      rewrites the docs' tables from results.json

To add a measurement, add a case to a table, or an `Experiment` to a command's `EXPERIMENTS`.
"""
