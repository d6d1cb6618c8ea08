"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import Algorithm
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.samples import Samples
from purejaxppo.algorithms.surrogate import Steps, surrogate_loss
from purejaxppo.core.losses import approx_kl, clipped_objective
from purejaxppo.core.types import Hparams, Metrics, PyTree


class PPO(Algorithm):
    def objective(self, steps: Steps, hparams: Hparams) -> tuple[Array, Metrics]:
        clipped = {"clip_fraction": jnp.abs(steps.ratio - 1) > hparams["clip_eps"]}
        return clipped_objective(steps.ratio, steps.advantage, hparams["clip_eps"]), clipped

    def improve(
        self, policy: Policy, own: PyTree, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        """Epochs of minibatch steps, until `approx_kl` passes `target_kl`."""

        def watched(steps: Steps) -> tuple[Array, Metrics]:
            objective, metrics = self.objective(steps, hparams)
            return objective, {"approx_kl": approx_kl(steps.log_ratio), **metrics}

        loss = surrogate_loss(watched, self.config, policy, hparams)
        indices = self.descent.minibatches(samples, key)
        return self.descent.steps(loss, policy.params, own, samples, hparams, indices)
