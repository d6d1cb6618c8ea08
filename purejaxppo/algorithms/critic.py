"""Gradient steps on the critic's own weights, which leave the policy as it is."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.descent import Descent, Improved
from purejaxppo.algorithms.samples import Samples, replay
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree


@dataclass(frozen=True)
class CriticSteps:
    """They have their own optimiser, since a shared one's momentum would move the actor."""

    descent: Descent
    count: int

    def init(self, params: Params, hparams: Hparams) -> PyTree:
        if not jax.tree.leaves(params["critic"]):
            raise ValueError(
                "TRPO and extra_critic_steps train the critic alone, but this network has no "
                "weights that are only the critic's. Start those layers' names with 'critic'."
            )
        return self.descent.init(params["critic"], hparams)

    def improve(
        self, policy: Policy, opt_state: PyTree, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        def loss(critic: PyTree, minibatch: Samples) -> tuple[Array, Metrics]:
            params = {**policy.params, "critic": critic}
            outputs, old = replay(policy.replace(params=params), minibatch)
            error = jnp.square(outputs.value - old.target)
            return error, {"value_loss": error}

        indices = self.descent.minibatches(samples, key, self.count)
        critic, opt_state, metrics = self.descent.steps(
            loss, policy.params["critic"], opt_state, samples, hparams, indices
        )
        return {**policy.params, "critic": critic}, opt_state, metrics
