"""From one score for each response to an advantage for each token.

A token's reward is `-kl_coef * (log pi - log pi_ref)`, the last token also gets the score, and
nothing is discounted. Every array is `[batch, length]`, and `mask` is False after EOS.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.core.advantages import gae, standardize


def token_rewards(scores: Array, penalties: Array | float, mask: Array) -> Array:
    return jnp.where(mask, _is_last(mask) * scores[:, None] - penalties, 0)


def against_values(rewards: Array, values: Array, mask: Array, gae_lambda: ArrayLike) -> Array:
    """Estimate advantages with GAE. A response terminates at its last token, even if cut off."""
    ends = _is_last(mask) | ~mask
    arrays = rewards, values, jnp.roll(values, -1, axis=1), ends, jnp.zeros_like(ends)
    rewards, values, next_values, terminated, truncated = (x.T for x in arrays)
    advantages = gae(rewards, values, next_values, terminated, truncated, 1.0, gae_lambda)
    return jnp.where(mask, advantages.T, 0)


def against_group(returns: Array, mask: Array, group_size: int) -> Array:
    """Give each token its response's return, less the mean of the other responses to its prompt.

    That is the leave-one-out baseline of Kool et al. (2019). It doesn't depend on the response, so
    it adds no bias. Each `group_size` rows in turn share a prompt.
    """
    groups = returns.reshape(-1, group_size)
    others = (groups.sum(1, keepdims=True) - groups).ravel() / (group_size - 1)
    values = jnp.broadcast_to(others[:, None], mask.shape)
    return against_values(token_rewards(returns, 0.0, mask), values, mask, 1.0)


def standardized(advantages: Array, mask: Array, min_std: Array | float) -> Array:
    """Standardise over the tokens up to EOS. `standardize` leaves NaN out of its moments."""
    return jnp.where(mask, standardize(jnp.where(mask, advantages, jnp.nan), min_std), 0)


def _is_last(mask: Array) -> Array:
    return jnp.arange(mask.shape[1]) == mask.sum(1, keepdims=True) - 1
