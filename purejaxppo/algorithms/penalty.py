"""PPO with an adaptive KL penalty in place of the clip (Schulman et al., 2017, section 4)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.surrogate import Surrogate
from purejaxppo.core.types import Hparams, Metrics, TrainState
from purejaxppo.loop.batch import Batch, replay
from purejaxppo.loop.steps import Steps
from purejaxppo.util.replicas import mean_across

_TOLERANCE = 1.5
_MAX_FACTOR = 2.0**12  # so that a long spell off target is undone in a dozen updates


class PenaltyState(NamedTuple):
    beta_factor: Array  # on `algorithm.beta`, which so stays a hyperparameter


class PPOPenalty(Surrogate):
    def init(self, state: TrainState) -> TrainState:
        return super().init(state).replace(algorithm_state=PenaltyState(jnp.float32(1)))

    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        return steps.ratio * steps.advantage - hparams["algorithm.beta"] * steps.kl

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, hparams: Hparams, key: Array
    ) -> tuple[TrainState, Metrics]:
        factor = state.algorithm_state.beta_factor
        adapted = hparams | {"algorithm.beta": hparams["algorithm.beta"] * factor}
        state, metrics = super().learn(state, policy, batch, adapted, key)

        new, old = replay(policy, state.params, batch)
        kl = mean_across(policy.actions.kl(old.actor, new.actor).mean())
        excess = kl / hparams["algorithm.desired_kl"]
        change = jnp.select([excess > _TOLERANCE, excess < 1 / _TOLERANCE], [2.0, 0.5], 1.0)
        factor = jnp.clip(factor * change, 1 / _MAX_FACTOR, _MAX_FACTOR).astype(jnp.float32)
        return state.replace(algorithm_state=PenaltyState(factor)), metrics
