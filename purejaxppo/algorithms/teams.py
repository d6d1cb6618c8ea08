"""PPO for several teams. Each takes PPO's own steps, on its own rows of the rollout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.networks.teams import TeamNetwork, each_network
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.core.types import Batch, Metrics, PyTree, Rollout, Targets, TrainState
from purejaxppo.extensions.chain import Extensions
from purejaxppo.loop.setup import Setup


class TeamPPO(PPO):
    """Each team has its own optimiser and gradient clip, and normalises its own advantages."""

    def __init__(self, setup: Setup, extensions: Extensions) -> None:
        super().__init__(setup, extensions)
        assert isinstance(setup.network, TeamNetwork)
        self._network, self._players = setup.network, setup.players

    def init(self, state: TrainState) -> TrainState:
        each = zip(self._players.members, self._network.split(state.params), strict=True)
        return state.replace(opt_state={x: self.init_optimizer(state, own) for x, own in each})

    def estimate_advantages(self, state: TrainState, policy: Policy, rollout: Rollout) -> Targets:
        width = rollout.reward.shape[1]
        self._players.check_shares(width // self.env.agents, policy.network.recurrent)
        zeros = jnp.zeros_like(rollout.reward)
        targets = Targets(zeros, zeros, zeros)
        for team, own_policy in self._policies(policy).items():
            rows = np.flatnonzero(np.resize(self._players.learners[team], width))
            own = _taken(rollout._replace(first_carry=()), rows, axis=1)
            own = own._replace(first_carry=_taken(rollout.first_carry, rows, axis=0))
            estimated = super().estimate_advantages(state, own_policy, own)
            targets = jax.tree.map(lambda x, y, rows=rows: x.at[:, rows].set(y), targets, estimated)
        return targets

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        params, opt_state, each = [], {}, []
        for index, (team, own_policy) in enumerate(self._policies(policy).items()):
            rows = np.flatnonzero(np.resize(self._players.learners[team], batch.size))
            own = state.replace(params=own_policy.params, opt_state=state.opt_state[team])
            own_key = jax.random.fold_in(key, index)
            own, metrics = super().learn(own, own_policy, _taken(batch, rows, axis=0), own_key)
            params.append(own.params)
            opt_state[team] = own.opt_state
            each.append(metrics)
        metrics = jax.tree.map(lambda *x: jnp.stack(x).mean(), *each)
        metrics["skipped_steps"] = sum(x["skipped_steps"] for x in each)
        return state.replace(params=self._network.joined(params), opt_state=opt_state), metrics

    def _policies(self, policy: Policy) -> dict[str, Policy]:
        network, each = each_network(policy.network, policy.params)
        policies = [policy.replace(network=network, params=own) for own in each]
        return dict(zip(self._players.members, policies, strict=True))


def _taken(tree: PyTree, rows: np.ndarray, axis: int) -> Any:
    return jax.tree.map(lambda x: jnp.take(x, rows, axis, mode="clip"), tree)
