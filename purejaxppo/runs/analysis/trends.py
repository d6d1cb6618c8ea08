"""The course of one seed's metrics, in the terms that diagnosis asks about."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MIN_UPDATES = 10  # fewer show no trend
_COLLAPSED_ENTROPY = 0.05
_COLLAPSED_BOX_ENTROPY = -2.5  # for each dimension: a deviation of 0.02

Fault = tuple[str, int, str, str]  # a `Finding`, without its seed


@dataclass(frozen=True)
class Trends:
    """A metric that the run lacks reads as NaN, which meets no condition."""

    metrics: Mapping[str, np.ndarray]
    metadata: Mapping[str, Any]  # of `config.json`

    def __getitem__(self, name: str) -> np.ndarray:
        return self.metrics.get(name, np.full(self.updates, np.nan))

    @property
    def updates(self) -> int:
        return len(self.metrics["update"])

    @property
    def step_size(self) -> str:
        """Return the setting for how far an update moves the policy."""
        return "algorithm.max_kl" if "algorithm.max_kl" in self.metadata else "learning_rate"

    @property
    def window(self) -> int:
        return max(self.updates // 10, MIN_UPDATES // 2)

    def stays(self, condition: np.ndarray) -> int | None:
        """Return the first update from which `condition` holds in four fifths of a window."""
        shares = moving_mean(condition, self.window)
        starts = np.flatnonzero((shares >= 0.8) & condition[: len(shares)])
        return int(starts[0]) if starts.size else None

    def level(self, name: str, start: int) -> float:
        """Return the median of a window, or NaN. A negative `start` counts from the end."""
        values = self[name][start:][: self.window]
        known = values[~np.isnan(values)]
        return float(np.median(known)) if known.size else np.nan

    @cached_property
    def returns(self) -> np.ndarray:
        """Keep only the updates in which an episode ended, as the others repeat the last value."""
        return self["episode_return"][self.ended_at]

    @cached_property
    def ended_at(self) -> np.ndarray:
        return np.flatnonzero(np.isfinite(self["episode_return"]) & ~(self["episodes"] == 0))

    @cached_property
    def first_return(self) -> float:
        earliest = self.returns[: 3 if len(self.returns) >= 30 else 1]
        return float(np.median(earliest)) if earliest.size else np.nan

    @property
    def has_returns(self) -> bool:
        """Say whether there are enough to judge. In self-play they say nothing about skill."""
        is_game = self.metadata["action_space"].get("self_play")
        return not is_game and len(self.returns) >= MIN_UPDATES // 2

    @cached_property
    def smooth_returns(self) -> np.ndarray:
        size = min(max(len(self.returns) // 10, 3), len(self.returns))
        return moving_mean(self.returns, size) if size else np.full(1, np.nan)

    @cached_property
    def least_change(self) -> float:
        """A smaller change of return could be chance, or is of no account."""
        early = self.returns[: max(len(self.returns) // 4, 10)]
        # Second differences, so that a steady rise isn't taken for noise.
        noise = np.median(np.abs(np.diff(early, 2))) if early.size > 2 else np.nan
        return float(max(2 * noise, 0.1 * abs(self.first_return)))

    @property
    def collapse(self) -> int | None:
        """Return the update from which the policy is as good as deterministic."""
        floor = _COLLAPSED_BOX_ENTROPY * self.dimensions if self.dimensions else _COLLAPSED_ENTROPY
        return self.stays(self["entropy"] < floor)

    @property
    def dimensions(self) -> int:
        """Count the continuous actions, of which discrete spaces have none."""
        return int(
            self.metadata["action_space"]["size"] * self.metadata["action_space"]["continuous"]
        )

    @property
    def stalled(self) -> bool:
        """Say whether the run ends no better than it began, as far as its episodes can tell."""
        rise = self.smooth_returns[-1] - self.first_return
        return self.has_returns and rise <= self.least_change


def moving_mean(values: np.ndarray, size: int) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values, dtype=float)])
    means: np.ndarray = (sums[size:] - sums[:-size]) / size
    return means
