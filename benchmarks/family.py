"""Each algorithm's preset, scored on new seeds: `python -m benchmarks.family`."""

from pathlib import Path

import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.presets import cells, summary, trained
from purejaxppo import preset, runs
from purejaxppo.presets import TUNED
from purejaxppo.runs.outputs.figures import Curves, learning_curves


def main(
    seeds: int = 8, seed: int = 2030, out: Path = machine.OUTPUT_FOLDER / "family.json"
) -> None:
    """The presets were tuned on seed 0."""
    table = Table("env", "algorithm", "steps", "greedy", "worst seed")
    rows, curves = {}, []
    for env in ("CartPole-v1", "Pendulum-v1"):
        for algorithm in TUNED[env]:
            folder = out.with_suffix("") / f"{env}-{algorithm}-{seed}"
            run = trained(preset(env, algorithm), seeds, seed, folder)
            row = rows[f"{env} {algorithm}"] = summary(run, ("greedy",))
            curves.append(Curves(algorithm, env, runs.read_metrics(run)))
            table.add_row(env, algorithm, f"{row['steps']:,}", *cells(row["greedy"]))
    machine.write_json(out, {"seed": seed, "rows": rows})
    figure = learning_curves(curves)
    figure.axes[0].set_xscale("log")
    figure.savefig(out.with_suffix(".png"), dpi=85)
    Console(width=100).print(table)


if __name__ == "__main__":
    tyro.cli(main)
