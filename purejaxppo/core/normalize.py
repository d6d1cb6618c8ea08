"""Running moments, and the normalisation of observations and rewards.

Values that are not finite never enter a statistic, and never come out finite: the gradient
steps that they reach are skipped and counted instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.util.replicas import sum_across

EPSILON = 1e-8
_LINEAR_RANGE = 10.0  # standard deviations
_NO_CLIP = 1e30
EARLIER_OBS_CLIP = 10.0  # of the agents in files that don't store their own
_TINIEST = 1e-30


class Moments(NamedTuple):
    """The mean and variance of `weight` samples, element by element."""

    mean: Array
    var: Array
    weight: Array
    # For observations: where `normalize_obs` clips, in standard deviations. It is as good as
    # infinite, except in agents from older files, which were trained with a clip.
    clip: Array | None = None


def initial_moments(mean: Array) -> Moments:
    """Return a guess with unit variance and no weight, which the first batch replaces."""
    return Moments(mean, jnp.ones_like(mean), jnp.zeros_like(mean))


def for_observations(moments: Moments) -> Moments:
    return moments._replace(clip=jnp.float32(_NO_CLIP))


def settled(moments: Moments) -> Moments:
    """Freeze the moments, by giving them so much weight that no batch moves them."""
    return moments._replace(weight=jnp.full_like(moments.weight, 1e30))


def finite_moments(samples: Array) -> Moments:
    """Return the moments of the finite entries along the first axis, in all replicas."""
    samples = samples.astype(jnp.float32)
    finite = jnp.isfinite(samples)
    count, total = sum_across(
        (finite.sum(0, dtype=samples.dtype), jnp.where(finite, samples, 0).sum(0))
    )
    divisor = jnp.maximum(count, 1)
    mean = total / divisor
    var = sum_across(jnp.square(jnp.where(finite, samples - mean, 0)).sum(0)) / divisor
    return Moments(mean, var, count)


def update_moments(old: Moments, samples: Array) -> Moments:
    """Add `samples` of shape `[..., *old.mean.shape]`, by Chan's pairwise formula."""
    batch = finite_moments(samples.reshape(-1, *old.mean.shape))
    count = old.weight + batch.weight
    share = batch.weight / jnp.maximum(count, 1)
    shift = batch.mean - old.mean
    mean = old.mean + share * shift
    var = (1 - share) * (old.var + share * jnp.square(shift)) + share * batch.var
    # Finite samples can still overflow when squared.
    usable = jnp.isfinite(mean) & jnp.isfinite(var)
    mean, var, count = optax.tree.where(usable, (mean, var, count), (old.mean, old.var, old.weight))
    return Moments(mean, var, count, old.clip)


def normalize_obs(features: Array, moments: Moments | None) -> Array:
    """Standardise each feature. Beyond 10 standard deviations, it grows as a logarithm.

    So an outlier can't swamp the network, and yet two rare values don't become one, as they would
    under a clip.
    """
    if moments is None:
        return features
    assert moments.clip is not None
    features = features.astype(jnp.float32)
    scaled = (features - moments.mean) * jax.lax.rsqrt(moments.var + EPSILON)
    scaled = jnp.clip(scaled, -moments.clip, moments.clip)
    linear = jnp.clip(scaled, -_LINEAR_RANGE, _LINEAR_RANGE)
    tail = jnp.sign(scaled) * jnp.log(1 + jnp.abs(scaled - linear))
    return jnp.where(jnp.isfinite(features), linear + tail, jnp.nan)


def reward_scale(return_moments: Moments | None) -> Array | float:
    """Return what rewards are divided by: the standard deviation of the discounted return."""
    if return_moments is None:
        return 1.0
    # Returns that hardly vary would otherwise be blown up beyond the critic's reach.
    floor = jnp.square(0.1 * return_moments.mean)
    spread = jnp.maximum(return_moments.var, floor)
    # A fixed epsilon would drown tiny rewards.
    return jnp.sqrt(spread + jnp.where(spread > _TINIEST, jnp.minimum(spread, EPSILON), EPSILON))


def mean_or(fallback: Array, values: Array, chosen: Array) -> Array:
    """Return the mean of the `chosen` values in all replicas, or `fallback` if none is chosen."""
    count = chosen.sum(dtype=jnp.float32)
    total = jnp.where(chosen, values, 0).sum(dtype=jnp.float32)
    count, total = sum_across((count, total))
    return jnp.where(count > 0, total / jnp.maximum(count, 1), fallback)
