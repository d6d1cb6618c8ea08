"""Ranking a sweep's settings, and writing its tables."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.config import Config
from purejaxppo.config.records import record_values
from purejaxppo.runs.sweeps.batches import Outcomes
from purejaxppo.runs.sweeps.plan import Setting
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean
from purejaxppo.util.storage import write_bytes
from purejaxppo.util.summaries import aligned
from purejaxppo.util.tables import as_csv


class Trial(NamedTuple):
    """One setting of a sweep, with its scores over several seeds.

    A seed's score is its mean return over the evaluation episodes, after training.

    Attributes:
        setting: The value of each name that was varied.
        score: The interquartile mean of the scores of the seeds that didn't diverge.
        low: The lower end of the 95% bootstrap interval of `score`.
        high: The upper end of that interval.
        scores: Each seed's score, or NaN if it diverged.

    Examples:
        >>> sorted(trial.setting["gamma"] for trial in result.trials)
        [0.9, 0.99]
    """

    setting: dict[str, Any]
    score: float
    low: float
    high: float
    scores: list[float]


class SweepResult(NamedTuple):
    """The ranking that `sweep` returns.

    Attributes:
        path: The sweep's folder.
        trials: A `Trial` for each setting, the best first.
        best: The whole `Config` of the best setting, or None if every agent diverged.
        fresh: The best setting's `Trial` on fresh seeds, or None if there were none. Report this
            score, since choosing the best of `trials` biases that one upwards.

    Examples:
        >>> result.best.gamma == result.trials[0].setting["gamma"]
        True
    """

    path: Path
    trials: list[Trial]
    best: Config | None
    fresh: Trial | None

    def __repr__(self) -> str:
        rows = {str(x.setting): f"{x.score:.4g} ({x.low:.4g} to {x.high:.4g})" for x in self.trials}
        return f"SweepResult(in {self.path}, the best first:\n{aligned(rows)}\n)"


def rank(outcomes: Outcomes) -> list[int]:
    """Return the settings' indices, the best first, from outcomes of shape `[settings, seeds]`.

    The order is by fewest diverged seeds, then by interquartile mean, then by worst seed, then by
    mean training return.
    """
    scores = outcomes.scores.T
    known = np.ma.masked_invalid(outcomes.returns)
    keys = (
        -known.mean(axis=(1, 2)).filled(np.nan),
        -scores.min(axis=0),
        -interquartile_mean(scores),
        np.isnan(scores).sum(axis=0),
    )
    return list(map(int, np.lexsort(keys)))


def are_all_alike(outcomes: Outcomes) -> bool:
    """Say whether there are several settings, and nothing tells them apart."""
    return len(outcomes.scores) > 1 and all(
        np.array_equal(x[1:], x[:-1], equal_nan=True) for x in (outcomes.scores, outcomes.returns)
    )


def trials_of(settings: Sequence[Setting], scores: np.ndarray) -> list[Trial]:
    """Summarise scores of shape `[settings, seeds]`."""
    summaries = np.array([interquartile_mean(scores.T), *bootstrap_interval(scores.T)]).T.tolist()
    return [
        Trial(setting, score, low, high, of_seeds)
        for setting, (score, low, high), of_seeds in zip(
            settings, summaries, scores.tolist(), strict=True
        )
    ]


def ranking_rows(result: SweepResult) -> list[dict[str, Any]]:
    """Return the rows of `ranking.csv`."""
    return [
        {
            "rank": place,
            **{name: _as_cell(value) for name, value in trial.setting.items()},
            **{name: np.float32(getattr(trial, name)) for name in ("score", "low", "high")},
            "worst": np.float32(np.min(trial.scores)),
            "diverged": np.isnan(trial.scores).sum(),
        }
        for place, trial in enumerate(result.trials, 1)
    ]


def score_rows(result: SweepResult) -> list[dict[str, Any]]:
    """Return the rows of `scores.csv`. The fresh seeds are numbered after those of the search."""
    seeds = [list(trial.scores) for trial in result.trials]
    searched = len(seeds[0])
    seeds[0] += result.fresh.scores if result.fresh else []
    return [
        {"rank": place, "seed": seed, "fresh": int(seed >= searched), "score": np.float32(score)}
        for place, scores in enumerate(seeds, 1)
        for seed, score in enumerate(scores)
    ]


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_bytes(path, as_csv([list(rows[0]), *(list(row.values()) for row in rows)]).encode())


def _as_cell(value: Any) -> Any:
    """Keep a number a number, as only text is guarded against being read as a formula."""
    return value if type(value) in (int, float) else value_as_text(value)


def value_as_text(value: Any) -> str:
    """Spell a value as a flag would take it."""
    (plain,) = record_values([value])
    return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"))
