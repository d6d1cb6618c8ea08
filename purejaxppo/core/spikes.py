"""Spikes: rare values so far beyond all others that they would swamp a normaliser for good."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.normalize import Moments
from purejaxppo.util.replicas import max_across, sum_across

_FACTOR = 1000.0  # ordinary runs stay far below it, so they are left exactly as they are
_RARE = 1 / 8  # of the steps; a size that more of them have is the usual one
_CUT_TO = 10.0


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
    so_far = jnp.where(known.weight > 0, jnp.sqrt(jnp.square(known.mean) + known.var), 0)
    usual = jnp.maximum(usual, jax.lax.stop_gradient(so_far).max())
    is_spike = (_sizes(values) > _FACTOR * usual) & (usual > 0)
    cut = jnp.where(is_spike, jnp.sign(values) * _CUT_TO * usual, values)
    return cut.astype(values.dtype), sum_across(is_spike.sum(dtype=jnp.int32))


class RewardPeak(NamedTuple):
    """The largest reward in the normaliser's statistics, and when to forget them because of it.

    A rollout is quiet if its rewards are all 1,000 times smaller than that peak. The peak may have
    been a glitch, which must be forgotten, or a rare part of the task, which must keep its weight.
    Only time tells them apart, so the normaliser starts afresh at the first quiet rollout, and each
    time that it does so, it becomes twice as patient.
    """

    size: Array
    quiet: Array  # how many quiet rollouts there have been in a row
    patience: Array  # how many the normaliser sits through


def no_peak() -> RewardPeak:
    return RewardPeak(jnp.float32(0), jnp.float32(0), jnp.float32(0))


def track_peak(old: RewardPeak, rewards: Array) -> tuple[RewardPeak, Array]:
    """Return the peak after these rewards, and whether the normaliser must start afresh."""
    size = _peaks(rewards).max()
    quiet = jnp.where(_FACTOR * size < old.size, old.quiet + 1, 0)
    quiet = jnp.where(size > 0, quiet, old.quiet)  # rewards that are all 0 have no scale
    forget = quiet > old.patience
    return RewardPeak(
        size=jnp.where(forget, size, jnp.maximum(size, old.size)),
        quiet=jnp.where(forget, 0, quiet),
        patience=jnp.where(forget, 2 * old.patience + 1, old.patience),
    ), forget


def least_advantage_std(peak: RewardPeak | None) -> Array | float:
    """Return the least that advantages are divided by, when they are normalised.

    A quiet rollout's small advantages must stay small. Scaled up like any others, the many
    rollouts without a crash would outweigh the few with one, whatever it costs.
    """
    return 0.0 if peak is None else jnp.where(peak.quiet > 0, 1.0, 0.0).astype(jnp.float32)


def _sizes(values: Array) -> Array:
    return jnp.abs(jax.lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0)))


def _peaks(values: Array) -> Array:
    """Return the largest finite size at each step, in all replicas."""
    peaks: Array = max_across(_sizes(values).reshape(len(values), -1).max(axis=1))
    return peaks
