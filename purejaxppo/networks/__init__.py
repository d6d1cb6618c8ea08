"""Networks, behind a contract that doesn't mention Flax."""

from collections.abc import Callable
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

    def freeze(self, params: Params) -> Callable[[Array], tuple[ActorOutput, Array]]:
        """`apply` for a loop that only acts: work that depends on `params` alone is done here."""

    def initial_carry(self) -> PyTree:
        """The memory at the start of an episode; empty for a feed-forward network."""
