"""Each change to PPO alone, against the same seeds without it: `python -m benchmarks.changes`."""

from typing import Any

import jax
import numpy as np
import tyro

from purejaxppo import Config, make_train, make_trainer
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

_SHAPE: dict[str, Any] = {"num_envs": 128, "num_steps": 32, "update_epochs": 2}
_SHAPE |= {"num_minibatches": 4, "learning_rate": 0.003, "total_timesteps": 1_000_000}
TASKS: dict[str, dict[str, Any]] = {
    "Acrobot-v1": {"total_timesteps": 200_000, "normalize_obs": True},
    "Pendulum-v1": {"total_timesteps": 500_000},
    "playground/CartpoleSwingup": {"normalize_obs": True},
    "SpaceInvaders-MinAtar": {"activation": "relu"},
}
CHANGES: dict[str, dict[str, Any]] = {
    "stagger_resets": {"stagger_resets": True},
    "muon": {"optimizer": "muon", "learning_rate": 0.009},
    "adam at muon's rate": {"learning_rate": 0.009},
    "weight_decay": {"weight_decay": 0.1},
    "layer_norm": {"layer_norm": True},
    "short horizon": {"gamma": 0.97, "gae_lambda": 0.8},
    "adaptive rate": {"schedules": {"learning_rate": "adaptive"}},
}


def scores(config: Config, keys: jax.Array) -> np.ndarray:
    trainer, train = make_trainer(config), make_train(config)

    @jax.jit
    def score(key: jax.Array) -> jax.Array:
        return trainer.evaluate(train(key).state, jax.random.fold_in(key, 7), 32).returns.mean()

    return np.array([score(key) for key in keys])


def main(
    envs: tuple[str, ...] = tuple(TASKS),
    changes: tuple[str, ...] = tuple(CHANGES),
    seeds: int = 6,
    seed: int = 2033,
) -> None:
    """Print the gain in greedy return: its interquartile mean over seeds, and a 95% interval."""
    keys = jax.random.split(jax.random.key(seed), seeds)
    for env in envs:
        config = Config(env=env, **_SHAPE | TASKS[env])
        plain = scores(config, keys)
        print(f"{env}: {interquartile_mean(plain):.0f}", flush=True)
        for name in changes:
            gain = scores(config.replace(**CHANGES[name]), keys) - plain
            low, high = bootstrap_interval(gain)
            print(
                f"  {name}: {interquartile_mean(gain):+.0f} ({low:.0f} to {high:.0f})", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
