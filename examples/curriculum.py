"""Make the task harder as the agent improves: `python examples/curriculum.py`.

With a weak engine, a random policy never gets MountainCar up its hill, so PPO has nothing to learn
from. This starts with a strong one, and weakens it whenever the agent is doing well.
"""

import tempfile
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from purejaxppo import Config, Update, make_train, runs


@dataclass(frozen=True)
class WeakerEngine:
    first_boost: float = 8.0
    good_return: float = -130.0

    def init(self, update: Update) -> dict:
        return {"state": self.first_boost}

    def before_update(self, update: Update) -> dict:
        # This holds for one update, so `eval_return` is still of the real task.
        force = update.env_params.force * update.state
        return {"env_params": {"force": force}, "metrics": {"boost": update.state}}

    def after_update(self, update: Update) -> dict:
        is_ready = update.metrics["episode_return"] > self.good_return
        return {"state": jnp.where(is_ready, jnp.maximum(0.95 * update.state, 1), update.state)}


config = Config(env="MountainCar-v0", total_timesteps=300_000, normalize_obs=True, eval_every=10)
keys, folder = jax.random.split(jax.random.key(0), 4), tempfile.mkdtemp()
configs = {"plain": config, "curriculum": config.replace(extensions=[WeakerEngine()])}
for name, config in configs.items():
    out = jax.jit(jax.vmap(make_train(config)))(keys)
    runs.save(config, out, f"{folder}/{name}")
    print(f"{name}: returns on the real task of {out.metrics['eval_return'][:, -1].round()}")
print(runs.report([f"{folder}/{name}" for name in configs], folder, metric="eval_return"))
