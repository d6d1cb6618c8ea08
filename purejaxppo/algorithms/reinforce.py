"""REINFORCE (Williams, 1992): whole episodes, and a moving average in place of a critic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.a2c import A2C
from purejaxppo.algorithms.descent import Improved
from purejaxppo.algorithms.facts import Facts
from purejaxppo.algorithms.samples import Samples
from purejaxppo.core.advantages import gae
from purejaxppo.core.normalize import EPSILON
from purejaxppo.core.types import Hparams, Params, PyTree, Rollout, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected, collect_episodes
from purejaxppo.util.replicas import mean_across


class ReinforceState(NamedTuple):
    opt_state: PyTree
    baseline: Array  # NaN until there has been a batch


class REINFORCE(A2C):
    def check(self, env: EnvSpec) -> None:
        limit, steps = env.time_limit, self.config.num_steps
        if limit is not None and limit > steps:
            raise ValueError(
                f"algorithm='reinforce' learns from whole episodes, so num_steps={steps} must "
                f"cover the environment's time limit. Set num_steps={limit}."
            )

    def start(self, params: Params, hparams: Hparams) -> ReinforceState:
        return ReinforceState(super().start(params, hparams), jnp.float32(jnp.nan))

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        return collect_episodes(self.env, state, policy, key, self.config.num_steps)

    def judge(
        self, policy: Policy, own: ReinforceState, rollout: Rollout, hparams: Hparams
    ) -> Facts:
        assert rollout.counted is not None
        rewards = jnp.where(rollout.counted, rollout.reward, 0)
        if self.settings.returns == "total":
            returns = jnp.where(rollout.counted, rewards.sum(0), 0)
        else:
            zeros, ended = jnp.zeros_like(rewards), rollout.ended
            returns = gae(rewards, zeros, zeros, ended, ended, hparams["gamma"], 1.0)
        weight = rollout.counted / self._mean(rollout.counted)
        advantages = returns - self._baseline(own, self._mean(weight * returns))
        if self.config.normalize_advantages:  # but not centred, which would undo the baseline
            advantages /= jnp.sqrt(self._mean(weight * jnp.square(advantages))) + EPSILON
        return Facts(
            rollout.action, rollout.log_prob, rollout.actor, None, advantages, returns, weight
        )

    def improve(
        self, policy: Policy, own: ReinforceState, samples: Samples, hparams: Hparams, key: Array
    ) -> Improved:
        params, opt_state, metrics = super().improve(policy, own.opt_state, samples, hparams, key)
        mean = self._mean(samples.facts.weight * samples.facts.target)
        baseline = self._baseline(own, mean)
        baseline += hparams["algorithm.baseline_rate"] * (mean - baseline)
        baseline = jax.lax.select(jnp.isfinite(baseline), baseline, own.baseline)
        return params, ReinforceState(opt_state, baseline), metrics

    def _baseline(self, own: ReinforceState, batch_mean: Array) -> Array:
        return jnp.where(jnp.isnan(own.baseline), batch_mean, own.baseline)

    def _mean(self, values: Array) -> Array:
        mean: Array = mean_across(values.mean(dtype=jnp.float32), self.axes)
        return mean
