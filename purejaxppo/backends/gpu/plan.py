"""The GPU kernel's compile-time constants: where each layer's parameters are, and the loss."""

from dataclasses import dataclass

import jax

from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.backends.arrays import parameter_starts
from purejaxppo.core.types import Params

WARPS = 8
# A tower's weights must fit in shared memory, of which sm_86 and sm_89 give a program 99 KB.
MAX_WIDTH, MAX_DEPTH, MAX_OUTPUTS = 64, 3, 32
# The values of JAX's matmul precision for which XLA uses TF32.
_REDUCED = (None, "default", "bfloat16", "high", "tensorfloat32")


@dataclass(frozen=True)
class DenseLayout:
    """A dense layer. `height` and `width` are its inputs and outputs, padded for Triton."""

    inputs: int
    outputs: int
    kernel: int  # the offset of the `[inputs, outputs]` matrix in the flat parameters
    bias: int  # the offset of the bias

    @property
    def height(self) -> int:
        return padded(self.inputs)

    @property
    def width(self) -> int:
        return padded(self.outputs)


@dataclass(frozen=True)
class TowerLayout:
    """An actor, a critic, or a shared trunk with both heads."""

    layers: tuple[DenseLayout, ...]  # the hidden layers, and then the heads
    depth: int  # the number of hidden layers
    has_actor: bool
    has_critic: bool


@dataclass(frozen=True)
class TritonPlan:
    """All that the kernel is specialised for, apart from the sizes of the batch."""

    first: TowerLayout  # the tower with the actor's head
    second: TowerLayout | None  # the critic's tower, or None with a shared trunk
    parameters: int  # the length of the flat parameters
    log_std: int | None  # its offset in them, or None if actions are discrete
    masked: bool
    activation: str
    clip_value: bool
    precision: str  # of the products, as `tl.dot` names it
    tile: int = 32  # the number of samples that go through the layers together

    @property
    def inputs(self) -> int:
        return self.first.layers[0].inputs

    @property
    def actor(self) -> DenseLayout:
        return self.first.layers[self.first.depth]


def make_plan(
    network: ActorCritic, params: Params, clip_value: bool, precision: str | None
) -> TritonPlan:
    """Describe an MLP to the kernel. `precision` is JAX's default matmul precision."""
    starts, arrays = parameter_starts(params), jax.tree.leaves(params)
    shapes = {name: array.shape for name, array in zip(starts, arrays, strict=True)}

    def layer(name: str) -> DenseLayout:
        inputs, outputs = shapes[f"{name}/kernel"]
        return DenseLayout(inputs, outputs, starts[f"{name}/kernel"], starts[f"{name}/bias"])

    def tower(trunk: str, *heads: str) -> TowerLayout:
        depth = len(network.layers.hidden_sizes)
        names = [f"{trunk}/hidden_{i}" for i in range(depth)] + [f"{x}/output" for x in heads]
        return TowerLayout(tuple(map(layer, names)), depth, "actor" in heads, "critic" in heads)

    shared = network.shared_trunk
    return TritonPlan(
        first=tower("shared", "actor", "critic") if shared else tower("actor", "actor"),
        second=None if shared else tower("critic", "critic"),
        parameters=sum(array.size for array in arrays),
        log_std=starts.get("actor/log_std"),
        masked=any(field.is_mask for field in network.observations.fields),
        activation=network.layers.activation,
        clip_value=clip_value,
        precision="tf32" if precision in _REDUCED else "ieee",
    )


def why_too_large(inputs: int, hidden_sizes: tuple[int, ...], outputs: int) -> str | None:
    """Return why an MLP of these sizes doesn't fit the kernel, or None if it does."""
    if len(hidden_sizes) > MAX_DEPTH or max(hidden_sizes, default=0) > MAX_WIDTH:
        return f"the GPU kernel takes at most {MAX_DEPTH} hidden layers, up to {MAX_WIDTH} wide"
    if inputs > MAX_WIDTH:
        return f"the GPU kernel takes at most {MAX_WIDTH} inputs, not {inputs:,}"
    if outputs > MAX_OUTPUTS:
        return f"the GPU kernel's actor has at most {MAX_OUTPUTS} outputs, not {outputs:,}"
    return None


def padded(size: int) -> int:
    """Round up to a power of two of at least 16, which `tl.dot` needs of every dimension."""
    return max(16, 1 << (size - 1).bit_length())
