"""Networks, behind a contract that doesn't mention Flax."""

from typing import Protocol

from jax import Array

from purejaxppo.types import ActorOutput, Params, PyTree


class Network(Protocol):
    """An actor and a critic. It is hashable, and equal to any network with the same settings.

    Callers drop the output that they don't need, and the compiler then drops its work.
    """

    def init(self, key: Array, features: Array) -> Params:
        """New parameters, under the keys `"actor"`, `"critic"` and `"shared"`."""

    def apply(self, params: Params, features: Array) -> tuple[ActorOutput, Array]:
        """The actor's output and the value, for features of shape `[batch, size]`."""

    def initial_carry(self) -> PyTree:
        """The memory at the start of an episode; empty for a feed-forward network."""
