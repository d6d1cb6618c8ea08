"""A sweep of 64 settings x 4 seeds against 256 plain seeds: `python -m benchmarks.sweep`."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from benchmarks import machine
from purejaxppo import Config, make_train, make_trainer
from purejaxppo.runs import sweep

SPACE = {
    "learning_rate": np.logspace(-4, -2, 8),
    "gae_lambda": [0.8, 0.9, 0.95, 0.99],
    "env_params.gravity": [9.8, 15.0],
}
AGENTS, EPISODES = 256, 32


def plain_seeds(config: Config) -> None:
    """The plain call, with the evaluation that a sweep's score needs."""
    train, trainer = make_train(config), make_trainer(config)
    keys = jax.random.split(jax.random.key(0), AGENTS)
    state = jax.block_until_ready(jax.jit(jax.vmap(train))(keys)).state
    jax.block_until_ready(
        jax.jit(jax.vmap(partial(trainer.evaluate, num_episodes=EPISODES)))(state, keys)
    )


def swept(config: Config) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sweep(config, SPACE, folder, seeds=4, fresh_seeds=0, num_episodes=EPISODES)


def timed(function: Callable[[Config], None], config: Config) -> dict[str, Any]:
    """The whole call, and the part of it that JAX spent tracing, lowering and compiling."""
    compiles: Counter[str] = Counter()
    spans = []

    def note(event: str, start: float, end: float, fun_name: str = "", **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))
        if event.endswith("backend_compile_duration") and end - start > 0.5:
            compiles[fun_name] += 1

    jax.monitoring.register_event_time_span_listener(note)
    started = time.perf_counter()
    function(config)
    seconds = time.perf_counter() - started
    jax.monitoring.unregister_event_time_span_listener(note)
    compiling = covered = 0.0
    for start, end in sorted(spans):  # traces nest
        compiling, covered = compiling + max(end - max(start, covered), 0), max(covered, end)
    return {"seconds": seconds, "compiling": compiling, "compiles": dict(compiles)}


def main(
    total_timesteps: int = 32_768,
    repeats: int = 3,
    out: Path = machine.OUTPUT_FOLDER / "sweep.json",
) -> None:
    """Time each in turn on CartPole-v1, from the config to the scores. Run nothing else."""
    config = Config(env="CartPole-v1", total_timesteps=total_timesteps)
    make_trainer(config)  # the imports and the kernel's build are not timed
    ways = {"plain seeds": plain_seeds, "sweep": swept}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in ways}
    for _ in range(repeats):
        for name, function in ways.items():
            rows[name].append(timed(function, config))

    steps, speeds = AGENTS * config.num_updates * config.batch_size, {}
    for name, own in rows.items():
        speeds[name] = [
            steps / statistics.median(row["seconds"] - row["compiling"] for row in own),
            steps / statistics.median(row["seconds"] for row in own),
        ]
        ratios = np.divide(speeds[name], speeds["plain seeds"])
        print(
            f"{name}: {speeds[name][0]:,.0f} steps/s, a ratio of {ratios[0]:.2f}, or "
            f"{ratios[1]:.2f} with compiling. Compiles of over 0.5 s: {own[0]['compiles']}"
        )
    print(machine.caption())
    machine.write_json(out, {"total_timesteps": total_timesteps, "runs": rows, "speeds": speeds})


if __name__ == "__main__":
    tyro.cli(main)
