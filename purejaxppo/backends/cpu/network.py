"""`FusedNetwork`: a built-in network whose forward and backward passes are calls into C++.

It takes the same parameters as the plain network. `plan_towers` describes the layers to the kernel,
and `Passes` makes the calls. They compute values and first gradients on a CPU. Any higher
derivative, and any other platform, gets the plain JAX `Passes.reference` instead.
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
_LAYERS = ("input", "patches", "join", "dense", "norm", "gru", "lstm", "head")
_ACTIVATIONS = ("tanh", "relu", "leaky_relu", "elu", "swish", "gelu")
KINDS = _LAYERS + _ACTIVATIONS
# The heads' outputs, `[outputs, rows]`, and the towers' last carries, `[towers, batch, size]`.
Computed = tuple[Array, Array]


class LayerSpec(NamedTuple):
    """One layer, as the kernel's `LayerSpec` reads it.

    An `"input"` opens a branch, the layers after it extend that branch, and a `"join"` concatenates
    all branches into one. A convolution is `"patches"` followed by `"dense"`.

    Attributes:
        kind: One of `KINDS`.
        size: An input's channels, the side of a patch, or any other layer's outputs.
        start: An input's first column of `x`, or any other layer's offset in the flat parameters.
        height: An input image's height, or any other layer's number of inputs.
        width: An input image's width.
        stride: The distance from one patch to the next.
    """

    kind: str
    size: int = 0
    start: int = 0
    height: int = 1
    width: int = 1
    stride: int = 1


@dataclass(frozen=True)
class TowerPlan:
    """A tower as the kernel sees it. A shared trunk and both heads count as one tower.

    Attributes:
        part: The tower's key in the parameters and the carry.
        heads: `"actor"`, `"critic"` or both.
        fields: The observation's fields that make up `x`, with their indices. Images come first.
        layers: The layers, from the inputs to the heads.
    """

    part: str
    heads: tuple[str, ...]
    fields: tuple[tuple[int, Field], ...]
    layers: tuple[LayerSpec, ...]

    @property
    def outputs(self) -> int:
        return sum(layer.size for layer in self.layers if layer.kind == "head")

    def x(self, inputs: Flat) -> Array:
        """Concatenate the fields that the tower reads into the kernel's one input matrix."""
        return jnp.concatenate([field.features(inputs[i]) for i, field in self.fields], axis=1)

    def encoded(self) -> np.ndarray:
        """Return the layers as the integers that the foreign call takes."""
        return np.array([(KINDS.index(x.kind), *x[1:]) for x in self.layers], np.int64).ravel()


def plan_towers(network: ActorCritic, params: Params) -> tuple[TowerPlan, ...]:
    """Describe a network as one tower with a shared trunk, or else as one for each head."""
    towers = network.towers()
    heads = tuple(part for part in towers if part != "shared")
    groups = {"shared": heads} if network.shared_trunk else {part: (part,) for part in heads}
    return tuple(_Planner(part, towers[part], params).plan(group) for part, group in groups.items())


class _Planner:
    """Lists a `Tower`'s layers, in the order in which `Tower.__call__` applies them."""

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
            memory = self._product("lstm" if self._layers.cell else "gru", self._part, "memory")
            layers.append(memory._replace(size=self._layers.memory_size))
        layers += [self._product("head", part, "output") for part in heads]
        return TowerPlan(self._part, heads, self._fields, tuple(layers))

    def _inputs(self) -> Iterator[LayerSpec]:
        column = vector = 0
        for index, field in self._fields:
            if not self._stacks[index]:
                vector += field.size * (field.categories or 1)
                continue
            image = self._layers.image_shape or field.shape
            yield LayerSpec("input", math.prod(image[2:]), column, *image[:2])
            column += math.prod(image)
            vector += field.size - math.prod(image)
            for depth, shape in enumerate(self._stacks[index]):
                yield LayerSpec("patches", shape.kernel_size, stride=shape.stride)
                yield from self._activated(f"image_{index}_{depth}")
        if vector:
            yield LayerSpec("input", vector, column)
        if column:
            yield LayerSpec("join")

    def _activated(self, name: str) -> Iterator[LayerSpec]:
        dense = self._product("dense", self._part, name)
        yield dense
        if self._layers.layer_norm:
            yield LayerSpec("norm", 0, self._starts[f"{self._part}/{name}_norm/bias"], dense.size)
        yield LayerSpec(self._layers.activation.replace("silu", "swish"))

    def _product(self, kind: str, part: str, name: str) -> LayerSpec:
        bias, kernel = (self._params[part][name][array] for array in ("bias", "kernel"))
        if kernel.shape[1:] != bias.shape:  # once flattened, a transposed kernel would pass
            raise ValueError(
                f"The layer {name} has a kernel of shape {kernel.shape} and a bias of shape "
                f"{bias.shape}, but they must be [inputs, outputs] and [outputs]."
            )
        return LayerSpec(kind, len(bias), self._starts[f"{part}/{name}/bias"], len(kernel))


