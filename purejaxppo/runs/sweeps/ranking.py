"""A sweep's settings from best to worst, and its tables."""

import csv
import io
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
from purejaxppo.util.storage import replacing


class Trial(NamedTuple):
    """A trial is one setting of a sweep, trained on several seeds.

    Attributes:
        setting: The value of each name that was varied.
        score: The interquartile mean over the seeds that didn't diverge.
        low: The lower end of its 95% interval.
        high: The upper end.
        scores: Each seed's score, or NaN if it diverged.

    Examples:
        >>> sorted(trial.setting["gamma"] for trial in result.trials)
        [0.9, 0.99]
    """

    setting: dict[str, Any]
    score: float  # the interquartile mean over the seeds that didn't diverge
    low: float  # its 95% interval
    high: float
    scores: list[float]  # of each seed; NaN if it diverged


class SweepResult(NamedTuple):
    """This is what `sweep` returns.

    Attributes:
        path: The sweep's folder.
        trials: Every `Trial`, the best first.
        best: The best setting's whole `Config`, or None if every agent diverged.
        fresh: Its `Trial` on seeds that didn't choose it, if there are any.

    Examples:
        >>> result.best.gamma == result.trials[0].setting["gamma"]
        True
    """

    path: Path
    trials: list[Trial]  # the best first
    best: Config | None
    fresh: Trial | None  # the best again, on seeds that didn't choose it


def rank(outcomes: Outcomes) -> list[int]:
    """The arrays have shape `[settings, seeds, ...]`. Of equals, the quicker learner wins."""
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
    summaries = np.array([interquartile_mean(scores.T), *bootstrap_interval(scores.T)]).T.tolist()
    return [
        Trial(setting, score, low, high, of_seeds)
        for setting, (score, low, high), of_seeds in zip(
            settings, summaries, scores.tolist(), strict=True
        )
    ]


def ranking_rows(result: SweepResult) -> list[dict[str, Any]]:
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
    """The fresh seeds' numbers follow on from the search's."""
    seeds = [list(trial.scores) for trial in result.trials]
    searched = len(seeds[0])
    seeds[0] += result.fresh.scores if result.fresh else []
    return [
        {"rank": place, "seed": seed, "fresh": int(seed >= searched), "score": np.float32(score)}
        for place, scores in enumerate(seeds, 1)
        for seed, score in enumerate(scores)
    ]


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: str(value) for name, value in row.items()} for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def _as_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    text = value_as_text(value)
    is_risky = isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_risky else text


def value_as_text(value: Any) -> str:
    """Spell a value as a flag would take it."""
    (plain,) = record_values([value])
    return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"))
