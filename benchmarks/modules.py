"""The CNN and the GRU as users write them in Flax, to time beside the built-in ones."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.workloads import HIDDEN_SIZES

MEMORY_SIZE = 64


class Layers(nn.Module):
    activation: str
    convolve: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activation = getattr(nn, self.activation)
        if self.convolve:
            x = activation(nn.Conv(16, (3, 3), padding="VALID")(x))
        x = x.reshape(len(x), -1)
        for size in HIDDEN_SIZES:
            x = activation(nn.Dense(size)(x))
        return x


class FlaxCNN(nn.Module):
    activation: str
    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        actor, critic = (Layers(self.activation, convolve=True)(obs) for _ in range(2))
        return nn.Dense(self.num_actions)(actor), nn.Dense(1)(critic)


class FlaxGRU(nn.Module):
    activation: str
    num_actions: int

    def initial_carry(self) -> list[Array]:
        return [jnp.zeros(MEMORY_SIZE)] * 2

    @nn.compact
    def __call__(self, obs: Array, carry: list[Array]) -> tuple[Array, Array, list[Array]]:
        carry = [
            nn.GRUCell(MEMORY_SIZE)(memory, Layers(self.activation, convolve=False)(obs))[0]
            for memory in carry
        ]
        return nn.Dense(self.num_actions)(carry[0]), nn.Dense(1)(carry[1]), carry


def with_convolutions(algorithm: Any, activation: str) -> Any:
    """Rejax's PPO with the CNN's layers in place of its MLPs."""

    class Actor(type(algorithm.actor)):
        def setup(self) -> None:
            self.features = Layers(activation, convolve=True)
            self.action_logits = nn.Dense(self.action_dim)

    class Critic(nn.Module):
        @nn.compact
        def __call__(self, obs: Array) -> Array:
            return nn.Dense(1)(Layers(activation, convolve=True)(obs))[:, 0]

    actor = algorithm.actor
    actor = Actor(actor.action_dim, actor.hidden_layer_sizes, actor.activation)
    return algorithm.replace(actor=actor, critic=Critic())
