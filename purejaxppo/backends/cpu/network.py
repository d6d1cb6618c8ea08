"""The built-in MLP, computed by the fused kernel from the same parameter tree."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.backends.cpu.mlp import MLPKernel
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree


@dataclass(frozen=True)
class FusedMLP(ActorCritic):
    instruction_set: str = "baseline"

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        # In the optimiser's own order, so that XLA passes its vector on without a copy.
        packed = _pack(params["shared"], params["actor"], params["critic"])
        size = self.action_size
        outputs = self._kernel(size, *[1] * self.has_critic).train(packed, self._features(inputs))
        actor = ActorOutput(outputs[:size].T, params["actor"].get("log_std"))
        return Outputs(actor, outputs[-1], ())

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        actor_params = _pack(params["shared"], params["actor"])
        critic_params = _pack(params["shared"], params["critic"]) if self.has_critic else None

        # Two calls, so that the compiler can drop the one whose output is not used.
        def apply(inputs: Flat, carry: PyTree) -> Outputs:
            features = self._features(inputs)
            location = value = self._kernel(self.action_size).infer(actor_params, features)
            if critic_params is not None:
                value = self._kernel(1).infer(critic_params, features)
            return Outputs(ActorOutput(location.T, params["actor"].get("log_std")), value[0], ())

        return apply

    def _features(self, inputs: Flat) -> Array:
        pairs = zip(self.observations.fields, inputs, strict=True)
        return jnp.concatenate([field.features(x) for field, x in pairs if not field.is_mask], 1)

    def _kernel(self, *heads: int) -> MLPKernel:
        hidden, activation = self.layers.hidden_sizes, self.layers.activation
        return MLPKernel(hidden, heads, self.shared_trunk, activation, self.instruction_set)


def _pack(*parts: PyTree) -> Array:
    """Join the layers of `parts`, from input to output, into the vector that the kernel reads."""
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
