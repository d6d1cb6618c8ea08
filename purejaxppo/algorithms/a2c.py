"""Advantage actor-critic: one gradient step on `log pi * A` for each batch."""

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.samples import Samples
from purejaxppo.algorithms.surrogate import Steps, surrogate_loss
from purejaxppo.core.types import Hparams, Metrics, PyTree


def policy_gradient(steps: Steps) -> tuple[Array, Metrics]:
    return steps.log_prob * steps.advantage, {}


class A2C(Algorithm):
    def improve(
        self, policy: Policy, own: PyTree, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        loss = surrogate_loss(policy_gradient, self.config, policy, hparams)
        return self.descent.steps(loss, policy.params, own, samples, hparams)
