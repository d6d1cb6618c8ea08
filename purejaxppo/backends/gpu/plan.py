"""What is fixed when the kernel is compiled: where each layer is, and which loss it has."""

from dataclasses import dataclass

import jax

from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.backends.arrays import parameter_starts
from purejaxppo.core.types import Params

WARPS = 8
# A tower's weights must fit in shared memory, of which sm_86 and sm_89 give a program 99 KB.
MAX_WIDTH, MAX_DEPTH, MAX_OUTPUTS = 64, 3, 32
_REDUCED = (None, "default", "bfloat16", "high", "tensorfloat32")  # XLA uses TF32 for these


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    kernel: int  # where its `[inputs, outputs]` matrix starts in the flat parameters
    bias: int

    @property
    def height(self) -> int:
        return padded(self.inputs)

    @property
    def width(self) -> int:
        return padded(self.outputs)


@dataclass(frozen=True)
class Tower:
    """A shared trunk is one tower with both heads."""

    layers: tuple[Layer, ...]  # the hidden ones, and then the heads
    depth: int  # of the hidden ones
    has_actor: bool
    has_critic: bool


@dataclass(frozen=True)
class Plan:
    first: Tower  # with the actor
    second: Tower | None  # the critic's, if it has its own
    parameters: int
    log_std: int | None  # where it starts, if actions are Gaussian
    masked: bool
    activation: str
    clip_value: bool
    precision: str  # of the products, as `tl.dot` names it
    tile: int = 32  # samples at a time

    @property
    def inputs(self) -> int:
        return self.first.layers[0].inputs

    @property
    def actor(self) -> Layer:
        return self.first.layers[self.first.depth]


def make_plan(
    network: ActorCritic, params: Params, clip_value: bool, precision: str | None
) -> Plan:
    """`precision` is JAX's."""
    starts, arrays = parameter_starts(params), jax.tree.leaves(params)
    shapes = {name: array.shape for name, array in zip(starts, arrays, strict=True)}

    def layer(name: str) -> Layer:
        inputs, outputs = shapes[f"{name}/kernel"]
        return Layer(inputs, outputs, starts[f"{name}/kernel"], starts[f"{name}/bias"])

    def tower(trunk: str, *heads: str) -> Tower:
        depth = len(network.layers.hidden_sizes)
        names = [f"{trunk}/hidden_{i}" for i in range(depth)] + [f"{x}/output" for x in heads]
        return Tower(tuple(map(layer, names)), depth, "actor" in heads, "critic" in heads)

    shared = network.shared_trunk
    return Plan(
        first=tower("shared", "actor", "critic") if shared else tower("actor", "actor"),
        second=None if shared else tower("critic", "critic"),
        parameters=sum(array.size for array in arrays),
        log_std=starts.get("actor/log_std"),
        masked=any(field.is_mask for field in network.observations.fields),
        activation=network.layers.activation,
        clip_value=clip_value,
        precision="tf32" if precision in _REDUCED else "ieee",
    )


def size_obstacle(inputs: int, hidden_sizes: tuple[int, ...], outputs: int) -> str | None:
    if len(hidden_sizes) > MAX_DEPTH or max(hidden_sizes, default=0) > MAX_WIDTH:
        return f"the GPU kernel takes at most {MAX_DEPTH} hidden layers, up to {MAX_WIDTH} wide"
    if inputs > MAX_WIDTH:
        return f"the GPU kernel takes at most {MAX_WIDTH} inputs, not {inputs:,}"
    if outputs > MAX_OUTPUTS:
        return f"the GPU kernel's actor has at most {MAX_OUTPUTS} outputs, not {outputs:,}"
    return None


def padded(size: int) -> int:
    """Triton's arrays have sides that are powers of two, and at least 16 in a product."""
    return max(16, 1 << (size - 1).bit_length())
