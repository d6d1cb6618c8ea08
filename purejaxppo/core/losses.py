"""The terms of PPO's objective, element by element."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def clipped_objective(ratio: ArrayLike, advantages: ArrayLike, clip_eps: ArrayLike) -> Array:
    """`min(ratio * A, clip(ratio, 1 - clip_eps, 1 + clip_eps) * A)`, to be maximised."""
    ratio, advantages = jnp.asarray(ratio), jnp.asarray(advantages)
    if ratio.ndim and advantages.ndim:
        # Shapes [N] and [N, 1] would broadcast silently to [N, N].
        chex.assert_equal_rank([ratio, advantages])
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return jnp.minimum(ratio * advantages, clipped * advantages)


def clipped_value_error(values: Array, old_values: Array, targets: Array, clip_eps: Array) -> Array:
    """The larger squared error of `values` and of `values` held within `clip_eps` of the old."""
    chex.assert_equal_shape([values, old_values, targets])
    clipped = old_values + jnp.clip(values - old_values, -clip_eps, clip_eps)
    return jnp.maximum(jnp.square(values - targets), jnp.square(clipped - targets))


def approx_kl(log_ratio: Array) -> Array:
    """`ratio - 1 - log(ratio)`: never negative, and its mean estimates KL(old, new)."""
    return jnp.expm1(log_ratio) - log_ratio
