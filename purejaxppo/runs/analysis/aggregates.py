"""Statistics over tasks and seeds, from "Deep RL at the Edge of the Statistical Precipice".

That is Agarwal et al., 2021. Scores have the shape `[tasks, seeds]`. Each interval is the 95%
percentile interval of a stratified bootstrap, which redraws the seeds of each task separately.
"""

from typing import NamedTuple

import numpy as np

from purejaxppo.util.intervals import Estimate, interquartile_mean

RESAMPLES = 2000
_BLOCK = 100  # resamples at a time, which bounds the memory


class Profile(NamedTuple):
    """A performance profile: the share of all runs whose score is above each threshold."""

    thresholds: np.ndarray
    share: np.ndarray
    low: np.ndarray
    high: np.ndarray


def aggregate_iqm(scores: np.ndarray) -> Estimate:
    """Return the mean of the middle half of all the scores."""
    rng, (tasks, seeds), resampled = np.random.default_rng(0), scores.shape, []
    for _ in range(RESAMPLES // _BLOCK):
        draws = rng.integers(seeds, size=(tasks, seeds, _BLOCK))
        blocks = np.take_along_axis(scores[..., None], draws, axis=1)
        resampled.append(interquartile_mean(blocks.reshape(-1, _BLOCK)))
    return _with_interval(interquartile_mean(scores.ravel()), np.concatenate(resampled))


def probability_of_improvement(scores: np.ndarray, baseline: np.ndarray) -> Estimate:
    """Return the chance that a run beats a run of the baseline on a random task. A tie is half."""
    rng, chances, resampled = np.random.default_rng(0), [], []
    for own, other in zip(scores, baseline, strict=True):
        wins = (own[:, None] > other) + 0.5 * (own[:, None] == other)
        chances.append(wins.mean())
        resampled.append((_weights(rng, len(own)) @ wins * _weights(rng, len(other))).sum(1))
    return _with_interval(np.mean(chances), np.mean(resampled, axis=0))


def performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> Profile:
    """Return the profile at these thresholds, with an interval at each."""
    rng, is_above = np.random.default_rng(0), scores[..., None] > thresholds
    resampled = sum(_weights(rng, len(of_task)) @ of_task for of_task in is_above) / len(scores)
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
    return Profile(thresholds, is_above.mean((0, 1)), low, high)


def _weights(rng: np.random.Generator, seeds: int) -> np.ndarray:
    """Return each seed's share in each resample of one task."""
    return rng.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES) / seeds


def _with_interval(estimate: np.ndarray | np.floating, resampled: np.ndarray) -> Estimate:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Estimate(float(estimate), float(low), float(high))
