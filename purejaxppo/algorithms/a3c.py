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
from purejaxppo.algorithms.objectives import A2CAlgorithm
from purejaxppo.core import sgd
from purejaxppo.core.types import Batch, Metrics, Params, PyTree, Rollout, Targets, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected


class A3CState(NamedTuple):
    stale_params: Params  # for each worker but the last, which has the shared ones themselves


class A3CAlgorithm(A2CAlgorithm):
    def check(self, env: EnvSpec) -> None:
        if env.on_host or env.is_team:
            raise ValueError("algorithm='a3c' is for JAX environments with one agent. Use 'a2c'.")

    def init(self, state: TrainState) -> TrainState:
        copies = [self.settings.workers - 1]
        stale_params = jax.tree.map(lambda x: jax.lax.broadcast(x, copies), state.params)
        return super().init(state).replace(algorithm_state=A3CState(stale_params))

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        def act(params: Params, envs: PyTree, carry: PyTree, key: Array) -> Collected:
            worker = state.replace(envs=envs, carry=carry)
            collected = A2CAlgorithm.collect(self, worker, policy.replace(params=params), key)
            return collected._replace(rollout=collected.rollout._replace(first_carry=()))

        workers = self.settings.workers
        keys = jax.random.split(key, workers) if workers > 1 else key[None]  # one worker is A2C
        envs, carry = self._dealt((state.envs, state.carry), 0)
        each = jax.vmap(act)(_copies(state), envs, carry, keys)
        rollout = _merged(each.rollout, 1)._replace(first_carry=state.carry)
        return Collected(_merged(each.envs, 0), _merged(each.carry, 0), rollout)

    def estimate_advantages(self, state: TrainState, policy: Policy, rollout: Rollout) -> Targets:
        def by_its_critic(params: Params, steps: Rollout, first_carry: PyTree) -> Targets:
            worker, steps = policy.replace(params=params), steps._replace(first_carry=first_carry)
            return A2CAlgorithm.estimate_advantages(self, state, worker, steps)

        steps = self._dealt(rollout._replace(first_carry=()), 1)
        carries = self._dealt(rollout.first_carry, 0)
        return _merged(jax.vmap(by_its_critic)(_copies(state), steps, carries), 1)

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        loss: sgd.Loss = partial(self.loss, policy, state.hparams)
        loss = self.extensions.add_losses(loss, state, policy, batch, key)

        def take_turn(shared: tuple[Params, PyTree], worker: tuple[Params, Batch]) -> PyTree:
            (params, opt_state), (stale_params, samples) = shared, worker
            optimizer = self.backend.optimizer(params)
            result = sgd.descend(
                loss, optimizer, opt_state, samples, None, state.hparams, gradient_at=stale_params
            )
            return (result.params, result.opt_state), (result.params, result.metrics.summary())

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
    """Stack every worker's copy of the parameters."""
    stale = state.algorithm_state.stale_params
    return jax.tree.map(lambda old, x: jnp.concatenate([old, x[None]]), stale, state.params)
