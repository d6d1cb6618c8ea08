"""Speed and peak memory from 1 to 2,048 seeds: `python -m benchmarks.population`."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import tyro
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, make_train
from purejaxppo.runs.outputs.figures import style, tidy

_UPDATES = 512  # of all seeds together, in one timing


def measure(seeds: int, repeats: int) -> dict[str, Any]:
    """Run it in a process of its own, whose peak is then that of this one size."""
    config = Config(env="CartPole-v1")
    config = config.replace(total_timesteps=config.batch_size * max(_UPDATES // seeds, 2))
    keys = jax.random.split(jax.random.key(0), seeds)
    program = jax.jit(jax.vmap(make_train(config))).lower(keys).compile()
    seconds: list[float] = []
    while len(seconds) < repeats and sum(seconds) < 20:
        started = time.perf_counter()
        jax.block_until_ready(program(keys))
        seconds.append(time.perf_counter() - started)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "seconds": seconds,
        "steps_per_second": seeds * config.total_timesteps / statistics.median(seconds),
        "process_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def main(
    seeds: tuple[int, ...] = (1, 4, 16, 64, 256, 1024, 2048),
    repeats: int = 3,
    out: Path = machine.OUTPUT_FOLDER / "population.json",
) -> None:
    """Time `jax.jit(jax.vmap(train))(keys)` on CartPole-v1, with the default settings."""
    rows = {}
    for count in seeds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows[count] = process.submit(measure, count, repeats).result()
    speeds = [row["steps_per_second"] for row in rows.values()]
    peaks = [(row["device_bytes"] or row["process_bytes"]) / 1e9 for row in rows.values()]

    machine.write_json(out, {"seeds": rows})
    _plot(seeds, speeds, peaks).savefig(out.with_suffix(".png"), dpi=110)
    table = Table("seeds", "steps/s", "peak memory, GB", caption=machine.caption())
    for count, speed, peak in zip(seeds, speeds, peaks, strict=True):
        table.add_row(str(count), f"{speed:,.0f}", f"{peak:.2f}")
    Console().print(table)


def _plot(seeds: tuple[int, ...], speeds: list[float], peaks: list[float]) -> Figure:
    figure = Figure((8.5, 3), layout="constrained")
    series = {"thousand steps per second": [x / 1e3 for x in speeds], "peak memory, GB": peaks}
    for axes, (label, values) in zip(figure.subplots(1, 2), series.items(), strict=True):
        axes.plot(seeds, values, marker="o", **style(0))
        axes.set(xscale="log", xlabel="seeds", ylabel=label, ylim=(0, 1.15 * max(values)))
        axes.set_xticks(seeds, map(str, seeds), fontsize=8, rotation=45)
        axes.minorticks_off()
        tidy(axes)
    return figure


if __name__ == "__main__":
    tyro.cli(main)
