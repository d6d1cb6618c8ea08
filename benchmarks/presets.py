"""Each preset's score and learning curve: `python -m benchmarks.presets`."""

from pathlib import Path
from typing import Any

import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, preset, runs
from purejaxppo.config.records import differences
from purejaxppo.presets.tuned import TUNED
from purejaxppo.runs.outputs.figures import Curves, learning_curves
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean


def trained(config: Config, seeds: int, seed: int, run: Path) -> Path:
    """A run that is already there is finished, so that this can be stopped and started again."""
    if not (run / "config.json").exists():
        return runs.train(config, run, seeds=seeds, seed=seed, progress=True)
    if differences(open_run(run).record, config):
        raise SystemExit(f"The preset has changed since {run} was trained. Delete it.")
    return runs.resume(run, progress=True)


def summary(run: Path) -> dict[str, Any]:
    scores = np.asarray(runs.evaluate(run).returns.mean(axis=1))
    return {
        "steps": open_run(run).planned_steps,
        "score": float(interquartile_mean(scores)),
        "interval": list(map(float, bootstrap_interval(scores))),
        "scores": scores.tolist(),
    }


def main(
    envs: tuple[str, ...] = tuple(name for name in TUNED if "/" not in name),
    seed: int = 2028,
    out: Path = machine.OUTPUT_FOLDER / "presets.json",
) -> None:
    """Train 16 seeds of each, or 3 of MinAtar. The presets were tuned on seed 0."""
    folders = {
        env: trained(
            preset(env), 3 if "MinAtar" in env else 16, seed, out.with_suffix("") / f"{env}-{seed}"
        )
        for env in envs
    }
    rows = {env: summary(run) for env, run in folders.items()}
    machine.write_json(out, {"seed": seed, "envs": rows})
    curves = [Curves("preset", env, runs.read_metrics(run)) for env, run in folders.items()]
    learning_curves(curves).savefig(out.with_suffix(".png"), dpi=70)

    table = Table("env", "steps", "score", "95% interval", "worst seed", caption=machine.caption())
    for env, row in rows.items():
        interval = "{:.1f} to {:.1f}".format(*row["interval"])
        table.add_row(
            env, f"{row['steps']:,}", f"{row['score']:.1f}", interval, f"{min(row['scores']):.1f}"
        )
    Console(width=100).print(table)


if __name__ == "__main__":
    tyro.cli(main)
