"""How long the README's command takes with warm caches: `python -m benchmarks.start`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks import machine

IMPORTS = ("-c", "import jax, flax, optax")
COMMAND = ("-m", "purejaxppo", "train", "CartPole-v1", "--seeds", "8")


def main(repeats: int = 5, out: Path = machine.OUTPUT_FOLDER / "start.json") -> None:
    """Time whole processes in turn, after one run that fills empty caches. Run nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"XDG_CACHE_HOME": f"{folder}/cache", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        variables = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}

        def seconds(*arguments: str) -> float:
            started, command = time.perf_counter(), [sys.executable, *arguments]
            subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
            return time.perf_counter() - started

        cold = seconds(*COMMAND)
        rounds = [
            (seconds(*IMPORTS), seconds(*COMMAND), seconds(*COMMAND, "--seed", str(1 + index)))
            for index in range(repeats)
        ]
    names = "importing jax, flax and optax", "the same command", "another seed"
    medians = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    machine.write_json(out, {"first_seconds": cold, "seconds": medians})
    print(f"the first run: {cold:.1f} s")
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians[names[0]]:.2f} times the imports")
    print(machine.caption())


if __name__ == "__main__":
    tyro.cli(main)