class NetworkInputs(NamedTuple):
    """The arguments of `Network.apply` other than the parameters."""

    inputs: Flat
    carry: PyTree
    ended: Array | None


@dataclass(frozen=True)
class Passes:
    """The kernel's passes through one tower or both, as functions of the flat parameters."""

    network: ActorCritic
    towers: tuple[TowerPlan, ...]
    unravel: Callable[[Array], Params]
    instruction_set: str

    def infer(self, params: Array, data: NetworkInputs) -> Computed:
        """Run the forward pass and keep no activations. Any derivative falls back to plain JAX."""
        return _forward(self, False, params, data)[0]

    def train(self, params: Array, data: NetworkInputs) -> Computed:
        """Run the forward pass, with the kernel's backward pass as the gradient for `params`.

        As with any `custom_vjp`, forward mode works on that gradient, but not on this function.
        """
        computed: Computed = shardable(partial(_train, self))(params, data)
        return computed

    def reference(self, params: Array, data: NetworkInputs) -> Computed:
        """Compute the same function in plain JAX."""
        plain = self.network.last_layers(self.unravel(params), data.inputs, data.carry, data.ended)
        heads = {"actor": plain.actor.location.T, "critic": plain.value[None]}
        outputs = jnp.concatenate([heads[head] for tower in self.towers for head in tower.heads])
        return outputs.astype(jnp.float32), self._stacked(plain.carry, len(plain.value))

    def arguments(self, params: Array, data: NetworkInputs) -> tuple[Array, ...]:
        """Return the arrays that every foreign call starts with, as in `NetworkArguments`."""
        xs = [tower.x(data.inputs) for tower in self.towers]
        carry = self._stacked(data.carry, len(xs[0]))
        no_end = jnp.zeros((1, carry.shape[1] * self.network.recurrent), bool)
        ended = no_end if data.ended is None or not self.network.recurrent else data.ended
        return params.astype(jnp.float32), xs[0], xs[-1], carry, ended

    def settings(self) -> dict[str, Any]:
        """Return the attributes of every foreign call. A missing second tower has no layers."""
        first = self.towers[0].encoded()
        second = self.towers[1].encoded() if len(self.towers) > 1 else np.zeros(0, np.int64)
        return {"first": first, "second": second, "instruction_set": self.instruction_set}

    def _stacked(self, carry: PyTree, rows: int) -> Array:
        if not self.network.recurrent:
            return jnp.zeros((len(self.towers), rows, 0), jnp.float32)
        return jnp.stack([carry[tower.part] for tower in self.towers], dtype=jnp.float32)


def _forward(
    passes: Passes, keep: bool, params: Array, data: NetworkInputs
) -> tuple[Computed, Array]:
    """Return the outputs and, with `keep`, the activations that `_backward` needs."""
    rows = len(data.inputs[0])
    kept = rows * sum(floats_kept(tower.encoded()) for tower in passes.towers) if keep else 0

    def kernel(params: Array, data: NetworkInputs) -> tuple[Computed, Array]:
        arguments = passes.arguments(params, data)
        shapes = (sum(x.outputs for x in passes.towers), rows), arguments[3].shape, (kept,)
        outputs, carry, activations = call(FORWARD, shapes, arguments, **passes.settings())
        return (outputs, carry), activations

    def plain(params: Array, data: NetworkInputs) -> tuple[Computed, Array]:
        return passes.reference(params, data), jnp.zeros(kept, jnp.float32)

    results: tuple[Computed, Array] = on_cpu(kernel, plain, params, data)
    return results


