"""REINFORCE (Williams, 1992): whole episodes, and a moving average in place of a critic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.objectives import A2CAlgorithm
from purejaxppo.core.advantages import gae
from purejaxppo.core.carries import repeated
from purejaxppo.core.normalize import EPSILON
from purejaxppo.core.spikes import min_advantage_std
from purejaxppo.core.types import Batch, Hparams, Metrics, Params, Rollout, Targets, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rollout import Collected
from purejaxppo.util.errors import refuse_if_new
from purejaxppo.util.replicas import mean_across


class ReinforceState(NamedTuple):
    baseline: Array  # NaN until there has been a batch


class ReinforceAlgorithm(A2CAlgorithm):
    def check(self, env: EnvSpec) -> None:
        if env.is_game:
            raise ValueError("algorithm='reinforce' has one baseline, so it can't play two sides.")
        limit, steps = env.time_limit, self.config.num_steps
        if limit is not None and limit > steps:
            refuse_if_new(
                f"algorithm='reinforce' learns from whole episodes, so num_steps={steps} must "
                f"cover the environment's time limit. Set num_steps={limit}."
            )

    def init(self, state: TrainState) -> TrainState:
        return super().init(state).replace(algorithm_state=ReinforceState(jnp.float32(jnp.nan)))

    def collect(self, state: TrainState, policy: Policy, key: Array) -> Collected:
        """Reset every environment, and count only its first episode, cut off at `num_steps`."""
        reset_key, key = jax.random.split(key)
        count = len(state.envs.obs[0])
        env = self.extensions.environment(state)
        envs = env.reset(jax.random.split(reset_key, count), state.env_params)
        envs = envs._replace(pool=state.envs.pool)
        state = state.replace(envs=envs, carry=repeated(policy.network.initial_carry(), count))
        collected = super().collect(state, policy, key)
        rollout = collected.rollout
        rollout = rollout._replace(truncated=rollout.truncated.at[-1].set(True))
        rollout = rollout._replace(counted=rollout.ended.cumsum(0) == rollout.ended)
        return collected._replace(rollout=rollout)

    def estimate_advantages(self, state: TrainState, policy: Policy, rollout: Rollout) -> Targets:
        assert rollout.counted is not None
        rewards = jnp.where(rollout.counted, rollout.reward, 0)
        if self.settings.returns == "total":
            returns = jnp.where(rollout.counted, rewards.sum(0), 0)
        else:
            zeros, ended = jnp.zeros_like(rewards), rollout.ended
            returns = gae(rewards, zeros, zeros, ended, ended, state.hparams["gamma"], 1.0)
        weight = rollout.counted / _mean(rollout.counted)
        advantages = returns - _baseline(state, _mean(weight * returns))
        if self.config.normalize_advantages:  # but not centred, which would undo the baseline
            size = jnp.sqrt(_mean(weight * jnp.square(advantages)))
            least = min_advantage_std(state, advantages.size)
            advantages /= jnp.maximum(size, least) + EPSILON
        return Targets(advantages, returns, weight=weight)

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        loss, metrics = super().loss(policy, hparams, params, minibatch)
        weight = minibatch.transposed().weight
        return loss * weight, {name: values * weight for name, values in metrics.items()}

    def learn(
        self, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        state, metrics = super().learn(state, policy, batch, key)
        mean = _mean(batch.weight * batch.target)
        baseline = _baseline(state, mean)
        baseline += state.hparams["algorithm.baseline_rate"] * (mean - baseline)
        baseline = jax.lax.select(jnp.isfinite(baseline), baseline, state.algorithm_state.baseline)
        return state.replace(algorithm_state=ReinforceState(baseline)), metrics


def _baseline(state: TrainState, batch_mean: Array) -> Array:
    baseline = state.algorithm_state.baseline
    return jnp.where(jnp.isnan(baseline), batch_mean, baseline)


def _mean(values: Array) -> Array:
    mean: Array = mean_across(values.mean(dtype=jnp.float32))
    return mean
