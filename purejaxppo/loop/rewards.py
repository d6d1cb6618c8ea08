"""From a rollout's rewards to the scale that an update learns them in."""

import jax.numpy as jnp
from jax import Array

from purejaxppo.core.normalize import reward_scale, update_moments
from purejaxppo.core.spikes import without_spikes
from purejaxppo.core.types import Metrics, Rollout, TrainState
from purejaxppo.loop.episodes import track_episodes


def prepare_rewards(
    state: TrainState, rollout: Rollout, rewards: Array
) -> tuple[TrainState, Rollout, Metrics]:
    """Log the episodes, and give the rollout these `rewards`, normalised and without spikes."""
    moments, spikes, gamma = state.return_moments, jnp.int32(0), state.hparams["gamma"]
    if moments is not None:
        rewards, spikes = without_spikes(rewards, moments)
    log, returns, of_episodes = track_episodes(state.episodes, rollout, rewards, gamma)
    if moments is not None:
        moments = update_moments(moments, returns)
    rollout = rollout._replace(reward=rewards / reward_scale(moments))
    metrics = {**of_episodes, "spikes": spikes}
    return state.replace(episodes=log, return_moments=moments), rollout, metrics