def _backward(
    passes: Passes, kept: Array, params: Array, data: NetworkInputs, cotangents: Computed
) -> Array:
    def kernel(kept: Array, params: Array, data: NetworkInputs, cotangents: Computed) -> Array:
        arguments = *passes.arguments(params, data), kept, *cotangents
        return call(BACKWARD, [params.shape], arguments, **passes.settings())[0]

    def plain(_: Array, params: Array, data: NetworkInputs, cotangents: Computed) -> Array:
        reference = shardable(passes.reference)
        return jax.vjp(lambda params: reference(params, data), params)[1](cotangents)[0]

    gradient: Array = on_cpu(kernel, plain, kept, params, data, cotangents)
    return gradient


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _train(passes: Passes, params: Array, data: NetworkInputs) -> Computed:
    return passes.infer(params, data)


def _train_forward(passes: Passes, params: Array, data: NetworkInputs) -> tuple[Computed, tuple]:
    computed, kept = _forward(passes, True, params, data)
    return computed, (kept, params, data)


def _train_backward(
    passes: Passes, residuals: tuple, cotangents: Computed
) -> tuple[Array, NetworkInputs]:
    kept, params, data = residuals
    # The gradient for the inputs is plain JAX. Training never uses it, so the compiler drops it.
    (data_gradient,) = jax.vjp(partial(shardable(passes.reference), params), data)[1](cotangents)
    return _backward(passes, kept, params, data, cotangents), data_gradient


_train.defvjp(_train_forward, _train_backward)


@dataclass(frozen=True)
class FusedNetwork(ActorCritic):
    """An `ActorCritic` whose `apply` and `freeze` call the kernel."""

    instruction_set: str = "baseline"

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        passes, vector = self.passes(params)
        return self._outputs(params, [passes.train(vector, NetworkInputs(inputs, carry, ended))])

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        passes, vector = self.passes(params)
        # With a call for each tower, the compiler can drop one whose output is not used.
        calls = [replace(passes, towers=(tower,)) for tower in passes.towers]

        def apply(inputs: Flat, carry: PyTree) -> Outputs:
            return self._outputs(
                params, [x.infer(vector, NetworkInputs(inputs, carry, None)) for x in calls]
            )

        return apply

    @property
    def plain(self) -> ActorCritic:
        """The same network in plain JAX."""
        return ActorCritic(**{x.name: getattr(self, x.name) for x in fields(ActorCritic)})

    def passes(self, params: Params) -> tuple[Passes, Array]:
        """Return the passes, and `params` flattened as the optimiser has them, to save a copy."""
        plain = self.plain
        vector, unravel = ravel_pytree(params)
        return Passes(plain, plan_towers(plain, params), unravel, self.instruction_set), vector

    def _outputs(self, params: Params, calls: list[Computed]) -> Outputs:
        """Assemble the results of one call, or of the actor's call and then the critic's."""
        heads, carries_by_call = zip(*calls, strict=True)
        location, last = heads[0][: self.actor_size], heads[-1][-1]
        carries = [carry for of_call in carries_by_call for carry in of_call]
        outputs = Outputs(
            ActorOutput(location.T, params["actor"].get("log_std")),
            last if self.has_critic else jnp.zeros_like(last),
            dict(zip(self.initial_carry(), carries, strict=True)) if self.recurrent else (),
        )
        return self.with_std(outputs)


def fused_network(network: Network) -> FusedNetwork:
    """Return a built-in network as the kernel computes it, with the widest instructions."""
    return replace(FusedNetwork(**vars(network)), instruction_set=library.instruction_sets()[0])
