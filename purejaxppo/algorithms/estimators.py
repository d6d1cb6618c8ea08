"""Advantage estimators other than plain GAE."""

from typing import Any

from jax import Array

from purejaxppo.config import NStep, part_settings
from purejaxppo.core.advantages import gae, n_step
from purejaxppo.core.normalize import reward_scale
from purejaxppo.core.types import Hparams, Rollout, TrainState
from purejaxppo.loop.turns import own_turn_gae


def other_advantages(
    choice: Any,
    state: TrainState,
    rollout: Rollout,
    steps: tuple[Array, Array, Array, Array, Array],
    hparams: Hparams,
) -> Array:
    """Estimate as `Config.advantage` says. `steps` holds the first five arguments of `gae`."""
    gamma = hparams["gamma"]
    if isinstance(settings := part_settings("advantage", choice), NStep):
        return n_step(*steps, rollout.discount(gamma), settings.steps)
    gae_lambda = hparams["gae_lambda"] if choice == "gae" else {"td": 0, "monte_carlo": 1}[choice]
    if rollout.waiter is None:
        return gae(*steps, rollout.discount(gamma), gae_lambda)
    _, values, next_values, _, _ = steps
    scale = reward_scale(state.return_moments)
    return own_turn_gae(rollout, values, next_values, scale, gamma, gae_lambda)
