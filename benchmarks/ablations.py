"""Whole presets without one of their settings: `python -m benchmarks.ablations`."""

from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks import machine
from benchmarks.presets import SEED, cells, run_folder, seeds_for, summary, trained
from purejaxppo import preset

ABLATIONS: dict[str, dict[str, Any]] = {
    "muon": {"optimizer": "adam", "learning_rate": 0.004},
    "weight_decay": {"weight_decay": 0.0},
}
CASES = (
    ("SpaceInvaders-MinAtar", "muon"),
    ("Breakout-MinAtar", "weight_decay"),
    ("Freeway-MinAtar", "weight_decay"),
    ("craftax/Craftax-Classic-Symbolic-v1", "weight_decay"),
)


def main(seed: int = SEED, presets: Path = machine.OUTPUT_FOLDER / "presets") -> None:
    """It shares the runs of `benchmarks.presets`, and pairs each seed with its own."""
    for env, name in CASES:
        config, seeds, run = preset(env), seeds_for(env), run_folder(presets, env, seed)
        whole = summary(trained(config, seeds, seed, run))
        other = run.with_name(f"{run.name}-without-{name}")
        without = summary(trained(config.replace(**ABLATIONS[name]), seeds, seed, other))
        for actions in ("greedy", "sampled"):
            score, worst = cells(without[actions])
            gain, _ = cells(np.subtract(whole[actions], without[actions]).tolist())
            print(f"{env} without {name}, {actions}: {score}, worst {worst}; it gains {gain}")


if __name__ == "__main__":
    tyro.cli(main)
