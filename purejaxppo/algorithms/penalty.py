"""PPO with an adaptive KL penalty in place of the clip (Schulman et al., 2017, section 4)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.algorithms.samples import Samples, replay
from purejaxppo.algorithms.surrogate import Steps
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree
from purejaxppo.util.replicas import mean_across

_TOLERANCE = 1.5
_MAX_FACTOR = 2.0**12  # so that a long spell off target is undone in a dozen updates


class PenaltyState(NamedTuple):
    opt_state: PyTree
    factor: Array  # on `algorithm.beta`, which so stays a hyperparameter


class PPOPenalty(PPO):
    def start(self, params: Params, hparams: Hparams) -> PenaltyState:
        return PenaltyState(super().start(params, hparams), jnp.float32(1))

    def objective(self, steps: Steps, hparams: Hparams) -> tuple[Array, Metrics]:
        return steps.ratio * steps.advantage - hparams["algorithm.beta"] * steps.kl, {}

    def improve(
        self, policy: Policy, own: PenaltyState, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        adapted = hparams | {"algorithm.beta": hparams["algorithm.beta"] * own.factor}
        params, opt_state, metrics = super().improve(policy, own.opt_state, samples, adapted, key)

        outputs, old = replay(policy.replace(params=params), samples)
        kl = mean_across(Steps(policy.actions, outputs.actor, old).kl.mean(), self.axes)
        excess = kl / hparams["algorithm.desired_kl"]
        change = jnp.select([excess > _TOLERANCE, excess < 1 / _TOLERANCE], [2.0, 0.5], 1.0)
        factor = jnp.clip(own.factor * change, 1 / _MAX_FACTOR, _MAX_FACTOR).astype(jnp.float32)
        return params, PenaltyState(opt_state, factor), metrics
