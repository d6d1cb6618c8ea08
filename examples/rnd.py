"""Explore by random network distillation (Burda et al., 2019): `python examples/rnd.py`.

DeepSea rewards only one of its 4,096 paths, and each step along that path has a small cost, so PPO
learns to avoid it. RND adds a bonus in states where a predictor network doesn't yet match a fixed
random network.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from purejaxppo import Config, Minibatch, Update, make_train


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, grid: jax.Array) -> jax.Array:
        x = grid.reshape(*grid.shape[:-2], -1)
        x = nn.relu(nn.Dense(64, kernel_init=nn.initializers.normal(1.0))(x))
        return nn.Dense(16)(x)


@dataclass(frozen=True)
class RND:
    scale: float = 0.3  # a float field is a hyperparameter: "extensions.rnd.scale"

    def init(self, update: Update) -> dict:
        target, predictor = (Embedding().init(x, update.obs) for x in jax.random.split(update.key))
        return {"state": target, "params": predictor}  # only the params are trained

    def after_rollout(self, update: Update) -> dict:
        novelty = self.error(update, update.next_obs)
        reward = update.reward + self.scale * novelty
        return {"reward": reward, "metrics": {"novelty": novelty.mean()}}

    def loss(self, update: Update, minibatch: Minibatch) -> jax.Array:
        return self.error(update, minibatch.next_obs)

    def error(self, update: Update, obs: jax.Array) -> jax.Array:
        target, prediction = (Embedding().apply(x, obs) for x in (update.state, update.params))
        return jnp.square(prediction - target).mean(-1)


config = Config(
    env="DeepSea-bsuite",
    env_kwargs={"size": 12},
    total_timesteps=200_000,
    num_envs=32,
    num_steps=24,
    num_minibatches=2,
    learning_rate=3e-3,
    eval_every=50,
)

if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 8)
    for name, extensions in {"PPO": [], "PPO with RND": [RND()]}.items():
        out = jax.jit(jax.vmap(make_train(config.replace(extensions=extensions))))(keys)
        solved = out.metrics["eval_return"][:, -1] > 0.9
        print(f"{name}: {solved.sum()} of {len(keys)} seeds find the treasure")
