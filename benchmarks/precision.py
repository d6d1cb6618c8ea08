"""Whether bfloat16 learns as float32 does: `python -m benchmarks.precision`."""

import sys
from pathlib import Path

import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.learning import measure
from benchmarks.pbt import with_interval
from purejaxppo import Config
from purejaxppo.util.platforms import shaped_for

PRECISIONS = ("float32", "bfloat16")
_GAME = {"activation": "relu", "num_envs": 64, "num_steps": 32, "gae_lambda": 0.8}
TASKS = {
    "CartPole-v1": {"total_timesteps": 300_000},
    "Acrobot-v1": {"total_timesteps": 300_000},
    "Pendulum-v1": {"total_timesteps": 300_000},
    "Breakout-MinAtar": {"total_timesteps": 500_000, **_GAME},
}


def main(
    envs: tuple[str, ...] = tuple(TASKS),
    seeds: int = 16,
    seed: int = 2027,
    out: Path = machine.OUTPUT_FOLDER / "precision.json",
) -> None:
    """Train the same seeds in both, with the program that a GPU gets, on whatever device."""
    if not set(envs) <= set(TASKS):
        sys.exit(f"--envs takes one or more of: {', '.join(TASKS)}.")
    table = Table("env", *PRECISIONS, "paired difference", "worst seeds")
    table.caption = f"Greedy returns: interquartile means of {seeds} seeds; {machine.caption()}"
    results = {}
    for env in envs:
        config = Config(env=env, kernel="xla", **TASKS[env])
        with shaped_for("gpu"):
            rows = {x: measure(config.replace(precision=x), seeds, seed) for x in PRECISIONS}
        exact, rounded = (np.array(row["greedy_returns"]) for row in rows.values())
        cells = map(with_interval, (exact, rounded, rounded - exact))
        table.add_row(env, *cells, f"{exact.min():.1f}, {rounded.min():.1f}")
        results[env] = rows
        machine.write_json(out, {"seed": seed, "envs": results})
    Console(width=130).print(table)


if __name__ == "__main__":
    tyro.cli(main)
