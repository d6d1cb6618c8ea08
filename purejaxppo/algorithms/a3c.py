"""A3C (Mnih et al., 2016), with a fixed schedule in place of threads.

Workers take turns to step the shared parameters, and each then copies them. So every gradient is
`workers - 1` steps stale. Worker `w` has every environment whose index is `w` modulo `workers`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.a2c import policy_gradient
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.facts import Facts
from purejaxppo.algorithms.samples import Samples
from purejaxppo.algorithms.surrogate import surrogate_loss
from purejaxppo.core.types import Hparams, Params, PyTree, Rollout, TrainState
from purejaxppo.loop.rollout import Collected


class A3CState(NamedTuple):
    opt_state: PyTree
    stale: Params  # for each worker but the last, which has the shared parameters themselves


class A3C(Algorithm):
    def start(self, params: Params, hparams: Hparams) -> A3CState:
        stale = jax.tree.map(lambda x: jax.lax.broadcast(x, [self.settings.workers - 1]), params)
        return A3CState(super().start(params, hparams), stale)

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        def act(params: Params, start: PyTree, key: Array) -> Collected:
            own = state.replace(envs=start[0], carry=start[1])
            envs, carry, rollout = Algorithm.collect(self, own, policy.replace(params=params), key)
            return envs, carry, rollout._replace(first_carry=())

        workers = self.settings.workers
        keys = jax.random.split(key, workers) if workers > 1 else key[None]  # then it is A2C's run
        copies = _copies(policy, self.own_state(state.algorithm_state))
        *after, rollout = jax.vmap(act)(copies, self._dealt((state.envs, state.carry), 0), keys)
        return *_merged(after, 0), _merged(rollout, 1)._replace(first_carry=state.carry)

    def judge(self, policy: Policy, own: A3CState, rollout: Rollout, hparams: Hparams) -> Facts:
        def by_own_critic(params: Params, steps: Rollout, first_carry: PyTree) -> Facts:
            steps = steps._replace(first_carry=first_carry)
            return Algorithm.judge(self, policy.replace(params=params), own, steps, hparams)

        steps = self._dealt(rollout._replace(first_carry=()), 1)
        carries = self._dealt(rollout.first_carry, 0)
        return _merged(jax.vmap(by_own_critic)(_copies(policy, own), steps, carries), 1)

    def improve(
        self, policy: Policy, own: A3CState, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        loss = surrogate_loss(policy_gradient, self.config, policy, hparams)

        def take_turn(shared: tuple[Params, PyTree], worker: tuple[Params, Samples]) -> PyTree:
            params, opt_state, metrics = self.descent.steps(
                loss, *shared, worker[1], hparams, stale=worker[0]
            )
            return (params, opt_state), (params, metrics)

        workers = _copies(policy, own), self._dealt(samples, 0)
        (params, opt_state), (copies, each) = jax.lax.scan(
            take_turn, (policy.params, own.opt_state), workers
        )
        metrics = {name: jnp.nanmean(values) for name, values in each.items()}
        metrics["skipped_steps"] = each["skipped_steps"].sum(dtype=jnp.int32)
        return params, A3CState(opt_state, jax.tree.map(lambda x: x[:-1], copies)), metrics

    def _dealt(self, tree: PyTree, axis: int) -> PyTree:
        """The entries along `axis`, dealt out in turn to workers on a new first axis."""

        def deal(x: Array) -> Array:
            size, workers = x.shape[axis], self.settings.workers
            x = x.reshape(*x.shape[:axis], size // workers, workers, *x.shape[axis + 1 :])
            return jnp.moveaxis(x, axis + 1, 0)

        return jax.tree.map(deal, tree)


def _merged(tree: PyTree, axis: int) -> PyTree:
    """The inverse of `_dealt`."""
    return jax.tree.map(
        lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, axis + 1), axis, axis + 2), tree
    )


def _copies(policy: Policy, own: A3CState) -> Params:
    return jax.tree.map(lambda old, x: jnp.concatenate([old, x[None]]), own.stale, policy.params)
