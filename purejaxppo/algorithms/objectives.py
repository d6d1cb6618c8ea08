"""PPO's loss with other objectives: A2C's, a KL penalty (Schulman et al., 2017), a user's own."""

from abc import abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import with_distribution
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.base import GradientDescent, replay
from purejaxppo.algorithms.ppo import approx_kl, value_error
from purejaxppo.config import traced_values
from purejaxppo.config.parts import with_numbers
from purejaxppo.core.types import ActorOutput, Batch, Hparams, Metrics, Params, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.minibatch import Steps
from purejaxppo.util.errors import name_of, summarize
from purejaxppo.util.replicas import mean_across

_TOLERANCE = 1.5
_MAX_FACTOR = 2.0**12  # so that a long spell off target is undone in a dozen updates
_CHECK_BATCH = 7


class Surrogate(GradientDescent):
    """An actor-critic loss. A subclass writes `objective`, and keeps PPO's other terms."""

    @abstractmethod
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        """Return what to maximise at each step."""

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        new, old = replay(policy, params, minibatch)
        steps = Steps(policy.actions, new.actor, old)
        loss = policy_loss = -self.objective(steps, hparams)
        metrics = {"policy_loss": policy_loss}
        if old.value is not None:
            clip_eps = hparams["clip_eps"] if self.config.clip_value else None
            metrics["value_loss"] = value_error(new.value, old, clip_eps)
            loss += hparams["vf_coef"] * metrics["value_loss"]
        metrics["entropy"] = steps.entropy
        if "target_kl" not in self.config.ignored_fields:
            metrics["approx_kl"] = approx_kl(steps.log_ratio)
        return loss - hparams["ent_coef"] * steps.entropy, metrics


class A2CAlgorithm(Surrogate):
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        return steps.log_prob * steps.advantage

    def minibatches(self, batch: Batch, key: Array) -> None:
        return None  # one gradient step on the whole batch


class PenaltyState(NamedTuple):
    beta_factor: Array  # a factor on `algorithm.beta`, so that beta itself can still be swept


class PenaltyAlgorithm(Surrogate):
    def init(self, state: TrainState) -> TrainState:
        return super().init(state).replace(algorithm_state=PenaltyState(jnp.float32(1)))

    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        return steps.ratio * steps.advantage - hparams["algorithm.beta"] * steps.kl

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Learn under the adapted beta, then double or halve it if the KL is off target."""
        hparams, factor = state.hparams, state.algorithm_state.beta_factor
        adapted = hparams | {"algorithm.beta": hparams["algorithm.beta"] * factor}
        state, metrics = super().learn(state.replace(hparams=adapted), policy, batch, key)

        new, old = replay(policy, state.params, batch)
        kl = mean_across(policy.actions.kl(old.actor, new.actor).mean())
        excess = kl / hparams["algorithm.desired_kl"]
        change = jnp.select([excess > _TOLERANCE, excess < 1 / _TOLERANCE], [2.0, 0.5], 1.0)
        factor = jnp.clip(factor * change, 1 / _MAX_FACTOR, _MAX_FACTOR).astype(jnp.float32)
        return state.replace(hparams=hparams, algorithm_state=PenaltyState(factor)), metrics


class CustomObjective(Surrogate):
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        objective: Array = with_numbers("algorithm", self.settings, hparams).objective(steps)
        return objective

    def check(self, env: EnvSpec) -> None:
        def on_a_minibatch(hparams: Hparams) -> Array:
            actions = with_distribution(env.default_actions, self.config.distribution)
            zeros = jnp.zeros(_CHECK_BATCH)
            actor = ActorOutput(*[jnp.zeros((_CHECK_BATCH, actions.size))] * 2)
            old = Batch((), actions.sample(actor, 0.0), zeros, actor, zeros, zeros)
            return self.objective(Steps(actions, actor, old), hparams)

        contract = f"{name_of(self.settings)}.objective(steps) must give one number for each step"
        try:
            result = jax.eval_shape(on_a_minibatch, traced_values(self.config))
        except Exception as error:
            raise ValueError(f"{contract}, but it raised {summarize(error)}") from error
        if (got := getattr(result, "shape", result)) != (_CHECK_BATCH,):
            raise ValueError(f"{contract}, but for {_CHECK_BATCH} steps it gave the shape {got}.")
