"""Train networks of your own: `python examples/own_network.py`.

MemoryChain shows a cue, hides it, and asks for it five steps later. A feed-forward network can only
guess, for a return of 0. One with a memory can reach 1.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from purejaxppo import Config, make_train

Carry = tuple[jax.Array, jax.Array]


class Residual(nn.Module):
    """A feed-forward Linen network, from a batch of observations to logits and values."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = nn.Dense(32)(obs)
        x += nn.Dense(32)(nn.gelu(nn.LayerNorm()(x)))
        # Small weights in the last layer make the first policy nearly uniform.
        actor = nn.Dense(self.num_actions, kernel_init=nn.initializers.normal(0.01), name="actor")
        return actor(x), nn.Dense(1, name="critic")(x)


class LSTM(nnx.Module):
    """A recurrent NNX network. A call is one step, which also takes and returns a carry."""

    def __init__(self, num_inputs: int, num_actions: int, rngs: nnx.Rngs) -> None:
        self.cell = nnx.OptimizedLSTMCell(num_inputs, 32, rngs=rngs)
        self.actor = nnx.Linear(32, num_actions, rngs=rngs)
        self.critic = nnx.Linear(32, 1, rngs=rngs)

    def initial_carry(self) -> Carry:
        return jnp.zeros(32), jnp.zeros(32)

    def __call__(self, obs: jax.Array, carry: Carry) -> tuple[jax.Array, jax.Array, Carry]:
        carry, x = self.cell(carry, obs)
        return self.actor(x), self.critic(x), carry


config = Config(env="MemoryChain-bsuite", total_timesteps=50_000, num_steps=24, learning_rate=0.01)
networks = {"Residual": Residual(num_actions=2), "LSTM": lambda rngs: LSTM(3, 2, rngs)}
for name, network in networks.items():
    train = make_train(config.replace(network=network, num_minibatches=2))
    out = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 4))
    print(f"{name}: final return {out.metrics['episode_return'][:, -1].mean():.2f}")
