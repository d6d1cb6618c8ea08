"""Steps per second beside Rejax, on whatever device JAX finds: `python -m benchmarks.speed`."""

import dataclasses
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.contenders import contenders_for, mean_return
from benchmarks.workloads import NETWORKS, STANDARD, WORKLOADS, Workload

Rows = dict[str, dict[str, Any]]  # for each library, its figures on one workload


def measure(workload: Workload, repeats: int) -> Rows:
    """Compile every library, then time them in turn, so that all meet the same noise."""
    keys = workload.keys()
    rows: Rows = {}
    contenders, programs, results = {}, {}, {}
    for name, build in contenders_for(workload).items():
        build(workload)  # the first call pays for imports
        jax.clear_caches()
        started = time.perf_counter()
        contenders[name] = build(workload)
        programs[name] = jax.jit(workload.over_seeds(contenders[name].train)).lower(keys).compile()
        rows[name] = {"compile_seconds": time.perf_counter() - started, "seconds": []}

    for _ in range(repeats):
        for name, program in programs.items():
            started = time.perf_counter()
            results[name] = jax.block_until_ready(program(keys))
            rows[name]["seconds"].append(time.perf_counter() - started)

    for name, row in rows.items():
        row["steps_per_second"] = workload.steps / statistics.median(row["seconds"])
        row["final_return"] = mean_return(contenders[name], workload, results[name])
    return rows


def main(
    workloads: tuple[str, ...] = (*STANDARD, *NETWORKS),
    repeats: int = 3,
    length: float = 1.0,
    sb3: bool = False,
    out: Path = machine.OUTPUT_FOLDER / "speed.json",
) -> None:
    """Time each library's `jax.jit(train)`, with `vmap` for many seeds. Run nothing else.

    Args:
        workloads: Names from benchmarks/workloads.py.
        repeats: Timings of each library, of which the median counts.
        length: The share of each workload's updates to run.
        sb3: Add a Stable-Baselines3 row to the single workload. Needs the sb3 extra.
        out: Where to write the JSON.
    """
    _check_arguments(workloads, repeats, length, sb3)
    results: dict[str, Rows] = {}
    sizes = {}
    for name in workloads:
        print(f"Timing {name}", file=sys.stderr)
        workload = WORKLOADS[name].shortened(length)
        rows = results[name] = measure(workload, repeats)
        peer = list(rows.values())[-1]
        if sb3 and name == "single":
            from benchmarks.sb3 import measure_sb3

            rows["sb3"] = measure_sb3(workload)
        for row in rows.values():
            row["ratio"] = row["steps_per_second"] / peer["steps_per_second"]
        sizes[name] = dataclasses.asdict(workload)

    of_mlps = [rows for name, rows in results.items() if name not in NETWORKS]
    means = {
        library: statistics.geometric_mean(rows[library]["ratio"] for rows in of_mlps)
        for library in ("purejaxppo", "kernel=xla")
        if of_mlps
    }
    machine.write_json(out, {"workloads": sizes, "results": results, "geometric_mean": means})
    Console().print(_table(results, means))
    print(f"Wrote {out}")


def _check_arguments(workloads: tuple[str, ...], repeats: int, length: float, sb3: bool) -> None:
    if not workloads or not set(workloads) <= set(WORKLOADS):
        sys.exit(f"--workloads takes one or more of: {', '.join(WORKLOADS)}.")
    if repeats < 3 or not length > 0:
        sys.exit("--repeats must be 3 or more, and --length above 0.")
    if not find_spec("rejax"):
        sys.exit("Rejax is missing: pip install '.[bench]'")
    if sb3 and not find_spec("stable_baselines3"):
        sys.exit("Stable-Baselines3 is missing: pip install '.[sb3]'")


def _table(results: dict[str, Rows], means: dict[str, float]) -> Table:
    table = Table("workload", "library", caption=machine.caption())
    for heading in ("steps/s", "ratio", "compile s", "return"):
        table.add_column(heading, justify="right")
    for workload, rows in results.items():
        for library, row in rows.items():
            table.add_row(
                workload,
                library,
                f"{row['steps_per_second']:,.0f}",
                f"{row['ratio']:.2f}",
                f"{row['compile_seconds']:.1f}",
                f"{row['final_return']:.1f}",
            )
        table.add_section()
    for library, mean in means.items():
        table.add_row("MLPs' geometric mean", library, "", f"{mean:.2f}")
    return table


if __name__ == "__main__":
    tyro.cli(main)
