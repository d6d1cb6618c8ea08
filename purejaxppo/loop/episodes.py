"""Episode returns and lengths, followed across rollouts."""

import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import EpisodeLog, Metrics, PyTree, Rollout
from purejaxppo.util.loops import short_scan
from purejaxppo.util.replicas import sum_across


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
