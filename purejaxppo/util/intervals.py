"""Statistics over seeds, which are on the first axis. Values that are not finite are left out."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_RESAMPLES = 1000
_BLOCK = 2**20  # numbers to resample at a time


class Estimate(NamedTuple):
    """A statistic, with its 95% confidence interval."""

    estimate: float
    low: float
    high: float


def share_of(outcomes: np.ndarray) -> Estimate:
    """Return the share of independent outcomes that are true, with Wilson's score interval."""
    share, extra = float(outcomes.mean()), NormalDist().inv_cdf(0.975) ** 2 / outcomes.size
    centre = (share + extra / 2) / (1 + extra)
    radius = (extra * share * (1 - share) + extra**2 / 4) ** 0.5 / (1 + extra)
    return Estimate(share, max(centre - radius, 0.0), min(centre + radius, 1.0))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Average the middle half, like `scipy.stats.trim_mean(values, 0.25)` but ignoring NaN."""
    finite = np.isfinite(values)
    ordered, count = np.sort(np.where(finite, values, np.nan), axis=0), finite.sum(0)
    rank = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    middle = (rank >= count // 4) & (rank < count - count // 4)
    with np.errstate(invalid="ignore"):
        mean: np.ndarray = np.where(middle, ordered, 0).sum(0) / middle.sum(0)
    return mean


def bootstrap_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% percentile interval of the interquartile mean; NaN for a single seed."""
    if len(values) < 2:
        return (np.full(values.shape[1:], np.nan),) * 2
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    blocks = np.array_split(draws, min(1 + _RESAMPLES * values.size // _BLOCK, _RESAMPLES))
    means = np.concatenate([interquartile_mean(values[block.T]) for block in blocks])
    # A resample may hold nothing but NaN.
    means = np.where(np.isnan(means), interquartile_mean(values), means)
    low, high = np.quantile(means, [0.025, 0.975], axis=0)
    return low, high
