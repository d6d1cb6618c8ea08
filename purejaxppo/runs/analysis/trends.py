"""Trends in one seed's metrics, and the rules that find faults in its returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MIN_UPDATES = 10  # fewer updates show no trend
_COLLAPSED_ENTROPY = 0.05
_COLLAPSED_BOX_ENTROPY = -2.5  # per dimension, which is a standard deviation of 0.02

Fault = tuple[str, int, str, str]  # the metric, update, problem and remedy of a `Finding`


@dataclass(frozen=True)
class Trends:
    """One seed's metrics, each of shape `[updates]`, and the statistics that the rules read.

    A metric that the run lacks reads as NaN, so no rule fires on it.
    """

    metrics: Mapping[str, np.ndarray]
    metadata: Mapping[str, Any]  # of `config.json`

    def __getitem__(self, name: str) -> np.ndarray:
        return self.metrics.get(name, np.full(self.updates, np.nan))

    @property
    def updates(self) -> int:
        return len(self.metrics["update"])

    @property
    def step_size(self) -> str:
        """Name the setting that controls how far an update moves the policy."""
        return "algorithm.max_kl" if "algorithm.max_kl" in self.metadata else "learning_rate"

    @property
    def window(self) -> int:
        """Return the number of updates over which a trend is judged."""
        return max(self.updates // 10, MIN_UPDATES // 2)

    def stays(self, condition: np.ndarray) -> int | None:
        """Return the first update from which `condition` holds in four fifths of a window."""
        shares = moving_mean(condition, self.window)
        starts = np.flatnonzero((shares >= 0.8) & condition[: len(shares)])
        return int(starts[0]) if starts.size else None

    def level(self, name: str, start: int) -> float:
        """Return a metric's median over one window. A negative `start` counts from the end."""
        values = self[name][start:][: self.window]
        known = values[~np.isnan(values)]
        return float(np.median(known)) if known.size else np.nan

    @cached_property
    def returns(self) -> np.ndarray:
        """Return `episode_return` at the updates where an episode ended. The others repeat it."""
        return self["episode_return"][self.ended_at]

    @cached_property
    def ended_at(self) -> np.ndarray:
        """Return the indices of the updates in which an episode ended."""
        return np.flatnonzero(np.isfinite(self["episode_return"]) & ~(self["episodes"] == 0))

    @cached_property
    def first_return(self) -> float:
        earliest = self.returns[: 3 if len(self.returns) >= 30 else 1]
        return float(np.median(earliest)) if earliest.size else np.nan

    @property
    def has_returns(self) -> bool:
        """Say whether there are enough returns to judge. In self-play they don't measure skill."""
        is_game = self.metadata["action_space"].get("self_play")
        return not is_game and len(self.returns) >= MIN_UPDATES // 2

    @cached_property
    def smooth_returns(self) -> np.ndarray:
        size = min(max(len(self.returns) // 10, 3), len(self.returns))
        return moving_mean(self.returns, size) if size else np.full(1, np.nan)

    @property
    def gain(self) -> float:
        """Return how much the return rose from the start of the run to its end."""
        return float(self.smooth_returns[-1] - self.first_return)

    @cached_property
    def least_change(self) -> float:
        """Return the smallest change in return that is neither noise nor negligible."""
        early = self.returns[: max(len(self.returns) // 4, 10)]
        # Second differences, so that a steady rise isn't taken for noise.
        noise = np.median(np.abs(np.diff(early, 2))) if early.size > 2 else np.nan
        return float(max(2 * noise, 0.1 * abs(self.first_return)))

    @property
    def collapse(self) -> int | None:
        """Return the update from which the policy is nearly deterministic, if there is one."""
        floor = _COLLAPSED_BOX_ENTROPY * self.dimensions if self.dimensions else _COLLAPSED_ENTROPY
        return self.stays(self["entropy"] < floor)

    @property
    def dimensions(self) -> int:
        """Return the number of continuous action dimensions, or 0 for discrete actions."""
        space = self.metadata["action_space"]
        return int(space["size"]) if space["continuous"] else 0

    @property
    def stalled(self) -> bool:
        """Say whether the run ends no better than it began."""
        return self.has_returns and self.gain <= self.least_change


def moving_mean(values: np.ndarray, size: int) -> np.ndarray:
    """Return the mean of every `size` consecutive values."""
    sums = np.concatenate([[0], np.cumsum(values, dtype=float)])
    means: np.ndarray = (sums[size:] - sums[:-size]) / size
    return means


def return_faults(seed: Trends, best: Trends) -> list[Fault]:
    """Return the faults of the first rule that finds any. `best` is the run's best seed."""
    return (
        list(_fall_or_stall(seed)) or list(_local_optimum(seed, best)) or list(_lagging(seed, best))
    )


def _fall_or_stall(seed: Trends) -> Iterator[Fault]:
    if (seed["episodes"] == 0).all():
        remedy = "Train for longer, or give the environment a time limit."
        yield "episode_return", 0, "No episode has ended, so episode_return is unknown.", remedy
    if fall := fall_of(seed):
        start, peak, trough = fall
        problem = f"swings from {peak:.4g} down to {trough:.4g}"
        remedy = f"Lower {seed.step_size}, use a larger batch, and keep any gae_lambda near 0.95."
    elif seed.stalled:
        first, last = seed.first_return, seed.smooth_returns[-1]
        start, problem = 0, f"shows no clear rise, from {first:.4g} to {last:.4g}"
        remedy = (
            "If nothing else is wrong, check the reward, train for longer, or use a larger batch."
        )
    else:
        return
    yield "episode_return", start, f"episode_return {problem}.", remedy + _stagger_advice(seed)


def fall_of(seed: Trends) -> tuple[int, float, float] | None:
    """Return `(update, peak, trough)` if half the gain is lost for a twelfth of the run."""
    has_spikes = (seed["spikes"] > 0).any()  # a reward spike would look like a peak
    if not seed.has_returns or len(seed.returns) < MIN_UPDATES or has_spikes:
        return None
    returns = moving_mean(seed.returns, 3)
    # The best level that was held for a while, so that one lucky update isn't the peak.
    peak = np.minimum(np.maximum.accumulate(returns), np.quantile(returns, 0.9))
    gain = peak - seed.first_return
    fallen = (gain > 2 * seed.least_change) & (gain > gain[-1] / 2) & (peak - returns > gain / 2)
    if fallen.mean() < 1 / 12:
        return None
    worst = np.argmax(np.where(fallen, peak - returns, 0))
    return int(seed.ended_at[np.argmax(fallen) + 1]), peak[worst], returns[worst]


def _stagger_advice(seed: Trends) -> str:
    """Suggest `stagger_resets` if all episodes end together, several rollouts apart."""
    ends = seed["episodes"][seed.ended_at]
    in_step = len(ends) <= seed.updates / 4 and (ends >= seed.metadata["num_envs"]).all()
    return " The environments all end together, so try stagger_resets." if in_step else ""


def _local_optimum(seed: Trends, best: Trends) -> Iterator[Fault]:
    """Find a seed whose episodes grew longer at first, then settled well short of the limit."""
    if not seed.has_returns or seed.first_return < 0:
        return
    returns, length = seed.smooth_returns, seed.level("episode_length", -seed.window)
    best_length = best.level("episode_length", -best.window)
    possible = seed.metadata.get("recorded_time_limit") or best_length
    is_near_final = returns >= returns[-1] - 0.15 * seed.gain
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
    """Find a seed that gained less than a third of what the best seed did."""
    final, first, most = seed.smooth_returns[-1], seed.first_return, best.smooth_returns[-1]
    if seed.has_returns and final - first < (most - first) / 3:
        yield (
            "episode_return",
            seed.updates - seed.window,
            f"episode_return ends at {final:.4g}, while the best seed reaches {most:.4g}.",
            "Don't judge by one good curve: run more seeds, and use a larger batch.",
        )
