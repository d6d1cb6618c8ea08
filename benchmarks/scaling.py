"""Time and memory at ten times the work: `python -m benchmarks.scaling`."""

import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.workloads import Workload
from purejaxppo import make_train

BASE = Workload("CartPole-v1", 4, 128, 4, "tanh", seeds=2, num_updates=50)
CASES = {
    "base": BASE,
    "10x seeds": replace(BASE, seeds=20),
    "10x environments": replace(BASE, num_envs=40),
    "10x rollout steps": replace(BASE, num_steps=1280),
    "10x total steps": replace(BASE, num_updates=500),
}


def measure(repeats: int = 7) -> dict[str, dict[str, float]]:
    """The cases are timed in turn, so that all meet the same noise."""
    results, runs = {}, {}
    for name, workload in CASES.items():
        keys = jax.random.split(jax.random.key(0), workload.seeds)
        lowered = jax.jit(jax.vmap(make_train(workload.config()))).lower(keys)
        program = lowered.compile()
        runs[name] = partial(program, keys)
        buffers = program.memory_analysis()
        results[name] = {
            "peak MB": (buffers.temp_size_in_bytes + buffers.output_size_in_bytes) / 1e6,
            "results MB": buffers.output_size_in_bytes / 1e6,
            "program lines": lowered.as_text().count("\n"),
        }
    seconds: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(repeats):
        for name, run in runs.items():
            started = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - started)
    return {name: {"seconds": statistics.mean(seconds[name]), **results[name]} for name in CASES}


def main(out: Path = machine.OUTPUT_FOLDER / "scaling.json") -> None:
    """Peak memory is the size of the program's buffers, all of which XLA allocates up front."""
    results = measure()
    base = results["base"]
    table = Table("case", *base, caption=machine.caption())
    for name, row in results.items():
        table.add_row(name, *(f"{row[key]:.4g} ({row[key] / base[key]:.1f}x)" for key in base))
    machine.write_json(out, {"cases": results})
    Console(width=120).print(table)


if __name__ == "__main__":
    tyro.cli(main)
