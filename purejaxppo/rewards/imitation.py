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
    """Train a config whose `reward` is `GAIL(...)` or `AIRL(...)`."""
    trainer = make_trainer(config)
    if not isinstance(trainer.config.reward, GAIL | AIRL):
        raise ValueError("imitate needs a config with reward=GAIL(...) or reward=AIRL(...).")
    state, metrics = whole_run(trainer, key, hparams, None)
    return trainer.policy(state), learned_reward(state), metrics


def learned_reward(state: TrainState) -> RewardModel:
    """The reward that GAIL or AIRL has learned so far."""
    check_is_state(state)
    if not isinstance(known := state.reward_state.common, Discriminator):
        raise ValueError("This state was not trained with reward=GAIL(...) or reward=AIRL(...).")
    return known.model
