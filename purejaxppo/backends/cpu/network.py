"""A built-in network whose two passes are foreign calls, on the same parameter tree.

The calls serve values and first gradients on the CPU. Any further derivative, and any other
platform, gets the `reference` function instead.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.tower import Tower
from purejaxppo.agent.observations import Field
from purejaxppo.backends.arrays import parameter_starts
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.library import BACKWARD, FORWARD, call, floats_kept, on_cpu
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree
from purejaxppo.util.replicas import shardable

# In the order of `Kind` in arithmetic.h.
KINDS = (
    *("input", "patches", "join", "dense", "norm", "memory", "head"),
    *("tanh", "relu", "leaky_relu", "elu", "swish", "gelu"),
)
# The heads' outputs, `[outputs, rows]`, and the towers' last carries, `[towers, batch, size]`.
Computed = tuple[Array, Array]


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
    towers = network.towers()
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


class Data(NamedTuple):
    """As `Network.apply` takes them."""

    inputs: Flat
    carry: PyTree
    ended: Array | None


@dataclass(frozen=True)
class Passes:
    """One tower or both, as a function of `ravel_pytree`'s vector of all the parameters."""

    network: ActorCritic
    towers: tuple[TowerPlan, ...]
    unravel: Callable[[Array], Params]
    instruction_set: str

    def infer(self, params: Array, data: Data) -> Computed:
        """Return the outputs. Every derivative works, but at the speed of plain JAX."""
        return _forward(self, False, params, data)[0]

    def train(self, params: Array, data: Data) -> Computed:
        """Return the outputs, with a fused gradient for `params`. Only that has a `jvp`."""
        computed: Computed = shardable(partial(_train, self))(params, data)
        return computed

    def reference(self, params: Array, data: Data) -> Computed:
        """Compute the same function in plain JAX."""
        plain = self.network.apply(self.unravel(params), data.inputs, data.carry, data.ended)
        heads = {"actor": plain.actor.location.T, "critic": plain.value[None]}
        outputs = jnp.concatenate([heads[head] for tower in self.towers for head in tower.heads])
        return outputs.astype(jnp.float32), self._stacked(plain.carry, len(plain.value))

    def arguments(self, params: Array, data: Data) -> tuple[Array, ...]:
        """Return what every call starts with."""
        xs = [tower.x(data.inputs) for tower in self.towers]
        carry = self._stacked(data.carry, len(xs[0]))
        no_end = jnp.zeros((1, carry.shape[1] * self.network.recurrent), bool)
        ended = no_end if data.ended is None or not self.network.recurrent else data.ended
        return params.astype(jnp.float32), xs[0], xs[-1], carry, ended

    def settings(self) -> dict[str, Any]:
        first, second, *_ = *(tower.encoded() for tower in self.towers), np.zeros(0, np.int64)
        return {"first": first, "second": second, "instruction_set": self.instruction_set}

    def _stacked(self, carry: PyTree, rows: int) -> Array:
        if not self.network.recurrent:
            return jnp.zeros((len(self.towers), rows, 0), jnp.float32)
        return jnp.stack([carry[tower.part] for tower in self.towers], dtype=jnp.float32)


def _forward(passes: Passes, keep: bool, params: Array, data: Data) -> tuple[Computed, Array]:
    """Return the outputs, and the activations that `_backward` needs if they are to be kept."""
    rows = len(data.inputs[0])
    kept = rows * sum(floats_kept(tower.encoded()) for tower in passes.towers) if keep else 0

    def kernel(params: Array, data: Data) -> tuple[Computed, Array]:
        arguments = passes.arguments(params, data)
        shapes = (sum(x.outputs for x in passes.towers), rows), arguments[3].shape, (kept,)
        outputs, carry, activations = call(FORWARD, shapes, arguments, **passes.settings())
        return (outputs, carry), activations

    def plain(params: Array, data: Data) -> tuple[Computed, Array]:
        return passes.reference(params, data), jnp.zeros(kept, jnp.float32)

    results: tuple[Computed, Array] = on_cpu(kernel, plain, params, data)
    return results


def _backward(passes: Passes, kept: Array, params: Array, data: Data, slopes: Computed) -> Array:
    def kernel(kept: Array, params: Array, data: Data, slopes: Computed) -> Array:
        arguments = *passes.arguments(params, data), kept, *slopes
        return call(BACKWARD, [params.shape], arguments, **passes.settings())[0]

    def plain(_: Array, params: Array, data: Data, slopes: Computed) -> Array:
        reference = shardable(passes.reference)
        return jax.vjp(lambda params: reference(params, data), params)[1](slopes)[0]

    gradient: Array = on_cpu(kernel, plain, kept, params, data, slopes)
    return gradient


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _train(passes: Passes, params: Array, data: Data) -> Computed:
    return passes.infer(params, data)


def _train_forward(passes: Passes, params: Array, data: Data) -> tuple[Computed, tuple]:
    computed, kept = _forward(passes, True, params, data)
    return computed, (kept, params, data)


def _train_backward(passes: Passes, residuals: tuple, slopes: Computed) -> tuple[Array, Data]:
    kept, params, data = residuals
    # Training never asks for this one, and the compiler then drops it.
    (by_data,) = jax.vjp(partial(shardable(passes.reference), params), data)[1](slopes)
    return _backward(passes, kept, params, data, slopes), by_data


_train.defvjp(_train_forward, _train_backward)


@dataclass(frozen=True)
class FusedNetwork(ActorCritic):
    instruction_set: str = "baseline"

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        passes, vector = self.passes(params)
        return self._outputs(params, [passes.train(vector, Data(inputs, carry, ended))])

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        passes, vector = self.passes(params)
        # With a call for each tower, the compiler can drop one whose output is not used.
        calls = [replace(passes, towers=(tower,)) for tower in passes.towers]

        def apply(inputs: Flat, carry: PyTree) -> Outputs:
            return self._outputs(
                params, [x.infer(vector, Data(inputs, carry, None)) for x in calls]
            )

        return apply

    @property
    def plain(self) -> ActorCritic:
        return ActorCritic(**{x.name: getattr(self, x.name) for x in fields(ActorCritic)})

    def passes(self, params: Params) -> tuple[Passes, Array]:
        """The vector is in the optimiser's own order, so XLA passes that on without a copy."""
        plain, (vector, unravel) = self.plain, ravel_pytree(params)
        return Passes(plain, plan_towers(plain, params), unravel, self.instruction_set), vector

    def _outputs(self, params: Params, calls: list[Computed]) -> Outputs:
        location, last = calls[0][0][: self.action_size], calls[-1][0][-1]
        carries = (carry for _, of_call in calls for carry in of_call)
        return Outputs(
            ActorOutput(location.T, params["actor"].get("log_std")),
            last if self.has_critic else jnp.zeros_like(last),
            dict(zip(self.initial_carry(), carries, strict=True)) if self.recurrent else (),
        )


def fused_network(network: Network) -> FusedNetwork:
    """Return a built-in network as the kernel computes it, with the widest instructions."""
    return replace(FusedNetwork(**vars(network)), instruction_set=library.instruction_sets()[0])
