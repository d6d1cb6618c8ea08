"""A3C (Mnih et al., 2016), with a fixed schedule in place of threads.

Workers take turns to step the shared parameters, and each then copies them. So every gradient is
`workers - 1` steps stale. Worker `w` has every environment whose index is `w` modulo `workers`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.objectives import A2C
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree, Rollout, TrainState
from purejaxppo.loop.batch import Batch, Targets
from purejaxppo.loop.rollout import Collected


class A3CState(NamedTuple):
    stale_params: Params  # for each worker but the last, which has the shared ones themselves


class A3C(A2C):
    def init(self, state: TrainState) -> TrainState:
        copies = [self.settings.workers - 1]
        stale_params = jax.tree.map(lambda x: jax.lax.broadcast(x, copies), state.params)
        return super().init(state).replace(algorithm_state=A3CState(stale_params))

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        def act(params: Params, start: PyTree, key: Array) -> Collected:
            worker = state.replace(envs=start[0], carry=start[1])
            envs, carry, rollout = A2C.collect(self, worker, policy.replace(params=params), key)
            return envs, carry, rollout._replace(first_carry=())

        workers = self.settings.workers
        keys = jax.random.split(key, workers) if workers > 1 else key[None]  # then it is A2C's run
        copies = _copies(state)
        *after, rollout = jax.vmap(act)(copies, self._dealt((state.envs, state.carry), 0), keys)
        return *_merged(after, 0), _merged(rollout, 1)._replace(first_carry=state.carry)

    def estimate_advantages(
        self, state: TrainState, policy: Policy, rollout: Rollout, hparams: Hparams
    ) -> Targets:
        def by_its_critic(params: Params, steps: Rollout, first_carry: PyTree) -> Targets:
            worker, steps = policy.replace(params=params), steps._replace(first_carry=first_carry)
            return A2C.estimate_advantages(self, state, worker, steps, hparams)

        steps = self._dealt(rollout._replace(first_carry=()), 1)
        carries = self._dealt(rollout.first_carry, 0)
        return _merged(jax.vmap(by_its_critic)(_copies(state), steps, carries), 1)

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, hparams: Hparams, key: Array
    ) -> tuple[TrainState, Metrics]:
        loss = self.extensions.add_losses(partial(self.loss, policy, hparams), state, policy, key)

        def take_turn(shared: tuple[Params, PyTree], worker: tuple[Params, Batch]) -> PyTree:
            params, opt_state, metrics = self.backend.minibatch_steps(
                loss, *shared, worker[1], None, hparams, gradient_at=worker[0]
            )
            return (params, opt_state), (params, metrics.summary())

        (params, opt_state), (copies, each) = jax.lax.scan(
            take_turn, (state.params, state.opt_state), (_copies(state), self._dealt(batch, 0))
        )
        metrics = {name: jnp.nanmean(values) for name, values in each.items()}
        metrics["skipped_steps"] = each["skipped_steps"].sum(dtype=jnp.int32)
        stale = A3CState(jax.tree.map(lambda x: x[:-1], copies))
        return state.replace(params=params, opt_state=opt_state, algorithm_state=stale), metrics

    def _dealt(self, tree: PyTree, axis: int) -> PyTree:
        """Deal the entries along `axis` out in turn to workers on a new first axis."""

        def deal(x: Array) -> Array:
            size, workers = x.shape[axis], self.settings.workers
            x = x.reshape(*x.shape[:axis], size // workers, workers, *x.shape[axis + 1 :])
            return jnp.moveaxis(x, axis + 1, 0)

        return jax.tree.map(deal, tree)


def _merged(tree: PyTree, axis: int) -> PyTree:
    """Undo `_dealt`."""
    return jax.tree.map(
        lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, axis + 1), axis, axis + 2), tree
    )


def _copies(state: TrainState) -> Params:
    stale = state.algorithm_state.stale_params
    return jax.tree.map(lambda old, x: jnp.concatenate([old, x[None]]), stale, state.params)
