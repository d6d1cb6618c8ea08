"""Learning with randomised physics, several agents and self-play, on fresh seeds.

Run it as `python -m benchmarks.environments`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
import tyro

from purejaxppo import Config, Range, make_train, make_trainer, preset
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

SEED = 2031
RANGES = {"length": Range(0.1, 2, log=True), "force_mag": Range(3, 30, log=True)}
# The usual physics, and then four that lie outside both ranges.
PHYSICS = [{"length": x, "force_mag": y} for x, y in [(0.5, 10), *product((0.08, 2.5), (2.5, 35))]]


def trained(config: Config, seeds: int, episodes: int) -> Callable[..., np.ndarray]:
    """Return a function from `env_params` to greedy returns, `[seeds, episodes]`."""
    keys, trainer = jax.random.split(jax.random.key(SEED), seeds), make_trainer(config)
    state = jax.jit(jax.vmap(make_train(config)))(keys).state

    @jax.jit
    def returns(env_params: Any = None) -> Any:
        play = partial(trainer.evaluate, num_episodes=episodes, env_params=env_params)
        return jax.vmap(play)(state, jax.random.split(jax.random.key(SEED + 1), seeds)).returns

    return lambda env_params=None: np.asarray(returns(env_params))


def randomised() -> None:
    plain, scores = preset("CartPole-v1", total_timesteps=200_000, learning_rate=0.004), []
    for config in (plain, plain.replace(randomize=RANGES)):
        returns = trained(config, 16, 128)
        scores += [np.array([returns(jax.tree.map(float, x)).mean(1) for x in PHYSICS]).T]
    for physics, *means in zip(PHYSICS, *map(interquartile_mean, scores), strict=True):
        print(physics, "plain and randomised:", np.round(means))
    gain = (scores[1] - scores[0])[:, 1:].mean(1)
    interval = np.round(bootstrap_interval(gain))
    print(f"It gains {interquartile_mean(gain):.0f} {interval}, and leads on {(gain > 0).sum()}.")


def spread(privileged_critic: bool) -> None:
    config = preset("jaxmarl/MPE_simple_spread_v3").replace(privileged_critic=privileged_critic)
    print(f"{privileged_critic=}: the three agents' sum", 3 * trained(config, 3, 1024)().mean(1))


def game(name: str) -> None:
    returns = trained(preset(name), 3, 10_000)()
    print(name, "wins", (returns > 0).mean(1), "and loses", (returns < 0).mean(1))


def by_name(name: str, steps: int) -> None:
    print(name, trained(preset(name, total_timesteps=steps), 3, 128)().mean(1))


TASKS: dict[str, Callable[[], None]] = {
    "randomised": randomised,
    "ippo": partial(spread, False),
    "mappo": partial(spread, True),
    "overcooked": partial(by_name, "jaxmarl/overcooked", 2_000_000),
    "tic_tac_toe": partial(game, "pgx/tic_tac_toe"),
    "connect_four": partial(game, "pgx/connect_four"),
    "minatar": partial(by_name, "pgx/minatar-breakout", 500_000),
    "xminigrid": partial(by_name, "xminigrid/MiniGrid-DoorKey-5x5", 200_000),
}


@dataclass
class Options:
    tasks: tuple[str, ...] = tuple(TASKS)


if __name__ == "__main__":
    for task in tyro.cli(Options).tasks:
        TASKS[task]()
