"""Advantage estimation."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.replicas import Axes, mean_across


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Generalised advantage estimates for time-major arrays of shape `[T, ...]`.

        delta[t] = rewards[t] + gamma * next_values[t] * (1 - terminated[t]) - values[t]
        A[t] = delta[t] + gamma * gae_lambda * (1 - ended[t]) * A[t + 1]

    A step has `ended` if it is terminated or truncated. `next_values[t]` is the value of the
    observation that step `t` led to, before any reset.
    """
    rewards, values, next_values = map(jnp.asarray, (rewards, values, next_values))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])

    # Selecting, rather than multiplying by 0, keeps a NaN inside its own episode.
    deltas = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values

    def step_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, ended = step
        advantage = delta + jnp.where(ended, 0.0, later * gamma * gae_lambda)
        return advantage, advantage

    last = jnp.zeros_like(deltas, shape=deltas.shape[1:])
    return jax.lax.scan(step_back, last, (deltas, terminated | truncated), reverse=True)[1]


def explained_variance(values: Array, targets: Array, axes: Axes = ()) -> Array:
    """`1 - Var(targets - values) / Var(targets)`; NaN where the targets don't vary."""
    chex.assert_equal_shape([values, targets])
    both = (targets, targets - values)
    means = mean_across([x.mean() for x in both], axes)
    variance, unexplained = mean_across(
        [jnp.square(x - mean).mean() for x, mean in zip(both, means, strict=True)], axes
    )
    return jnp.where(variance > 0, 1 - unexplained / variance, jnp.nan)
