"""`TeamNetwork`: a copy of one network for each team, behind the interface of a single one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.networks import Network
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import Flat, Outputs, Params, PyTree

_PARTS = ("actor", "critic", "shared")


@dataclass(frozen=True)
class TeamNetwork:
    """A `Network` that gives each observation to the network of its agent's team.

    Each part of the parameters has an entry for each team. To act, every team's network runs on
    every row, as the rows may come in any order. To learn, each runs on its own: see `TeamPPO`.

    Attributes:
        member: The network that each team has a copy of.
        teams: Pairs of a team's name and the indices of its agents.
    """

    member: Network
    teams: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def observations(self) -> Observations:
        return self.member.observations

    @property
    def recurrent(self) -> bool:
        return self.member.recurrent

    @property
    def has_critic(self) -> bool:
        return self.member.has_critic

    def with_critic(self, has_critic: bool) -> "TeamNetwork":
        return replace(self, member=self.member.with_critic(has_critic))

    def in_bfloat16(self) -> "TeamNetwork":
        return replace(self, member=self.member.in_bfloat16())

    def initial_carry(self) -> PyTree:
        return self.member.initial_carry()

    def init(self, key: Array, inputs: Flat) -> Params:
        keys = jax.random.split(key, len(self.teams))
        return self.joined([self.member.init(key, inputs) for key in keys])

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        each = [self.member.apply(own, inputs, carry, ended) for own in self.split(params)]
        return self._chosen(inputs, [_with_a_std_for_each_row(x) for x in each])

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
        each = [self.member.features(own, inputs, carry, ended) for own in self.split(params)]
        return self._chosen(inputs, each)

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        frozen = [self.member.freeze(own) for own in self.split(params)]

        def apply(inputs: Flat, carry: PyTree) -> Outputs:
            each = [_with_a_std_for_each_row(forward(inputs, carry)) for forward in frozen]
            return self._chosen(inputs, each)

        return apply

    def split(self, params: Params) -> list[Params]:
        """Return each team's parameters, as `member` takes them."""
        return [{part: params[part][name] for part in _PARTS} for name, _ in self.teams]

    def joined(self, each: Sequence[Params]) -> Params:
        """Undo `split`."""
        by_name = {name: own for (name, _), own in zip(self.teams, each, strict=True)}
        return {part: {name: own[part] for name, own in by_name.items()} for part in _PARTS}

    def _chosen(self, inputs: Flat, each: Sequence[PyTree]) -> Any:
        """Take each row of the results from those of its agent's team."""
        paths = [field.path for field in self.observations.fields]
        agent = inputs[paths.index(("agent",))][:, -1]  # the last of any history

        def choose(*of_teams: Array) -> Array:
            chosen = of_teams[0]
            # A sequence's carry has only as many rows as its first step.
            own_agent = jnp.expand_dims(agent[: len(chosen)], range(1, chosen.ndim))
            for (_, members), own in zip(self.teams[1:], of_teams[1:], strict=True):
                is_member = (own_agent[..., None] == np.array(members, np.int32)).any(-1)
                chosen = jnp.where(is_member, own, chosen)
            return chosen

        return jax.tree.map(choose, *each)


def each_network(network: Network, params: Params) -> tuple[Network, list[Params]]:
    """Return one team's network, and every team's parameters. Without teams there is one set."""
    if isinstance(network, TeamNetwork):
        return network.member, network.split(params)
    return network, [params]


def _with_a_std_for_each_row(outputs: Outputs) -> Outputs:
    shape = outputs.actor.location.shape
    return outputs._replace(actor=jax.tree.map(lambda x: jnp.broadcast_to(x, shape), outputs.actor))
