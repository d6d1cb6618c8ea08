"""Replay levels by their value loss (PLR; Jiang et al., 2021), as an extension.

A level is one of `LEVELS` pole lengths. At each reset, the agent keeps the level that `randomize`
drew, or replays one whose returns its critic predicts badly, or which it hasn't seen for long.

    python examples/plr.py
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from purejaxppo import Config, Update, make_train

LEVELS = jnp.geomspace(0.05, 3.0, 32)


def any_level(key: jax.Array, params: object) -> dict:
    return {"length": jax.random.choice(key, LEVELS)}


@dataclass(frozen=True)
class PLR:
    replay: float = 0.8  # the chance of a replay, in place of the drawn level
    temperature: float = 0.3  # on the levels' ranks
    staleness: float = 0.1  # the share of replays that go by the time since a level was played

    def init(self, update: Update) -> dict:
        # A level that has never been played ranks first.
        return {"state": {"score": jnp.full(len(LEVELS), jnp.inf), "age": jnp.ones(len(LEVELS))}}

    def at_reset(self, update: Update, drawn: dict) -> dict:
        score, age = update.state["score"], update.state["age"]
        rank = 1 + (score[None] > score[:, None]).sum(1)
        by_score = jax.nn.softmax(-jnp.log(rank) / self.temperature)
        chances = (1 - self.staleness) * by_score + self.staleness * age / age.sum()
        replay_key, level_key = jax.random.split(update.key)
        replayed = jax.random.choice(level_key, LEVELS, p=chances)
        is_replay = jax.random.bernoulli(replay_key, self.replay)
        return {"env_params": {"length": jnp.where(is_replay, replayed, drawn["length"])}}

    def after_advantages(self, update: Update) -> dict:
        is_level = update.episode_params["length"][..., None] == LEVELS  # [steps, envs, levels]
        error = jnp.abs(update.target - update.value)
        steps = update.sum(is_level.astype(jnp.float32))
        mean_error = update.sum(is_level * error[..., None]) / jnp.maximum(steps, 1)
        state = {
            "score": jnp.where(steps > 0, mean_error, update.state["score"]),
            "age": jnp.where(steps > 0, 1.0, update.state["age"] + 1),
        }
        return {"state": state, "metrics": {"length": update.mean(update.episode_params["length"])}}


config = Config(env="CartPole-v1", randomize=any_level, total_timesteps=200_000, extensions=[PLR()])

if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 8)
    train = jax.jit(jax.vmap(make_train(config.replace(eval_every=1000)), (0, None)))
    for name, replay in {"Uniform levels": 0.0, "PLR": 0.8}.items():
        metrics = train(keys, {"extensions.plr.replay": replay}).metrics
        length, returns = metrics["length"].mean(), metrics["eval_return"][:, -1].mean()
        print(f"{name}: a mean length of {length:.2f} in training, and a return of {returns:.0f}.")
