"""The multilayer perceptron: an actor and a critic, separate or on a shared trunk."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.types import ActorOutput, Params, PyTree

_HIDDEN_GAIN = math.sqrt(2)
_ACTOR_GAIN = 0.01  # starts the policy near uniform, whatever the observation
_CRITIC_GAIN = 1.0


class Layers(nn.Module):
    """Hidden layers, then a linear output layer unless `output_size` is None."""

    hidden_sizes: tuple[int, ...]
    activation: str
    output_size: int | None = None
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, size in enumerate(self.hidden_sizes):
            x = _dense(size, _HIDDEN_GAIN, f"hidden_{index}")(x)
            x = getattr(nn, self.activation)(x)
        if self.output_size is None:
            return x
        return _dense(self.output_size, self.output_gain, "output")(x)


@dataclass(frozen=True)
class MLP:
    """The network that `network="mlp"` names."""

    hidden_sizes: tuple[int, ...]
    activation: str
    shared_trunk: bool
    action_size: int
    continuous: bool

    def init(self, key: Array, features: Array) -> Params:
        trunk, actor, critic = self._parts()
        trunk_key, actor_key, critic_key = jax.random.split(key, 3)
        hidden, shared = trunk.init_with_output(trunk_key, features)
        params = {
            "shared": shared.get("params", {}),
            "actor": actor.init(actor_key, hidden)["params"],
            "critic": critic.init(critic_key, hidden)["params"],
        }
        if self.continuous:
            params["actor"]["log_std"] = jnp.zeros(self.action_size, jnp.float32)
        return params

    def apply(self, params: Params, features: Array) -> tuple[ActorOutput, Array]:
        trunk, actor, critic = self._parts()
        hidden = trunk.apply({"params": params["shared"]}, features)
        location = actor.apply({"params": params["actor"]}, hidden)
        value = critic.apply({"params": params["critic"]}, hidden)
        return ActorOutput(location, params["actor"].get("log_std")), value[:, 0]

    def initial_carry(self) -> PyTree:
        return ()

    def _parts(self) -> tuple[Layers, Layers, Layers]:
        shared, own = (self.hidden_sizes, ()) if self.shared_trunk else ((), self.hidden_sizes)
        return (
            Layers(shared, self.activation),
            Layers(own, self.activation, self.action_size, _ACTOR_GAIN),
            Layers(own, self.activation, 1, _CRITIC_GAIN),
        )


def _dense(size: int, gain: float, name: str) -> nn.Dense:
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain), name=name)
