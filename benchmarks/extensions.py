"""Whether RND and the memories learn what plain PPO can't, and what each feature costs.

Run it as `python -m benchmarks.extensions`.
"""

import time
from typing import Any

import jax
import numpy as np

from examples import rnd
from purejaxppo import Config, make_train

SEEDS, SEED = 32, 2031  # no setting was chosen on these
MEMORY = Config(
    env="MemoryChain-bsuite",
    env_params={"memory_length": 10},
    hidden_sizes=(32,),
    total_timesteps=60_000,
    num_steps=24,
    num_minibatches=2,
    learning_rate=0.003,
    eval_every=1000,
)
PLAIN = Config(env="Pendulum-v1", total_timesteps=200_000)
FEATURES: dict[str, dict[str, Any]] = {
    "none": {},
    "schedules": {"schedules": {"ent_coef": "cosine", "learning_rate": "adaptive"}},
    "log_info": {"log_info": ["discount"]},
    "eval_every=10": {"eval_every": 10},
    "beta": {"distribution": "beta"},
}


def solved(name: str, config: Config, seeds: int) -> None:
    keys = jax.random.split(jax.random.key(SEED), seeds)
    returns = jax.jit(jax.vmap(make_train(config)))(keys).metrics["eval_return"][:, -1]
    print(f"{name:<28}{(returns > 0.9).sum():>3} of {seeds} solve it; mean {returns.mean():.2f}")


def costs(repeats: int = 7) -> None:
    keys = jax.random.split(jax.random.key(SEED), 4)
    trains = {x: jax.jit(jax.vmap(make_train(PLAIN.replace(**y)))) for x, y in FEATURES.items()}
    seconds = np.zeros((repeats + 1, len(trains)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        jax.block_until_ready(list(trains.values())[index](keys))
        seconds[repeat, index] = time.perf_counter() - start
    for name, ratio in zip(trains, np.median(seconds[1:, :1] / seconds[1:], axis=0), strict=True):
        print(f"{name:<28}{ratio:.2f} of the plain speed")


if __name__ == "__main__":
    solved("DeepSea, PPO", rnd.config, SEEDS)
    solved("DeepSea, PPO with RND", rnd.config.replace(extensions=[rnd.RND()]), SEEDS)
    for network in ("mlp", "gru", "lstm", "transformer"):
        solved(f"MemoryChain, {network}", MEMORY.replace(network=network), 8)
    costs()
