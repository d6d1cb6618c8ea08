"""The settings for a kind of spaces, against `Config`'s own: `python -m benchmarks.untuned`."""

from pathlib import Path

import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.learning import measure
from benchmarks.pixels import PixelCatch
from purejaxppo import Config, preset

ENVS = ("FourRooms-misc", "Snake-misc", "Reacher-misc", "Swimmer-misc", "PixelCatch")


def main(
    envs: tuple[str, ...] = ENVS,
    total_timesteps: int = 200_000,
    seeds: int = 4,
    seed: int = 2028,
    out: Path = machine.OUTPUT_FOLDER / "untuned.json",
) -> None:
    """None of these environments has a tuned preset."""
    table = Table("env", "Config(env=...)", "preset(...)")
    table.caption = f"Greedy returns: interquartile means of {seeds} seeds"
    results = {}
    for name in envs:
        env = PixelCatch() if name == "PixelCatch" else name
        configs = (
            Config(env=env, total_timesteps=total_timesteps),
            preset(env, total_timesteps=total_timesteps),
        )
        results[name] = [measure(config, seeds, seed) for config in configs]
        table.add_row(name, *(f"{row['greedy_return_iqm']:.2f}" for row in results[name]))
    machine.write_json(out, {"total_timesteps": total_timesteps, "seed": seed, "envs": results})
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
