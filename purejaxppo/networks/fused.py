"""The built-in MLP, computed by the fused kernel from the same parameter tree."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from purejaxppo.kernels import MLPKernel
from purejaxppo.networks.mlp import MLP
from purejaxppo.types import ActorOutput, Params, PyTree


@dataclass(frozen=True)
class FusedMLP:
    plain: MLP
    instruction_set: str

    def init(self, key: Array, features: Array) -> Params:
        return self.plain.init(key, features)

    def apply(self, params: Params, features: Array) -> tuple[ActorOutput, Array]:
        # In the optimiser's own order, so that XLA passes its vector on without a copy.
        packed = _pack(params["shared"], params["actor"], params["critic"])
        outputs = self._kernel(self.plain.action_size, 1).train(packed, features)
        return ActorOutput(outputs[:-1].T, params["actor"].get("log_std")), outputs[-1]

    def freeze(self, params: Params) -> Callable[[Array], tuple[ActorOutput, Array]]:
        actor_params = _pack(params["shared"], params["actor"])
        critic_params = _pack(params["shared"], params["critic"])

        # Two calls, so that the compiler can drop the one whose output is not used.
        def apply(features: Array) -> tuple[ActorOutput, Array]:
            location = self._kernel(self.plain.action_size).infer(actor_params, features)
            value = self._kernel(1).infer(critic_params, features)
            return ActorOutput(location.T, params["actor"].get("log_std")), value[0]

        return apply

    def initial_carry(self) -> PyTree:
        return self.plain.initial_carry()

    def _kernel(self, *heads: int) -> MLPKernel:
        plain = self.plain
        return MLPKernel(
            plain.hidden_sizes, heads, plain.shared_trunk, plain.activation, self.instruction_set
        )


def _pack(*parts: PyTree) -> Array:
    """The layers of `parts`, from input to output, as the one vector that the kernel reads."""
    arrays = []
    for part in parts:
        in_order = [*(f"hidden_{index}" for index in range(len(part))), "output"]
        for name in (name for name in in_order if name in part):
            bias, kernel = part[name]["bias"], part[name]["kernel"]
            if kernel.shape[1:] != bias.shape:  # once packed, a transposed kernel would pass
                raise ValueError(
                    f"The layer {name} has a kernel of shape {kernel.shape} and a bias of shape "
                    f"{bias.shape}, but they must be [inputs, outputs] and [outputs]."
                )
            arrays += [bias, kernel.ravel()]
    return jnp.concatenate(arrays, dtype=jnp.float32)
