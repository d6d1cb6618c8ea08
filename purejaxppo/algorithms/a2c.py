"""Advantage actor-critic: one gradient step on `log pi * A` for each batch."""

from functools import partial

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.surrogate import Surrogate
from purejaxppo.core.types import Hparams, Metrics, TrainState
from purejaxppo.loop.batch import Batch
from purejaxppo.loop.steps import Steps


class A2C(Surrogate):
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        return steps.log_prob * steps.advantage

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, hparams: Hparams, key: Array
    ) -> tuple[TrainState, Metrics]:
        loss = self.extensions.add_losses(partial(self.loss, policy, hparams), state, policy, key)
        params, opt_state, metrics = self.backend.minibatch_steps(
            loss, state.params, state.opt_state, batch, None, hparams
        )
        return state.replace(params=params, opt_state=opt_state), metrics.summary()
