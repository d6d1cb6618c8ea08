"""Generalised advantage estimation, and the normalisation of advantages."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.core.normalize import EPSILON, finite_moments
from purejaxppo.util.loops import short_scan
from purejaxppo.util.replicas import mean_across


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Compute generalised advantage estimates (Schulman et al., 2016) for time-major arrays.

        delta[t] = rewards[t] + gamma * next_values[t] * (1 - terminated[t]) - values[t]
        A[t] = delta[t] + gamma * gae_lambda * (1 - (terminated[t] | truncated[t])) * A[t + 1]

    Args:
        rewards: `[T, ...]`, as are the next four.
        values: The value of the observation before each step.
        next_values: The value of the observation that each step led to, before any reset.
        terminated: Where the task ended, so that nothing more is earned.
        truncated: Where a time limit cut the episode off.
        gamma: The discount: a scalar, or an array with as many axes as `rewards`. In a two-player
            zero-sum game, pass `-gamma` where the other player moves next.
        gae_lambda: From one-step TD at 0 to Monte Carlo at 1.

    Returns:
        The advantages `A`, of shape `[T, ...]`.

    Examples:
        >>> zeros, ends = jnp.zeros(3), jnp.array([False, True, False])
        >>> gae(jnp.ones(3), zeros, zeros, ends, ends, gamma=0.5, gae_lambda=1.0).tolist()
        [1.5, 1.0, 1.0]
    """
    deltas, ended = td_residuals(rewards, values, next_values, terminated, truncated, gamma)

    def step_back(later: Array, delta: Array, ended: Array, gamma: ArrayLike = gamma) -> tuple:
        advantage = delta + jnp.where(ended, 0.0, later * gamma * gae_lambda)
        return advantage, advantage

    last = jnp.zeros_like(deltas, shape=deltas.shape[1:])
    by_step = [jnp.broadcast_to(gamma, deltas.shape)] if jnp.ndim(gamma) else []
    steps = deltas, ended, *by_step
    return short_scan(lambda later, step: step_back(later, *step), last, steps, reverse=True)[1]


def td_residuals(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
) -> tuple[Array, Array]:
    """Return `delta` as in `gae`, and where an episode ended."""
    rewards, values, next_values = map(jnp.asarray, (rewards, values, next_values))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    if jnp.ndim(gamma) not in (0, rewards.ndim):  # broadcasting would align it with the last axes
        raise ValueError(
            f"gamma must be a scalar or have the {rewards.ndim} axes of rewards, but its shape is "
            f"{jnp.shape(gamma)}. For one discount at each step, pass gamma[:, None]."
        )
    # Selecting, rather than multiplying by 0, keeps a NaN inside its own episode.
    deltas = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    return deltas, terminated | truncated


def standardize(values: Array, min_std: Array | float = 0.0) -> Array:
    """Subtract the mean of all `values`, and divide by their standard deviation or `min_std`."""
    moments = finite_moments(values.ravel())
    return (values - moments.mean) / (jnp.maximum(jnp.sqrt(moments.var), min_std) + EPSILON)


def explained_variance(values: Array, targets: Array) -> Array:
    """Compute `1 - Var(targets - values) / Var(targets)`, or NaN if the targets don't vary."""
    chex.assert_equal_shape([values, targets])
    both = (targets, targets - values)
    means = mean_across([x.mean() for x in both])
    variance, unexplained = mean_across(
        [jnp.square(x - mean).mean() for x, mean in zip(both, means, strict=True)]
    )
    return jnp.where(variance > 0, 1 - unexplained / variance, jnp.nan)
