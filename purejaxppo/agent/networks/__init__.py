"""Networks, behind a contract that doesn't mention Flax."""

from collections.abc import Callable
from typing import Protocol

from jax import Array

from purejaxppo.core.types import Flat, Outputs, Params, PyTree


class Network(Protocol):
    """An actor and a critic. It is hashable, and equal to any network with the same settings.

    Inputs have one row for each observation, and a carry one for each episode. Callers drop the
    outputs that they don't need, and the compiler then drops their work.
    """

    @property
    def recurrent(self) -> bool: ...

    @property
    def has_critic(self) -> bool:
        """Without one, the values that it gives mean nothing."""

    def with_critic(self, has_critic: bool) -> "Network": ...

    def in_bfloat16(self) -> "Network":
        """Return the same network, with its large products in bfloat16. All else stays float32."""

    def init(self, key: Array, inputs: Flat) -> Params:
        """Return new parameters, under the keys `"actor"`, `"critic"` and `"shared"`."""

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Take one step, or several if a recurrent network is given `ended`, `[steps, episodes]`.

        The rows are then time-major, and the carry starts again after each step that ended.
        """

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
        """Return what it offers to an extension's loss, with a row for each observation."""

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        """Return `apply` for a loop that only acts, with the work on `params` alone done here."""

    def initial_carry(self) -> PyTree:
        """Return the memory at the start of one episode; empty for a feed-forward network."""
