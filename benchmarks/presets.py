"""Each preset's score and learning curve: `python -m benchmarks.presets`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, preset, runs
from purejaxppo.config.records import differences
from purejaxppo.presets import TUNED
from purejaxppo.runs.outputs.figures import Curves, learning_curves
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

SEED = 2028


def run_folder(parent: Path, env: str, seed: int) -> Path:
    return parent / f"{env.replace('/', '-')}-{seed}"


def trained(config: Config, seeds: int, seed: int, run: Path) -> Path:
    """A run that is already there is finished, so that this can be stopped and started again."""
    if not (run / "config.json").exists():
        return runs.train(config, run, seeds=seeds, seed=seed, progress=True)
    if differences(open_run(run).record, config):
        raise SystemExit(f"The preset has changed since {run} was trained. Delete it.")
    return runs.resume(run, progress=True)


def summary(run: Path, kinds: tuple[str, ...] = ("greedy", "sampled")) -> dict[str, Any]:
    """It is kept beside the run, as playing the episodes takes minutes for some tasks."""
    if not (kept := run / "scores.json").exists():
        found: dict[str, Any] = {"steps": open_run(run).planned_steps}
        for actions in kinds:
            returns = runs.evaluate(run, greedy=actions == "greedy").returns
            found[actions] = np.asarray(returns.mean(axis=1)).tolist()
        kept.write_text(json.dumps(found))
    return dict(json.loads(kept.read_text()))


def seeds_for(env: str) -> int:
    if env.startswith(("brax/", "craftax/")):
        return 3
    return 5 if "MinAtar" in env or "/" in env else 16


def cells(scores: list[float]) -> tuple[str, str]:
    mean, (low, high) = interquartile_mean(np.array(scores)), bootstrap_interval(np.array(scores))
    digits = 1 if max(map(abs, scores)) > 1 else 2
    return f"{mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})", f"{min(scores):.{digits}f}"


def main(
    envs: tuple[str, ...] = tuple(x for x in TUNED if not x.startswith(("jaxmarl/", "pgx/"))),
    seed: int = SEED,
    out: Path = machine.OUTPUT_FOLDER / "presets.json",
) -> None:
    """The presets were tuned on other seeds. Teams and games are in `benchmarks.environments`."""
    folders = {env: run_folder(out.with_suffix(""), env, seed) for env in envs}
    rows = {
        env: summary(trained(preset(env), seeds_for(env), seed, run))
        for env, run in folders.items()
    }
    machine.write_json(out, {"seed": seed, "envs": rows})
    curves = [Curves("preset", env, runs.read_metrics(run)) for env, run in folders.items()]
    learning_curves(curves).savefig(out.with_suffix(".png"), dpi=70)

    table = Table("env", "steps", "greedy", "worst", "sampled", "worst", caption=machine.caption())
    for env, row in rows.items():
        table.add_row(env, f"{row['steps']:,}", *cells(row["greedy"]), *cells(row["sampled"]))
    Console(width=140).print(table)


if __name__ == "__main__":
    tyro.cli(main)
