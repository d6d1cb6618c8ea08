"""Each network and each suite, trained beside a random policy: `python -m benchmarks.tasks`."""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, make_trainer

EPISODES = 64
_CONTROL = {"normalize_obs": True, "ent_coef": 0.0, "num_envs": 64, "num_steps": 32}
_GAME = {"activation": "relu", "num_envs": 64, "num_steps": 32, "gae_lambda": 0.8}

TASKS = {
    "memory-gru": Config(env="MemoryChain-bsuite", network="gru", total_timesteps=100_000),
    "memory-mlp": Config(env="MemoryChain-bsuite", total_timesteps=100_000),
    "breakout-cnn": Config(
        env="Breakout-MinAtar", network="cnn", total_timesteps=500_000, **_GAME
    ).replace(learning_rate=0.003),
    "brax": Config(
        env="brax/ant",
        env_kwargs={"backend": "spring"},
        total_timesteps=500_000,
        initial_std=0.4,
        gamma=0.97,
        **_CONTROL,
    ),
    "playground": Config(env="playground/CartpoleBalance", total_timesteps=500_000, **_CONTROL),
    "jumanji": Config(
        env="jumanji/Snake-v1",
        env_kwargs={"num_rows": 6, "num_cols": 6, "time_limit": 200},
        total_timesteps=500_000,
        **_GAME,
    ),
    "navix": Config(
        env="navix/Navix-Empty-Random-8x8-v0",
        env_kwargs={"max_steps": 50},
        total_timesteps=300_000,
        normalize_obs=True,
    ),
    "craftax": Config(env="craftax/Craftax-Classic-Symbolic-v1", total_timesteps=200_000, **_GAME),
}


def measure(config: Config, seeds: int, seed: int) -> dict[str, Any]:
    """Each seed's mean return with sampled actions, before and after training."""
    started = time.perf_counter()
    trainer = make_trainer(config)
    train_keys, evaluation_keys = jax.random.split(jax.random.key(seed), (2, seeds))

    @jax.jit
    @jax.vmap
    def mean_return(state: Any, key: jax.Array) -> jax.Array:
        return trainer.evaluate(state, key, EPISODES, greedy=False).returns.mean()

    start = jax.jit(jax.vmap(trainer.init))(train_keys)
    end, metrics = jax.jit(jax.vmap(lambda state: trainer.run(state, config.num_updates)))(start)
    return {
        "env": config.env,
        "steps": config.num_updates * config.batch_size,
        "untrained": np.asarray(mean_return(start, evaluation_keys)).tolist(),
        "trained": np.asarray(mean_return(end, evaluation_keys)).tolist(),
        "skipped_steps": int(metrics["skipped_steps"].sum()),
        "seconds": time.perf_counter() - started,
    }


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: int = 3,
    seed: int = 2026,
    out: Path = machine.OUTPUT_FOLDER / "tasks.json",
) -> None:
    """Train on each task. The suites need their extras: pip install '.[suites]'."""
    if not set(tasks) <= set(TASKS):
        sys.exit(f"--tasks takes one or more of: {', '.join(TASKS)}.")
    table = Table("task", "steps", "untrained", "trained, by seed", caption=machine.caption())
    results = {}
    for name in tasks:
        row = results[name] = measure(TASKS[name], seeds, seed)
        print(name, row, file=sys.stderr)
        trained = ", ".join(f"{value:.2f}" for value in row["trained"])
        table.add_row(name, f"{row['steps']:,}", f"{np.mean(row['untrained']):.2f}", trained)
        machine.write_json(out, {"seed": seed, "episodes": EPISODES, "tasks": results})
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
