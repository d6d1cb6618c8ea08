"""The terms of PPO's objective, element by element."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def clipped_objective(ratio: ArrayLike, advantages: ArrayLike, clip_eps: ArrayLike) -> Array:
    """Compute `min(ratio * A, clip(ratio, 1 - clip_eps, 1 + clip_eps) * A)`, which PPO maximises.

    Args:
        ratio: Each action's probability now, over that when it was taken. The result has its shape.
        advantages: `A`, of the same shape.
        clip_eps: How far the ratio may leave 1 and still gain.

    Examples:
        >>> clipped_objective(jnp.array([2.0, 2.0]), jnp.array([1.0, -1.0]), 0.25).tolist()
        [1.25, -2.0]
    """
    ratio, advantages = jnp.asarray(ratio), jnp.asarray(advantages)
    if ratio.ndim and advantages.ndim:
        # Shapes [N] and [N, 1] would broadcast silently to [N, N].
        chex.assert_equal_rank([ratio, advantages])
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return jnp.minimum(ratio * advantages, clipped * advantages)


def clipped_value_error(values: Array, old_values: Array, targets: Array, clip_eps: Array) -> Array:
    """Take the worse squared error: of `values`, or of those held within `clip_eps` of the old."""
    chex.assert_equal_shape([values, old_values, targets])
    clipped = old_values + jnp.clip(values - old_values, -clip_eps, clip_eps)
    return jnp.maximum(jnp.square(values - targets), jnp.square(clipped - targets))


def approx_kl(log_ratio: Array) -> Array:
    """Compute `ratio - 1 - log(ratio)`, which is never negative and estimates KL(old, new)."""
    return jnp.expm1(log_ratio) - log_ratio
