"""Population-based training against random search: `python -m benchmarks.pbt`."""

from pathlib import Path

import jax
import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, Range, make_pbt, make_trainer
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

SPACE = {
    "learning_rate": Range(1e-5, 3e-2, log=True),
    "gamma": Range(0.9, 0.999),
    "gae_lambda": Range(0.7, 1.0),
    "ent_coef": Range(1e-4, 0.1, log=True),
}


def winners_returns(
    config: Config, keys: jax.Array, population: int, **options: float
) -> np.ndarray:
    """For each key, the greedy return of the fittest member, on episodes that didn't choose it."""
    pbt, trainer = make_pbt(config, SPACE, population=population, **options), make_trainer(config)

    @jax.jit
    def search(key: jax.Array) -> jax.Array:
        search_key, evaluation_key = jax.random.split(key)
        winner = jax.tree.map(lambda x: x[0], pbt(search_key).state)
        return trainer.evaluate(winner, evaluation_key).returns.mean()

    return np.array([search(key) for key in keys])


def main(
    envs: tuple[str, ...] = ("Pendulum-v1", "Acrobot-v1"),
    total_timesteps: int = 102_400,
    population: int = 16,
    searches: int = 8,
    seed: int = 2026,
    out: Path = machine.OUTPUT_FOLDER / "pbt.json",
) -> None:
    """Random search is the same population, from the same draws, with no one replaced."""
    keys = jax.random.split(jax.random.key(seed), searches)
    table = Table("env", "PBT", "random search", "difference", "PBT wins")
    table.caption = f"Interquartile means of {searches} searches, with 95% intervals"
    results = {}
    for env in envs:
        config = Config(env=env, total_timesteps=total_timesteps, hidden_sizes=(32, 32))
        pbt = winners_returns(config, keys, population)
        searched = winners_returns(config, keys, population, replace_fraction=0)
        results[env] = {"pbt": pbt.tolist(), "random_search": searched.tolist()}
        cells = map(with_interval, (pbt, searched, pbt - searched))
        table.add_row(env, *cells, f"{(pbt > searched).sum()} of {searches}")
    machine.write_json(out, {"total_timesteps": total_timesteps, "seed": seed, "envs": results})
    Console(width=120).print(table)


def with_interval(values: np.ndarray) -> str:
    low, high = bootstrap_interval(values)
    return f"{interquartile_mean(values):.1f} ({low:.1f} to {high:.1f})"


if __name__ == "__main__":
    tyro.cli(main)
