"""Environments with several agents. To the trainer, each agent is one more row of the batch."""

from dataclasses import dataclass

import jax
from jax import Array

from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs.info import numbers_in
from purejaxppo.envs.protocol import Team, Wrapper
from purejaxppo.envs.spec import EnvSpec, Outcome


class FirstAgent(Wrapper):
    """A team's first agent as an ordinary environment, so that `check.py` can trace it."""

    auto_reset = False

    def __init__(self, team: Team) -> None:
        self.wrapped, self.name = team, team.name

    def reset(self, key: Array, params: PyTree) -> PyTree:
        obs, state = self.wrapped.reset(key, params)
        return _first(obs), state

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        actions = jax.tree.map(lambda x: jax.lax.broadcast(x, [self.wrapped.size]), action)
        obs, state, *outcome, info = self.wrapped.step(key, state, actions, params)
        return _first(obs), state, *_first(outcome), info


@dataclass(frozen=True, eq=False)
class TeamSpec(EnvSpec):
    """The spec of a `Team`.

    Observations, actions and outcomes have `num_envs * agents` rows, in which the agents of one
    environment are adjacent. The states still have one row for each environment.
    """

    env: Team

    is_team = True

    @property
    def agents(self) -> int:
        return self.env.size

    def info_numbers(self) -> list[str]:
        return numbers_in(self._first_info(FirstAgent(self.env)), (self.agents,))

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
