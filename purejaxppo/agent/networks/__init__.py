"""`Network`, the interface through which training sees a built-in network or a user's module."""

from collections.abc import Callable
from typing import Protocol

from jax import Array

from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import Flat, Outputs, Params, PyTree


class Network(Protocol):
    """An actor and a critic, as pure functions of their parameters.

    A network is hashable, and equal to any other with the same settings. Inputs have one row for
    each observation, and a carry has one row for each episode. `apply` computes every output:
    callers ignore those that they don't need, and the compiler then removes the work.
    """

    @property
    def observations(self) -> Observations:
        """The layout of the inputs, after any normalisation."""

    @property
    def recurrent(self) -> bool:
        """Whether the network has a carry."""

    @property
    def has_critic(self) -> bool:
        """Whether the value output means anything."""

    def with_critic(self, has_critic: bool) -> "Network":
        """Return the same network, with or without its critic."""

    def in_bfloat16(self) -> "Network":
        """Return the same network, with its large products in bfloat16. All else stays float32."""

    def init(self, key: Array, inputs: Flat) -> Params:
        """Return new parameters, under the keys `"actor"`, `"critic"` and `"shared"`."""

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        """Compute the actor's output, the value and the next carry.

        Args:
            params: As from `init`.
            inputs: Flattened observations, with one batch axis.
            carry: The recurrent state before the first step, or `()`.
            ended: `[steps, episodes]`, for a recurrent network to run over whole sequences. The
                rows of `inputs` are then time-major, and the carry is reset after each step that
                ended an episode. Without `ended`, the network takes one step.
        """

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
        """Return what an extension's loss gets as `features`, with a row for each observation."""

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        """Return a one-step `apply` for fixed parameters, to call in a loop that only acts.

        Any work that depends on `params` alone is done here, and so outside the loop.
        """

    def initial_carry(self) -> PyTree:
        """Return the recurrent state at the start of one episode, or `()` if there is none."""
