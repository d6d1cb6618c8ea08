"""What is known of each step of a rollout. It stays fixed through an update's epochs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config, NStep, part_settings
from purejaxppo.core.advantages import explained_variance, gae, n_step
from purejaxppo.core.normalize import standardize
from purejaxppo.core.types import ActorOutput, Hparams, Rollout
from purejaxppo.loop.values import rollout_values
from purejaxppo.util.replicas import Axes

_FIXED_LAMBDAS = {"td": 0.0, "monte_carlo": 1.0}


class Facts(NamedTuple):
    """The compiler drops those that a loss doesn't read."""

    action: Array
    log_prob: Array
    actor: ActorOutput  # that drew the action
    value: Array | None
    advantage: Array
    target: Array
    weight: Array | None = None  # with mean 1, if the steps don't count alike


def judged_by_critic(
    config: Config, policy: Policy, rollout: Rollout, hparams: Hparams, axes: Axes
) -> Facts:
    values, next_values = rollout_values(policy, rollout)
    terminated = rollout.terminated if config.bootstrap_truncation else rollout.ended
    steps = rollout.reward, values, next_values, terminated, rollout.truncated
    if isinstance(estimator := part_settings("advantage", config.advantage), NStep):
        advantages = n_step(*steps, hparams["gamma"], estimator.steps)
    else:
        gae_lambda = _FIXED_LAMBDAS.get(config.advantage, hparams["gae_lambda"])
        advantages = gae(*steps, hparams["gamma"], gae_lambda)
    targets = advantages + values
    if config.normalize_advantages:
        advantages = standardize(advantages, axes)
    return Facts(rollout.action, rollout.log_prob, rollout.actor, values, advantages, targets)


def explained_variance_of(facts: Facts, axes: Axes) -> Array:
    if facts.value is None:
        return jnp.float32(jnp.nan)
    return explained_variance(facts.value, facts.target, axes)
