"""A rollout's rewards: the returns of its episodes, and the scale that an update learns them in."""

import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.core.normalize import (
    initial_moments,
    reward_scale,
    track_peak,
    update_moments,
    without_spikes,
)
from purejaxppo.core.types import EpisodeLog, Metrics, PyTree, Rollout, TrainState
from purejaxppo.util.loops import short_scan
from purejaxppo.util.replicas import sum_across


def prepare_rewards(
    state: TrainState, rollout: Rollout, rewards: Array
) -> tuple[TrainState, Rollout, Metrics]:
    """Log the episodes, and give the rollout these `rewards`, all divided by one number."""
    log, moments, peak = state.episodes, state.return_moments, state.reward_peak
    spikes = jnp.int32(0)
    if moments is not None and peak is not None:
        _, spikes = without_spikes(rewards, moments)
        peak, forget = track_peak(peak, rewards, moments)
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


def empty_log(num_envs: int) -> EpisodeLog:
    zeros, unknown = jnp.zeros(num_envs, jnp.float32), jnp.float32(jnp.nan)
    return EpisodeLog(zeros, zeros, jnp.zeros(num_envs, jnp.int32), unknown, unknown)


def track_episodes(
    log: EpisodeLog, rollout: Rollout, learned_from: Array, gamma: Array
) -> tuple[EpisodeLog, Array, Metrics]:
    """Return the log after `rollout`, each step's running discounted return, and the metrics.

    That return is of the rewards `learned_from`. The metrics are of the environment's own.
    """

    def step(totals: PyTree, transition: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        (returns, discounted, lengths), (reward, learned, ended) = totals, transition
        totals = (returns + reward, gamma * discounted + learned, lengths + 1)
        return tuple(jnp.where(ended, 0, total) for total in totals), totals

    # A game's return is its first player's.
    rewards = rollout.reward if rollout.side is None else rollout.reward * rollout.side
    under_way = (log.returns, log.discounted_returns, log.lengths)
    under_way, (returns, discounted, lengths) = short_scan(
        step, under_way, (rewards, learned_from, rollout.ended)
    )
    ended = rollout.completed
    mean_return = mean_or(log.mean_return, returns, ended & jnp.isfinite(returns))
    mean_length = mean_or(log.mean_length, lengths, ended)
    metrics = {
        "episode_return": mean_return,
        "episode_length": mean_length,
        "episodes": sum_across(ended.sum(dtype=jnp.int32)),
    }
    return EpisodeLog._make((*under_way, mean_return, mean_length)), discounted, metrics


def mean_or(fallback: Array, values: Array, chosen: Array) -> Array:
    count = chosen.sum(dtype=jnp.float32)
    total = jnp.where(chosen, values, 0).sum(dtype=jnp.float32)
    count, total = sum_across((count, total))
    return jnp.where(count > 0, total / jnp.maximum(count, 1), fallback)
