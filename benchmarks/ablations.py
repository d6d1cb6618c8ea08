"""Whole presets without one of their settings: `python -m benchmarks.ablations`."""

from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks import machine
from benchmarks.presets import SEED, cells, run_folder, seeds_for, summary, trained
from purejaxppo import preset

ABLATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "muon": ("SpaceInvaders-MinAtar", {"optimizer": "adam", "learning_rate": 0.004}),
    "weight_decay": ("Breakout-MinAtar", {"weight_decay": 0.0}),
}


def main(
    names: tuple[str, ...] = tuple(ABLATIONS),
    seed: int = SEED,
    presets: Path = machine.OUTPUT_FOLDER / "presets",
) -> None:
    """It shares the runs of `benchmarks.presets`, and pairs each seed with its own."""
    for name in names:
        env, changes = ABLATIONS[name]
        run = run_folder(presets, env, seed)
        whole, without = (
            np.array(summary(trained(config, seeds_for(env), seed, folder))["greedy"])
            for config, folder in (
                (preset(env), run),
                (preset(env).replace(**changes), run.with_name(f"{run.name}-without-{name}")),
            )
        )
        print(f"{name} in {env}")
        for label, scores in {"with": whole, "without": without, "gain": whole - without}.items():
            score, worst = cells(scores.tolist())
            print(f"  {label}: {score}, and at worst {worst}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
