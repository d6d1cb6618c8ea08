"""Guards that keep one huge value from ruining a normaliser's statistics.

An outlier observation is limited before it enters the observation moments. An outlier reward is
never cut, but it inflates the variance that all rewards are scaled by. It may be a glitch, which
the moments should forget, or a rare part of the task, such as a crash, which must keep its weight.

To tell them apart, the state tracks the largest absolute reward, the *peak*. A rollout is *quiet*
if all its rewards are under 1/30 of the peak. The first quiet rollout resets the moments. Later
resets need 2, 4, 8, ... quiet rollouts in a row, so an outlier that recurs stays in the moments.
Until a reset, a quiet rollout's advantages aren't scaled up, and it has no entropy bonus.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.core.normalize import Moments, initial_moments, reward_scale
from purejaxppo.core.types import RewardPeak, TrainState
from purejaxppo.util.replicas import max_across, replica_count, sum_across

_SPIKE = 1000.0  # times the usual size. Ordinary runs stay far below it, and are left as they are.
_QUIET = 30.0  # how many times smaller than the peak a quiet rollout's rewards are
_RARE = 1 / 8  # of the steps. A size that more of them reach is the usual one.
_CUT_TO = 10.0  # times the usual size


def watch_for_spikes(state: TrainState, rewards: Array) -> tuple[TrainState, Array]:
    """Track the peak reward, restart the return moments if it is time to, and count the spikes."""
    log, moments, peak = state.episodes, state.return_moments, state.reward_peak
    if moments is None or peak is None:
        return state, jnp.int32(0)
    _, spikes = without_spikes(rewards, moments)
    peak, forget = track_peak(peak, rewards, moments)
    # A quiet rollout's advantages are so small that an entropy bonus would undo the policy.
    ent_coef = jnp.where(peak.quiet > 0, 0, state.hparams["ent_coef"])
    state = state.replace(
        return_moments=optax.tree.where(forget, initial_moments(jnp.float32(0)), moments),
        episodes=log._replace(discounted_returns=jnp.where(forget, 0, log.discounted_returns)),
        reward_peak=peak,
        hparams=state.hparams | {"ent_coef": ent_coef},
    )
    return state, spikes


def no_peak() -> RewardPeak:
    return RewardPeak(jnp.float32(0), jnp.float32(0), jnp.float32(0))


def track_peak(old: RewardPeak, rewards: Array, known: Moments) -> tuple[RewardPeak, Array]:
    """Return the peak after these rewards, and whether the `known` moments must start afresh."""
    # If no peak is stored, estimate it by spreading a typical return over 300 steps.
    old = old._replace(size=jnp.where(old.size > 0, old.size, _root_mean_square(known) / 300))
    size = _largest_at_each_step(rewards).max()
    quiet = jnp.where(_QUIET * size < old.size, old.quiet + 1, 0)
    quiet = jnp.where(size > 0, quiet, old.quiet)  # rewards that are all 0 have no scale
    forget = quiet > old.patience
    peak = RewardPeak(
        size=jnp.where(forget, size, jnp.maximum(size, old.size)),
        quiet=jnp.where(forget, 0, quiet),
        patience=jnp.where(forget, 2 * old.patience + 1, old.patience),
    )
    return peak, forget


def min_advantage_std(state: TrainState, count: int) -> Array:
    """Return a lower bound on the standard deviation that normalises `count` advantages.

    The floor is 0 unless the rollout is quiet. Then it is the standard deviation that one peak
    reward would have given them, as GAE spreads that over about nine steps. If they were scaled up
    like any others, the many rollouts without a crash would outweigh the few with one, whatever the
    crash costs.
    """
    if (peak := state.reward_peak) is None:
        return jnp.float32(0)
    scaled_peak = peak.size / reward_scale(state.return_moments)
    return jnp.where(peak.quiet > 0, scaled_peak * (9 / (count * replica_count())) ** 0.5, 0)


def without_spikes(values: Array, known: Moments) -> tuple[Array, Array]:
    """Cut down any spikes in `values`, of shape `[num_steps, ...]`, and count them.

    A spike is 1,000 times both the usual size in this rollout and the root mean square of the
    `known` moments. It is cut to 10 times that. Where both are 0, nothing counts as a spike.
    """
    if not (jnp.issubdtype(values.dtype, jnp.floating) and values.size):
        return values, jnp.int32(0)
    rare = max(int(_RARE * len(values)), 1)
    largest = _largest_at_each_step(values)
    usual = jax.lax.top_k(largest, rare + 1)[0][-1] if len(values) > rare else jnp.float32(0)
    usual = jnp.maximum(usual, _root_mean_square(known))
    is_spike = (_finite_sizes(values) > _SPIKE * usual) & (usual > 0)
    cut = jnp.where(is_spike, jnp.sign(values) * _CUT_TO * usual, values)
    return cut.astype(values.dtype), sum_across(is_spike.sum(dtype=jnp.int32))


def _root_mean_square(known: Moments) -> Array:
    sizes = jnp.where(known.weight > 0, jnp.sqrt(jnp.square(known.mean) + known.var), 0)
    return jax.lax.stop_gradient(sizes).max()


def _finite_sizes(values: Array) -> Array:
    return jnp.abs(jax.lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0)))


def _largest_at_each_step(values: Array) -> Array:
    largest: Array = max_across(_finite_sizes(values).reshape(len(values), -1).max(axis=1))
    return largest
