"""How well the default settings learn: `python -m benchmarks.learning`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from rich.console import Console
from rich.table import Table
from scipy.stats import trim_mean

from benchmarks import machine
from purejaxppo import Config, make_train, make_trainer

ENVS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")


def measure(config: Config, seeds: int, seed: int) -> dict[str, Any]:
    """Each seed's greedy return over 128 episodes, and its learning curve at five points."""
    train, trainer = make_train(config), make_trainer(config)

    def train_and_evaluate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        train_key, evaluation_key = jax.random.split(key)
        state, metrics = train(train_key)
        return metrics["episode_return"], trainer.evaluate(state, evaluation_key).returns.mean()

    keys = jax.random.split(jax.random.key(seed), seeds)
    curves, greedy = map(np.asarray, jax.jit(jax.vmap(train_and_evaluate))(keys))
    first = np.argmax(np.isfinite(curves).all(axis=0))
    points = np.linspace(first, config.num_updates - 1, 5).astype(int)
    return {
        "training_return_iqm": trim_mean(curves[:, points], 0.25).tolist(),
        "greedy_return_iqm": float(trim_mean(greedy, 0.25)),
        "greedy_returns": greedy.tolist(),
    }


def main(
    envs: tuple[str, ...] = ENVS,
    total_timesteps: int = 300_000,
    seeds: int = 8,
    seed: int = 2026,
    kernel: str = "auto",
    out: Path = machine.OUTPUT_FOLDER / "learning.json",
) -> None:
    """Train with only `env` and `total_timesteps` set. The defaults were chosen on seed 0."""
    table = Table("env", "training return, start to end", "greedy return", "worst seed")
    table.caption = f"Interquartile means of {seeds} seeds; {machine.caption()}"
    results = {}
    for env in envs:
        config = Config(env=env, total_timesteps=total_timesteps, kernel=kernel)
        row = results[env] = measure(config, seeds, seed)
        curve = ", ".join(f"{value:.0f}" for value in row["training_return_iqm"])
        table.add_row(
            env, curve, f"{row['greedy_return_iqm']:.1f}", f"{min(row['greedy_returns']):.1f}"
        )
    machine.write_json(
        out, {"total_timesteps": total_timesteps, "seed": seed, "kernel": kernel, "envs": results}
    )
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
