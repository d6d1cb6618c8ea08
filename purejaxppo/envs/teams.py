"""Environments with several agents, which the trainer sees as so many more rows."""

from abc import ABC, abstractmethod
from typing import Any

import jax
from jax import Array

from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs.spec import EnvSpec, Outcome


class Team(ABC):
    """An environment whose observations, actions, rewards and ends have the agents on a first axis.

    Its spaces are one agent's, and all agents' episodes end together.
    """

    auto_reset = False
    size: int

    @abstractmethod
    def reset(self, key: Array, params: PyTree) -> PyTree: ...

    @abstractmethod
    def step(self, key: Array, state: PyTree, actions: PyTree, params: PyTree) -> PyTree: ...

    @abstractmethod
    def with_central_critic(self) -> "Team":
        """Return it with what all the agents see, as each one's privileged observation."""


class FirstAgent:
    """A team as an environment for one agent, which the usual checks can trace."""

    def __init__(self, team: Team) -> None:
        self.wrapped = team

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def reset(self, key: Array, params: PyTree) -> PyTree:
        obs, state = self.wrapped.reset(key, params)
        return _first(obs), state

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        actions = jax.tree.map(lambda x: jax.lax.broadcast(x, [self.wrapped.size]), action)
        obs, state, *outcome, info = self.wrapped.step(key, state, actions, params)
        return _first(obs), state, *_first(outcome), info


class TeamSpec(EnvSpec):
    """An environment's agents have neighbouring rows. Its state stays one entry."""

    is_team = True

    @property
    def agents(self) -> int:
        return int(self.env.size)

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        envs = super().reset(keys[:: self.agents], params)
        return envs._replace(obs=_as_rows(envs.obs))

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        obs, actions = jax.tree.map(
            lambda x: x.reshape(len(x) // self.agents, self.agents, *x.shape[1:]),
            (envs.obs, actions),
        )
        envs, outcome = super().step(
            keys[:: self.agents], envs._replace(obs=obs), actions, params, restart=restart
        )
        return envs._replace(obs=_as_rows(envs.obs)), _as_rows(outcome)


def _as_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)
