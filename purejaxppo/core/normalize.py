"""Running moments, and the normalisation of observations, rewards and advantages.

Values that are not finite never enter a statistic, and never come out finite: the gradient
steps that they reach are skipped and counted instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.util.replicas import max_across, replica_count, sum_across

EPSILON = 1e-8
_LINEAR_RANGE = 10.0  # standard deviations
_NO_CLIP = 1e30
EARLIER_OBS_CLIP = 10.0  # of the agents in files that don't store their own
_TINIEST = 1e-30
_FACTOR = 1000.0  # ordinary runs stay far below it, so they are left exactly as they are
_QUIET = 30.0  # how many times smaller a rollout's rewards must be than the largest ever
_RARE = 1 / 8  # of the steps; a size that more of them have is the usual one
_CUT_TO = 10.0


class Moments(NamedTuple):
    """The mean and variance of `weight` samples, element by element."""

    mean: Array
    var: Array
    weight: Array
    # For observations: the most standard deviations that `normalize_obs` tells apart. This is
    # as good as infinite, except in agents from older files, which were trained with a clip.
    clip: Array | None = None


def initial_moments(mean: Array) -> Moments:
    """Return a guess with unit variance and no weight, which the first batch replaces."""
    return Moments(mean, jnp.ones_like(mean), jnp.zeros_like(mean))


def for_observations(moments: Moments) -> Moments:
    return moments._replace(clip=jnp.float32(_NO_CLIP))


def settled(moments: Moments) -> Moments:
    """Give them so much weight that no batch moves them."""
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
    """Return what rewards are divided by: the deviation of the discounted return."""
    if return_moments is None:
        return 1.0
    # Returns that hardly vary would otherwise be blown up beyond the critic's reach.
    floor = jnp.square(0.1 * return_moments.mean)
    spread = jnp.maximum(return_moments.var, floor)
    # A fixed epsilon would drown tiny rewards.
    return jnp.sqrt(spread + jnp.where(spread > _TINIEST, jnp.minimum(spread, EPSILON), EPSILON))


def standardize(values: Array, least_std: Array | float = 0.0) -> Array:
    """Subtract the mean of all `values`, and divide by their standard deviation or `least_std`."""
    moments = finite_moments(values.ravel())
    return (values - moments.mean) / (jnp.maximum(jnp.sqrt(moments.var), least_std) + EPSILON)


def without_spikes(values: Array, known: Moments) -> tuple[Array, Array]:
    """Cut down any spikes in `values`, of shape `[num_steps, ...]`, and count them.

    A spike is 1,000 times both the usual size in this rollout and the root mean square of the
    `known` moments. It is cut to 10 times that. Where both are 0, as rewards may be, none is.
    """
    if not (jnp.issubdtype(values.dtype, jnp.floating) and values.size):
        return values, jnp.int32(0)
    rare = max(int(_RARE * len(values)), 1)
    peaks = _peaks(values)
    usual = jax.lax.top_k(peaks, rare + 1)[0][-1] if len(values) > rare else jnp.float32(0)
    usual = jnp.maximum(usual, _root_mean_square(known))
    is_spike = (_sizes(values) > _FACTOR * usual) & (usual > 0)
    cut = jnp.where(is_spike, jnp.sign(values) * _CUT_TO * usual, values)
    return cut.astype(values.dtype), sum_across(is_spike.sum(dtype=jnp.int32))


class RewardPeak(NamedTuple):
    """The largest reward in the normaliser's statistics, and when to forget them because of it.

    A rollout is quiet if its rewards are all 30 times smaller than that peak. The peak may have
    been a glitch, which must be forgotten, or a rare part of the task, which must keep its weight.
    Only time tells them apart, so the normaliser starts afresh at the first quiet rollout, and each
    time that it does so, it becomes twice as patient.
    """

    size: Array
    quiet: Array  # how many quiet rollouts there have been in a row
    patience: Array  # how many the normaliser sits through


def no_peak() -> RewardPeak:
    return RewardPeak(jnp.float32(0), jnp.float32(0), jnp.float32(0))


def track_peak(old: RewardPeak, rewards: Array, known: Moments) -> tuple[RewardPeak, Array]:
    """Return the peak after these rewards, and whether the `known` moments must start afresh."""
    # Moments from a policy or an older file come without a peak. A return sums a few hundred steps.
    old = old._replace(size=jnp.where(old.size > 0, old.size, _root_mean_square(known) / 300))
    size = _peaks(rewards).max()
    quiet = jnp.where(_QUIET * size < old.size, old.quiet + 1, 0)
    quiet = jnp.where(size > 0, quiet, old.quiet)  # rewards that are all 0 have no scale
    forget = quiet > old.patience
    return RewardPeak(
        size=jnp.where(forget, size, jnp.maximum(size, old.size)),
        quiet=jnp.where(forget, 0, quiet),
        patience=jnp.where(forget, 2 * old.patience + 1, old.patience),
    ), forget


def least_advantage_std(peak: RewardPeak | None, moments: Moments | None, count: int) -> Array:
    """Return the least that `count` advantages are divided by, when they are normalised.

    In a quiet rollout it is the standard deviation that one peak would have given them, as GAE
    spreads that over about nine steps. If they were scaled up like any others, the many rollouts
    without a crash would outweigh the few with one, whatever it costs.
    """
    if peak is None:
        return jnp.float32(0)
    with_peak = peak.size / reward_scale(moments) * (9 / (count * replica_count())) ** 0.5
    return jnp.where(peak.quiet > 0, with_peak, 0)


def _root_mean_square(known: Moments) -> Array:
    sizes = jnp.where(known.weight > 0, jnp.sqrt(jnp.square(known.mean) + known.var), 0)
    return jax.lax.stop_gradient(sizes).max()


def _sizes(values: Array) -> Array:
    return jnp.abs(jax.lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0)))


def _peaks(values: Array) -> Array:
    """Return the largest finite size at each step, in all replicas."""
    peaks: Array = max_across(_sizes(values).reshape(len(values), -1).max(axis=1))
    return peaks
