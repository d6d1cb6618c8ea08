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
RANGES = {"m": Range(0.5, 2.0), "l": Range(0.6, 1.4)}
UNSEEN = [{"m": m, "l": length} for m, length in product((0.4, 2.2), (0.5, 1.5))]  # by either agent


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
    plain, scores = preset("Pendulum-v1"), {}
    for name, config in {"plain": plain, "randomised": plain.replace(randomize=RANGES)}.items():
        returns = trained(config, 16, 128)
        scores[name] = np.array([returns(x).mean(1) for x in ({"m": 1.0, "l": 1.0}, *UNSEEN)]).T
        print(name, "on the usual physics and", UNSEEN, interquartile_mean(scores[name]).round())
    gain = (scores["randomised"] - scores["plain"])[:, 1:].mean(1)
    interval = np.round(bootstrap_interval(gain))
    print(
        f"gain on unseen physics {interquartile_mean(gain):.0f} {interval}; ahead on {(gain > 0).sum()} of 16"
    )


def spread(privileged_critic: bool) -> None:
    config = preset("jaxmarl/MPE_simple_spread_v3").replace(privileged_critic=privileged_critic)
    print(f"{privileged_critic=}: the three agents' sum", 3 * trained(config, 3, 1024)().mean(1))


def game(name: str) -> None:
    returns = trained(preset(name), 3, 10_000)()
    print(name, "wins", (returns > 0).mean(1), "and loses", (returns < 0).mean(1))


def by_name(name: str, steps: int) -> None:
    print(name, trained(preset(name).replace(total_timesteps=steps), 3, 128)().mean(1))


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
