"""From a rollout's rewards to the scale that an update learns them in."""

import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.core.normalize import initial_moments, reward_scale, update_moments
from purejaxppo.core.spikes import track_peak, without_spikes
from purejaxppo.core.types import Metrics, Rollout, TrainState
from purejaxppo.loop.episodes import track_episodes


def prepare_rewards(
    state: TrainState, rollout: Rollout, rewards: Array
) -> tuple[TrainState, Rollout, Metrics]:
    """Log the episodes, and give the rollout these `rewards`, all divided by one number."""
    log, moments, peak = state.episodes, state.return_moments, state.reward_peak
    spikes = jnp.int32(0)
    if moments is not None and peak is not None:
        _, spikes = without_spikes(rewards, moments)
        peak, forget = track_peak(peak, rewards)
        moments = optax.tree.where(forget, initial_moments(jnp.float32(0)), moments)
        log = log._replace(discounted_returns=jnp.where(forget, 0, log.discounted_returns))
        # A quiet rollout's advantages are so small that an entropy bonus would undo the policy.
        ent_coef = jnp.where(peak.quiet > 0, 0, state.hparams["ent_coef"])
        state = state.replace(hparams=state.hparams | {"ent_coef": ent_coef})
    log, returns, of_episodes = track_episodes(log, rollout, rewards, state.hparams["gamma"])
    if moments is not None:
        moments = update_moments(moments, returns)
    state = state.replace(episodes=log, return_moments=moments, reward_peak=peak)
    rollout = rollout._replace(reward=rewards / reward_scale(moments))
    return state, rollout, {**of_episodes, "spikes": spikes}
