"""Gymnasium's environments beside Stable-Baselines3, with the same settings, in one run.

Run it as `python -m benchmarks.host`, with the `bench` and `sb3` extras.
"""

import time
from dataclasses import dataclass

import jax
import numpy as np
import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from purejaxppo import Config, make_trainer

STEPS = {"CartPole-v1": 100_000, "Acrobot-v1": 100_000, "LunarLander-v3": 300_000}
EPISODES = 32


@dataclass
class Options:
    envs: tuple[str, ...] = tuple(STEPS)
    seeds: int = 3
    share: float = 1.0
    """Of each environment's steps, for a quick look at the speed."""
    few_steps: bool = False
    """Take our default 32 gradient steps for each batch, and not SB3's 320."""


def config_for(env: str, steps: int) -> Config:
    """These are SB3's defaults, with its batch of 2,048 steps shared among 8 environments."""
    return Config(
        env=f"gymnasium/{env}",
        total_timesteps=steps,
        **{"num_envs": 8, "num_steps": 256, "num_minibatches": 32, "update_epochs": 10},
        **{"learning_rate": 3e-4, "ent_coef": 0.0, "anneal_lr": False, "normalize_reward": False},
    )


def theirs(config: Config, seed: int) -> tuple[float, float]:
    name = config.env.removeprefix("gymnasium/")
    model = PPO(
        "MlpPolicy",
        make_vec_env(name, config.num_envs, seed=seed),
        learning_rate=config.learning_rate,
        n_steps=config.num_steps,
        batch_size=config.batch_size // config.num_minibatches,
        n_epochs=config.update_epochs,
        ent_coef=config.ent_coef,
        device="cpu",
        seed=seed,
    )
    started = time.perf_counter()
    model.learn(config.num_updates * config.batch_size)
    seconds = time.perf_counter() - started
    return seconds, evaluate_policy(model, make_vec_env(name, 8, seed=seed + 100), EPISODES)[0]


def main(options: Options) -> None:
    torch.set_num_threads(1)  # which is its faster setting for so small a network
    for env in options.envs:
        config = config_for(env, int(options.share * STEPS[env]))
        if options.few_steps:
            config = config.replace(num_envs=16, num_steps=128, num_minibatches=8, update_epochs=4)
        trainer, rows = make_trainer(config), []
        init, evaluate = jax.jit(trainer.init), jax.jit(trainer.evaluate, static_argnums=2)
        run = jax.jit(trainer.run, static_argnums=1)
        run = run.lower(init(jax.random.key(0)), config.num_updates).compile()
        for seed in range(options.seeds):
            start, started = init(key := jax.random.key(seed)), time.perf_counter()
            state = jax.block_until_ready(run(start).state)
            seconds = time.perf_counter() - started
            score = evaluate(state, jax.random.fold_in(key, 1), EPISODES).returns.mean()
            rows.append((seconds, score, *theirs(config, seed)))
        seconds, scores, their_seconds, their_scores = np.array(rows).T
        rate = config.num_updates * config.batch_size / np.median(seconds)
        print(
            f"{env}: {np.median(their_seconds / seconds):.2f} times SB3, at {rate:,.0f} steps a "
            f"second. Returns {scores.round()}, and SB3's {their_scores.round()}.",
            flush=True,
        )


if __name__ == "__main__":
    main(tyro.cli(Options))
