"""Train the policy's features on a second task: `python examples/auxiliary_loss.py`.

A linear head on the actor's last hidden layer predicts how the observation will change, for each
action. Its error trains both the head and those layers.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from purejaxppo import Config, Minibatch, Update, make_train


@dataclass(frozen=True)
class Dynamics:
    num_actions: int
    weight: float = 1.0

    def init(self, update: Update) -> dict:
        shape = (self.num_actions, update.features.shape[-1], update.obs.shape[-1])
        return {"params": jnp.zeros(shape)}

    def loss(self, update: Update, minibatch: Minibatch) -> dict:
        chosen = jax.nn.one_hot(minibatch.action, self.num_actions)
        predicted = jnp.einsum("...a,...f,afo->...o", chosen, minibatch.features, update.params)
        error = jnp.square(predicted - (minibatch.next_obs - minibatch.obs)).sum(-1)
        return {"loss": self.weight * error, "metrics": {"dynamics_error": error}}


config = Config(env="Acrobot-v1", total_timesteps=100_000, extensions=[Dynamics(num_actions=3)])
weights = jnp.array([0.0, 0.1, 1.0])
sweep = jax.jit(jax.vmap(make_train(config), (None, 0)))
metrics = sweep(jax.random.key(0), {"extensions.dynamics.weight": weights}).metrics
for index, weight in enumerate(weights):
    error, final = (metrics[name][index, -1] for name in ("dynamics_error", "episode_return"))
    print(f"weight {weight:.1f}: the head's error is {error:.3f}, and the return {final:.0f}")
