"""Inverse RL in one call."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config
from purejaxppo.core.types import Metrics, TrainState
from purejaxppo.loop.validation import check_is_state
from purejaxppo.rewards.adversarial import AIRL, GAIL, Discriminator
from purejaxppo.rewards.model import RewardModel
from purejaxppo.train import make_trainer, whole_run


def imitate(
    config: Config | Mapping[str, Any], key: Array, hparams: Mapping[str, Any] | None = None
) -> tuple[Policy, RewardModel, Metrics]:
    """Train by inverse RL, and return the policy, the learned reward and the metrics.

    Args:
        config: Its `reward` is `GAIL(...)` or `AIRL(...)`.
        key: One random key.
        hparams: As for `Trainer.init`.

    Examples:
        >>> imitating = config.replace(reward=rewards.GAIL(demonstrations))
        >>> agent, reward, metrics = jax.jit(lambda key: rewards.imitate(imitating, key))(key)
        >>> metrics["discriminator_loss"].shape
        (2,)
    """
    trainer = make_trainer(config)
    if not isinstance(trainer.config.reward, GAIL | AIRL):
        raise ValueError("imitate needs a config with reward=GAIL(...) or reward=AIRL(...).")
    state, metrics = whole_run(trainer, key, hparams, None)
    return trainer.policy(state), learned_reward(state), metrics


def learned_reward(state: TrainState) -> RewardModel:
    """Return the `RewardModel` that GAIL or AIRL has learned so far.

    Args:
        state: A `TrainState` of a config with one of them.

    Examples:
        >>> imitator = make_trainer(config.replace(reward=rewards.AIRL(demonstrations)))
        >>> rewards.learned_reward(jax.jit(imitator.init)(key))(obs=jnp.zeros(4)).shape
        ()
    """
    check_is_state(state)
    if not isinstance(known := state.extensions.common.get("reward"), Discriminator):
        raise ValueError("This state was not trained with reward=GAIL(...) or reward=AIRL(...).")
    return known.model
