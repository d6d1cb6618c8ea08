"""Networks as users write them. Each reads all of an observation, privileged parts included."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


def flat(obs):
    arrays = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(obs)]
    return jnp.tanh(jnp.concatenate(arrays, axis=1))


class Linen(nn.Module):
    size: int

    @nn.compact
    def __call__(self, obs):
        hidden = nn.tanh(nn.Dense(8, kernel_init=nn.initializers.orthogonal())(flat(obs)))
        return nn.Dense(self.size, name="actor")(hidden), nn.Dense(1, name="critic")(hidden)


class LinenLSTM(nn.Module):
    """Its mean comes with a deviation that depends on the observation."""

    size: int

    def initial_carry(self):
        return jnp.zeros(4), jnp.full(4, 0.5)

    @nn.compact
    def __call__(self, obs, carry):
        carry, hidden = nn.OptimizedLSTMCell(4)(carry, flat(obs))
        mean, log_std = jnp.split(nn.Dense(2 * self.size, name="actor")(hidden), 2, axis=1)
        return (mean, log_std), nn.Dense(1, name="critic")(hidden)[:, 0], carry


class NNX(nnx.Module):
    def __init__(self, inputs, size, rngs):
        self.trunk = nnx.Sequential(nnx.Linear(inputs, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs))
        self.actor, self.critic = nnx.Linear(8, size, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, obs):
        hidden = self.trunk(flat(obs))
        return self.actor(hidden), self.critic(hidden)


class NNXGRU(nnx.Module):
    def __init__(self, inputs, size, rngs):
        self.cell = nnx.GRUCell(inputs, 4, rngs=rngs)
        self.actor, self.critic = nnx.Linear(4, size, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

    def initial_carry(self):
        return jnp.zeros(4)

    def __call__(self, obs, carry):
        carry, hidden = self.cell(carry, flat(obs))
        return self.actor(hidden), self.critic(hidden), carry
