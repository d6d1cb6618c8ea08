"""The multilayer perceptron: an actor and a critic, separate or on a shared trunk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from purejaxppo.networks.dense import Dense, batch_last
from purejaxppo.networks.initialize import orthogonal_matrices
from purejaxppo.types import ActorOutput, Params, PyTree

_HIDDEN_GAIN = math.sqrt(2)
_OUTPUT_GAIN = {"actor": 0.01, "critic": 1.0}  # the policy starts near uniform


class Layers(nn.Module):
    """Hidden layers, then a linear output layer unless `output_size` is None."""

    hidden_sizes: tuple[int, ...]
    activation: str
    output_size: int | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, size in enumerate(self.hidden_sizes):
            x = Dense(size, name=f"hidden_{index}")(x)
            x = getattr(nn, self.activation)(x)
        if self.output_size is None:
            return x
        return Dense(self.output_size, name="output")(x)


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
        hidden, shared = trunk.init_with_output(key, batch_last(features))
        params = {
            "shared": shared.get("params", {}),
            "actor": actor.init(key, hidden)["params"],
            "critic": critic.init(key, hidden)["params"],
        }
        layers = [(part, name) for part in params for name in params[part]]
        shapes = [params[part][name]["kernel"].shape for part, name in layers]
        for (part, name), matrix in zip(layers, orthogonal_matrices(key, shapes), strict=True):
            gain = _OUTPUT_GAIN[part] if name == "output" else _HIDDEN_GAIN
            params[part][name]["kernel"] = gain * matrix
        if self.continuous:
            params["actor"]["log_std"] = jnp.zeros(self.action_size, jnp.float32)
        return params

    def apply(self, params: Params, features: Array) -> tuple[ActorOutput, Array]:
        trunk, actor, critic = self._parts()
        hidden = trunk.apply({"params": params["shared"]}, batch_last(features))
        location: Any = actor.apply({"params": params["actor"]}, hidden)
        value: Any = critic.apply({"params": params["critic"]}, hidden)
        return ActorOutput(location.T, params["actor"].get("log_std")), value[0]

    def freeze(self, params: Params) -> Callable[[Array], tuple[ActorOutput, Array]]:
        return partial(self.apply, params)

    def initial_carry(self) -> PyTree:
        return ()

    def _parts(self) -> tuple[Layers, Layers, Layers]:
        shared, own = (self.hidden_sizes, ()) if self.shared_trunk else ((), self.hidden_sizes)
        return (
            Layers(shared, self.activation),
            Layers(own, self.activation, self.action_size),
            Layers(own, self.activation, 1),
        )
