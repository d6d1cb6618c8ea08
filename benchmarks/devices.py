"""One device against two: `python -m benchmarks.devices`."""

import statistics
import time
from pathlib import Path
from typing import Any

import jax
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.workloads import WORKLOADS, Workload
from purejaxppo import make_sharded_trainer
from purejaxppo.scaling.devices import split_cpu

# The workload, its path, and whether the two devices share its one agent.
CASES = (
    ("seeds", "auto", False),
    ("seeds", "xla", False),
    ("wide", "auto", True),
    ("single", "auto", True),
)


def measure(workload: Workload, kernel: str, shared: bool, repeats: int) -> dict[str, Any]:
    config = workload.config().replace(kernel=kernel)
    keys = jax.random.split(jax.random.key(0), workload.seeds)
    trainers = make_sharded_trainer(config, 1), make_sharded_trainer(config, 2, 2 if shared else 1)
    programs = [jax.jit(trainer.train).lower(keys).compile() for trainer in trainers]
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(repeats):
        for program, own in zip(programs, seconds, strict=True):
            started = time.perf_counter()
            jax.block_until_ready(program(keys))
            own.append(time.perf_counter() - started)
    one, two = (workload.steps / statistics.median(own) for own in seconds)
    return {"seconds": seconds, "steps_per_second": one, "ratio": two / one}


def main(
    repeats: int = 5, length: float = 0.25, out: Path = machine.OUTPUT_FOLDER / "devices.json"
) -> None:
    """Time both in turn. A CPU is split into two devices, which share its cores."""
    split_cpu(2)
    table = Table("workload", "kernel", "spread", "steps/s on one", "two, as a ratio")
    rows = []
    for name, kernel, shared in CASES:
        row = measure(WORKLOADS[name].shortened(length), kernel, shared, repeats)
        spread = "environments" if shared else "seeds"
        rows.append({"workload": name, "kernel": kernel, "spread": spread, **row})
        table.add_row(
            name, kernel, spread, f"{row['steps_per_second']:,.0f}", f"{row['ratio']:.2f}"
        )
    table.caption = machine.caption()
    machine.write_json(out, {"length": length, "cases": rows})
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
