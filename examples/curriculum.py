"""Make the task harder as the agent improves: `python examples/curriculum.py`.

MemoryChain shows a cue, and asks for it 60 steps later. An untrained GRU has forgotten it by then,
so no gradient leads back to it. This starts with a short delay, and lengthens it step by step.
"""

import tempfile
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from purejaxppo import GRU, Config, Update, make_train, runs


@dataclass(frozen=True)
class LongerDelay:
    good_return: float = 0.8

    def init(self, update: Update) -> dict:
        return {"state": 2}

    def before_update(self, update: Update) -> dict:
        # This change lasts for one update, so `eval_return` still measures the real task.
        return {"env_params": {"memory_length": update.state}, "metrics": {"delay": update.state}}

    def after_update(self, update: Update) -> dict:
        delay = update.state + (update.metrics["episode_return"] > self.good_return)
        return {"state": jnp.minimum(delay, update.env_params.memory_length)}


config = Config(
    env="MemoryChain-bsuite",
    env_params={"memory_length": 60},
    network=GRU(size=32),
    hidden_sizes=(32,),
    total_timesteps=400_000,
    num_minibatches=2,
    learning_rate=3e-3,
    eval_every=10,
)
keys, folder = jax.random.split(jax.random.key(0), 4), tempfile.mkdtemp()
configs = {"plain": config, "curriculum": config.replace(extensions=[LongerDelay()])}
for name, config in configs.items():
    out = jax.jit(jax.vmap(make_train(config)))(keys)
    runs.save(config, out, f"{folder}/{name}")
    print(f"{name}: returns on the real task of {out.metrics['eval_return'][:, -1].round(1)}")
print(runs.report([f"{folder}/{name}" for name in configs], folder, metric="eval_return"))
