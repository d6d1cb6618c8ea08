"""A built-in network as the kernel reads it: for each tower, a list of layers and a matrix `x`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.tower import Tower
from purejaxppo.agent.observations import Field
from purejaxppo.backends.update import parameter_starts
from purejaxppo.core.types import Flat, Params

# In the order of `Kind` in arithmetic.h.
KINDS = (
    *("input", "patches", "join", "dense", "norm", "memory", "head"),
    *("tanh", "relu", "leaky_relu", "elu", "swish", "gelu"),
)


class Layer(NamedTuple):
    """An input opens a branch, the next layers extend it, and a join makes one of all branches."""

    kind: str
    size: int = 0  # an input's channels, the side of a patch, or else the outputs
    start: int = 0  # an input's first column of `x`, or else the layer's first parameter
    height: int = 1  # an image's, or else the layer's inputs
    width: int = 1  # an image's
    stride: int = 1  # from one patch to the next


@dataclass(frozen=True)
class TowerPlan:
    """A shared trunk is one tower with both heads."""

    part: str  # whose carry it has
    heads: tuple[str, ...]
    fields: tuple[tuple[int, Field], ...]  # which inputs make `x`: the images, and then the rest
    layers: tuple[Layer, ...]

    @property
    def outputs(self) -> int:
        return sum(layer.size for layer in self.layers if layer.kind == "head")

    def x(self, inputs: Flat) -> Array:
        return jnp.concatenate([field.features(inputs[i]) for i, field in self.fields], axis=1)

    def encoded(self) -> np.ndarray:
        return np.array([(KINDS.index(x.kind), *x[1:]) for x in self.layers], np.int64).ravel()


def plan_towers(network: ActorCritic, params: Params) -> tuple[TowerPlan, ...]:
    towers = network._towers()
    heads = tuple(part for part in towers if part != "shared")
    groups = {"shared": heads} if network.shared_trunk else {part: (part,) for part in heads}
    return tuple(_Planner(part, towers[part], params).plan(group) for part, group in groups.items())


class _Planner:
    """It follows `Tower.__call__`."""

    def __init__(self, part: str, tower: Tower, params: Params) -> None:
        self._part, self._params, self._starts = part, params, parameter_starts(params)
        self._layers = tower.layers
        self._stacks = tower.layers.convolutions or ((),) * len(tower.fields)
        read = [(index, field) for index, field in enumerate(tower.fields) if field]
        self._fields = tuple(sorted(read, key=lambda pair: not self._stacks[pair[0]]))

    def plan(self, heads: tuple[str, ...]) -> TowerPlan:
        layers = list(self._inputs())
        for index in range(len(self._layers.hidden_sizes)):
            layers += self._activated(f"hidden_{index}")
        if self._layers.memory_size is not None:
            memory = self._product("memory", self._part, "memory")
            layers.append(memory._replace(size=memory.size // 3))
        layers += [self._product("head", part, "output") for part in heads]
        return TowerPlan(self._part, heads, self._fields, tuple(layers))

    def _inputs(self) -> Iterator[Layer]:
        column = vector = 0
        for index, field in self._fields:
            if not self._stacks[index]:
                vector += field.size * (field.categories or 1)
                continue
            image = self._layers.image_shape or field.shape
            yield Layer("input", math.prod(image[2:]), column, *image[:2])
            column += math.prod(image)
            vector += field.size - math.prod(image)
            for depth, shape in enumerate(self._stacks[index]):
                yield Layer("patches", shape.kernel_size, stride=shape.stride)
                yield from self._activated(f"image_{index}_{depth}")
        if vector:
            yield Layer("input", vector, column)
        if column:
            yield Layer("join")

    def _activated(self, name: str) -> Iterator[Layer]:
        dense = self._product("dense", self._part, name)
        yield dense
        if self._layers.layer_norm:
            yield Layer("norm", 0, self._starts[f"{self._part}/{name}_norm/bias"], dense.size)
        yield Layer(self._layers.activation.replace("silu", "swish"))

    def _product(self, kind: str, part: str, name: str) -> Layer:
        bias, kernel = (self._params[part][name][array] for array in ("bias", "kernel"))
        if kernel.shape[1:] != bias.shape:  # in one vector, a transposed kernel would pass
            raise ValueError(
                f"The layer {name} has a kernel of shape {kernel.shape} and a bias of shape "
                f"{bias.shape}, but they must be [inputs, outputs] and [outputs]."
            )
        return Layer(kind, len(bias), self._starts[f"{part}/{name}/bias"], len(kernel))
