"""The faults that show in a seed's returns."""

from collections.abc import Iterator

import numpy as np

from purejaxppo.runs.analysis.trends import MIN_UPDATES, Fault, Trends, moving_mean


def return_faults(seed: Trends, best: Trends) -> list[Fault]:
    """Return the most specific kind of fault that there is. `best` is the run's best seed."""
    return list(_course(seed)) or list(_local_optimum(seed, best)) or list(_lagging(seed, best))


def _course(seed: Trends) -> Iterator[Fault]:
    if (seed["episodes"] == 0).all():
        remedy = "Train for longer, or give the environment a time limit."
        yield "episode_return", 0, "No episode has ended, so episode_return is unknown.", remedy
    if fall := fall_of(seed):
        start, problem = fall[0], f"swings from {fall[1]:.4g} down to {fall[2]:.4g}"
        remedy = f"Lower {seed.step_size}, use a larger batch, and keep any gae_lambda near 0.95."
    elif seed.stalled:
        first, last = seed.first_return, seed.smooth_returns[-1]
        start, problem = 0, f"shows no clear rise, from {first:.4g} to {last:.4g}"
        remedy = (
            "If nothing else is wrong, check the reward, train for longer, or use a larger batch."
        )
    else:
        return
    yield "episode_return", start, f"episode_return {problem}.", remedy + _stagger(seed)


def fall_of(seed: Trends) -> tuple[int, float, float] | None:
    """Find the update, peak and trough, if half the gain is lost for a twelfth of the run."""
    has_spikes = (seed["spikes"] > 0).any()  # a spike is no peak
    if not seed.has_returns or len(seed.returns) < MIN_UPDATES or has_spikes:
        return None
    returns = moving_mean(seed.returns, 3)
    # The best level that was held for a while, so that one lucky update is no peak.
    peak = np.minimum(np.maximum.accumulate(returns), np.quantile(returns, 0.9))
    gain = peak - seed.first_return
    fallen = (gain > 2 * seed.least_change) & (gain > gain[-1] / 2) & (peak - returns > gain / 2)
    if fallen.mean() < 1 / 12:
        return None
    worst = np.argmax(np.where(fallen, peak - returns, 0))
    return int(seed.ended_at[np.argmax(fallen) + 1]), peak[worst], returns[worst]


def _stagger(seed: Trends) -> str:
    """Advise it if all episodes end in the same updates, with several rollouts between them."""
    ends = seed["episodes"][seed.ended_at]
    in_step = len(ends) <= seed.updates / 4 and (ends >= seed.metadata["num_envs"]).all()
    return " The environments all end together, so try stagger_resets." if in_step else ""


def _local_optimum(seed: Trends, best: Trends) -> Iterator[Fault]:
    """Find a seed that learned to last longer, and then kept to a routine that ends early."""
    if not seed.has_returns or seed.first_return < 0:
        return
    returns, length = seed.smooth_returns, seed.level("episode_length", -seed.window)
    possible = seed.metadata.get("recorded_time_limit") or best.level(
        "episode_length", -best.window
    )
    is_near_final = returns >= returns[-1] - 0.15 * (returns[-1] - seed.first_return)
    start = int(seed.ended_at[np.argmax(is_near_final)])
    # A critic that predicts nearly everything shows that nothing new happens.
    is_routine = seed.level("explained_variance", -seed.window) > 0.9
    ends_early = 2 * seed["episode_length"][seed.ended_at[0]] < length < possible / 2
    if ends_early and is_routine and start < seed.updates / 2:
        yield (
            "episode_return",
            start,
            f"episode_return has settled at {returns[-1]:.4g}, in episodes of {length:.0f} steps "
            f"where {possible:.0f} are possible: the policy may be in a local optimum.",
            "Raise ent_coef three to ten times, and try a weight_decay of about 0.04.",
        )


def _lagging(seed: Trends, best: Trends) -> Iterator[Fault]:
    final, first, most = seed.smooth_returns[-1], seed.first_return, best.smooth_returns[-1]
    if seed.has_returns and final - first < (most - first) / 3:
        yield (
            "episode_return",
            seed.updates - seed.window,
            f"episode_return ends at {final:.4g}, while the best seed reaches {most:.4g}.",
            "Don't judge by one good curve: run more seeds, and use a larger batch.",
        )
