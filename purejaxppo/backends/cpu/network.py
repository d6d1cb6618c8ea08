"""A built-in network, computed by the kernel from the same parameter tree."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.passes import Computed, Data, Passes
from purejaxppo.backends.cpu.towers import plan_towers
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree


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
    return FusedNetwork(**vars(network) | {"instruction_set": library.instruction_sets()[0]})
