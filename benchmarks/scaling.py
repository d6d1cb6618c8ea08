"""Time and memory at ten times the work: `python -m benchmarks.scaling`."""

import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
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


def measure(workload: Workload) -> dict[str, float]:
    keys = jax.random.split(jax.random.key(0), workload.seeds)
    lowered = jax.jit(jax.vmap(make_train(workload.config()))).lower(keys)
    program = lowered.compile()
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        jax.block_until_ready(program(keys))
        seconds.append(time.perf_counter() - started)
    buffers = program.memory_analysis()
    peak_resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": statistics.median(seconds),
        "buffers MB": (buffers.temp_size_in_bytes + buffers.output_size_in_bytes) / 1e6,
        "process MB": peak_resident / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
        "results MB": buffers.output_size_in_bytes / 1e6,
        "program lines": lowered.as_text().count("\n"),
    }


def main(out: Path = machine.OUTPUT_FOLDER / "scaling.json") -> None:
    """Run each case in a process of its own, so that it has its own peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(CASES, pool.map(measure, CASES.values()), strict=True))
    base = results["base"]
    table = Table("case", *base, caption=machine.caption())
    for name, row in results.items():
        table.add_row(name, *(f"{row[key]:.4g} ({row[key] / base[key]:.1f}x)" for key in base))
    machine.write_json(out, {"cases": results})
    Console(width=120).print(table)


if __name__ == "__main__":
    tyro.cli(main)
