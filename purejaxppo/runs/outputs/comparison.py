"""Comparing methods over tasks and seeds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.runs.analysis import aggregates
from purejaxppo.runs.analysis.aggregates import Profile
from purejaxppo.runs.store.curves import (
    UNNAMED,
    Curves,
    Runs,
    curves_of,
    differing_settings,
    labelled,
)
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS, WALL_TIME
from purejaxppo.util import tables
from purejaxppo.util.errors import unknown_name
from purejaxppo.util.intervals import Estimate, bootstrap_interval, interquartile_mean
from purejaxppo.util.storage import PathLike, write_bytes

Bounds = Mapping[str, Sequence[float]]
_THRESHOLDS = 101
_BUDGET_TOLERANCE = 0.05  # the most that rounding down to whole updates may have taken off
_MOST_PROBLEMS = 8


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Each statistic is `(estimate, low, high)`, with a 95% interval.

    Attributes:
        tasks: The environments' names.
        baseline: The method that the others are set against.
        bounds: For each task, the scores that are normalised to 0 and to 1.
        scores: For each method, its seeds' final scores before normalisation, `[tasks, seeds]`.
        iqm: For each method, the interquartile mean of its normalised scores.
        probability_of_improvement: For each other method, the chance that one of its runs beats one
            of the baseline's, on a task picked at random. A tie counts as half.
        profiles: For each method, the `share` of its runs with a normalised score above each of the
            `thresholds`, from `low` to `high`.
        caption: How the statistics were made, in words.

    Examples:
        >>> found = runs.compare("runs/a", labels=["PPO"], bounds={"CartPole-v1": (0, 500)})
        >>> found.scores["PPO"].shape
        (1, 2)
    """

    tasks: list[str]
    baseline: str
    bounds: dict[str, tuple[float, float]]
    scores: dict[str, np.ndarray]
    iqm: dict[str, Estimate]
    probability_of_improvement: dict[str, Estimate]
    profiles: dict[str, Profile]
    caption: str

    def save(self, path: PathLike) -> Path:
        """Write the table of each task's scores and of the aggregates, or the aggregates' figure.

        Args:
            path: The file. A table ends in `.tex`, `.md` or `.csv`, and a figure in `.pdf`, `.png`
                or `.svg`. LaTeX gets a `tabular`, which needs the package booktabs.

        Returns:
            The file's path.
        """
        path, writers = Path(path), {".tex": tables.as_latex, ".md": tables.as_markdown}
        if (suffix := path.suffix.lower()) in writers:
            contents = writers[suffix](self.rows()).encode()
        elif suffix == ".csv":  # with the numbers in cells of their own
            rows = [[name, method, *x] for name, method, x in self._statistics()]
            contents = tables.as_csv([["measure", "method", *Estimate._fields], *rows]).encode()
        elif suffix in (".pdf", ".png", ".svg"):
            contents = self.plot().as_file(suffix[1:])
        else:
            raise ValueError(f"{path} must end in .tex, .md, .csv, .pdf, .png or .svg.")
        write_bytes(path, contents)
        return path

    def plot(self) -> Any:
        """Return a Matplotlib figure of the three aggregates, which a notebook shows."""
        from purejaxppo.runs.outputs.figures import aggregate_figure

        return aggregate_figure(
            self.iqm, self.probability_of_improvement, self.profiles, self.baseline
        )

    def rows(self) -> list[list[str]]:
        """Return the table as text: a heading, a row for each task, and the aggregates."""
        found: dict[str, dict[str, Estimate]] = {}
        for name, method, statistic in self._statistics():
            found.setdefault(name, {})[method] = statistic
        rows = [["Task", *self.scores]]
        for name, row in found.items():
            digits = _decimals(row.values())
            form = "{0:.{n}f} ({1:.{n}f}, {2:.{n}f})"
            cells = {method: form.format(*x, n=digits) for method, x in row.items()}
            rows.append([name, *(cells.get(method, "") for method in self.scores)])
        return rows

    def __repr__(self) -> str:
        heading, *rows = self.rows()
        return f"{tables.as_plain_text([heading, *rows[len(self.tasks) :]])}{self.caption}"

    def _repr_html_(self) -> str:
        return tables.as_html(self.rows())

    def _statistics(self) -> Iterator[tuple[str, str, Estimate]]:
        for index, task in enumerate(self.tasks):
            for method, scores in self.scores.items():
                numbers = interquartile_mean(scores[index]), *bootstrap_interval(scores[index])
                yield task, method, Estimate(*map(float, numbers))
        for method, statistic in self.iqm.items():
            yield "Normalised IQM", method, statistic
        for method, statistic in self.probability_of_improvement.items():
            yield f"P(beats {self.baseline})", method, statistic


def compare(
    runs: Runs,
    *,
    labels: Iterable[str] | None = None,
    tasks: Iterable[str] | None = None,
    baseline: str | None = None,
    bounds: Bounds | None = None,
    metric: str = "episode_return",
) -> Comparison:
    """Aggregate methods over tasks and seeds, as Agarwal et al. (2021) recommend.

    A method is a label, and a task is an environment's name. A seed's score is its mean of the
    metric over the last twentieth of its run. A missing task, a single seed or unequal budgets
    raise a `ValueError` that names each such fault.

    Args:
        runs: Runs' folders, folders of runs, or `TrainResult`s.
        labels: The method of each. By default it is the folder's name.
        tasks: The task of each, in place of its environment's name. Give it where one name stands
            for several tasks, as with other `env_params` or two objects of one class.
        baseline: The method to set the others against. By default it is the first.
        bounds: For each task, the scores that count as 0 and as 1, such as a random policy's and
            an expert's. By default they are the lowest and the highest score of these runs.
        metric: The metric to score. Higher must be better.

    Returns:
        A `Comparison`.

    Examples:
        >>> found = runs.compare("runs/a", labels=["PPO"], bounds={"CartPole-v1": (0, 500)})
        >>> print(found.save("table.tex"))
        table.tex
    """
    return compare_curves(curves_of(labelled(runs, labels, tasks), metric), baseline, bounds)


def compare_curves(
    curves: Sequence[Curves], baseline: str | None, bounds: Bounds | None
) -> Comparison:
    """Do `compare`, for runs that have been read."""
    methods, tasks = (list(dict.fromkeys(x)) for x in zip(*(x[:2] for x in curves), strict=True))
    baseline = checked_baseline(baseline, curves)
    grid: dict[str, dict[str, list[Curves]]] = {x: {task: [] for task in tasks} for x in methods}
    for run in curves:
        grid[run.label][run.env].append(run)
    if problems := list(_problems(grid, tasks)):
        if (more := len(problems) - _MOST_PROBLEMS) > 0:
            problems[_MOST_PROBLEMS:] = [f"There are {more} more such faults."]
        raise ValueError(f"These runs can't be aggregated. {' '.join(problems)}")

    scores = {
        method: np.array([_finals(runs) for runs in by_task.values()])
        for method, by_task in grid.items()
    }
    together = np.concatenate(list(scores.values()), axis=1)
    ranges = _own_bounds(tasks, together) if bounds is None else checked_bounds(bounds, tasks)
    low, high = np.array(list(ranges.values())).T[..., None]
    normalized = {method: (x - low) / (high - low) for method, x in scores.items()}
    together = (together - low) / (high - low)
    # The first is just under the lowest score, so that every profile starts at 1.
    thresholds = np.linspace(min(together.min() - 1e-9, 0), max(together.max(), 1), _THRESHOLDS)

    seeds = ", ".join(map(str, sorted({x.shape[1] for x in scores.values()})))
    scale = "each task's lowest and highest score here" if bounds is None else "the given bounds"
    caption = (
        f"Interquartile means (IQM) of the final {curves[0].title}, with 95% stratified bootstrap "
        f"intervals. Tasks: {len(tasks)}. Seeds on each: {seeds}. Normalised by {scale}."
    )
    return Comparison(
        tasks=tasks,
        baseline=baseline,
        bounds=ranges,
        scores=scores,
        iqm={method: aggregates.aggregate_iqm(x) for method, x in normalized.items()},
        probability_of_improvement={
            method: aggregates.probability_of_improvement(x, normalized[baseline])
            for method, x in normalized.items()
            if method != baseline
        },
        profiles={x: aggregates.performance_profile(y, thresholds) for x, y in normalized.items()},
        caption=caption,
    )


def checked_baseline(baseline: str | None, curves: Sequence[Curves]) -> str:
    methods = list(dict.fromkeys(run.label for run in curves))
    if baseline is not None and baseline not in methods:
        raise unknown_name("baseline", baseline, methods)
    return methods[0] if baseline is None else baseline


def checked_bounds(bounds: Bounds, tasks: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Return the bounds of these tasks, or raise `ValueError` if any lacks two that differ."""
    if not isinstance(bounds, Mapping):
        raise ValueError("bounds must map each task to two scores: {'CartPole-v1': (20, 500)}.")
    if missing := [task for task in tasks if task not in bounds]:
        raise ValueError(f"bounds has no entry for {', '.join(missing)}.")
    found = {}
    for task in tasks:
        try:
            low, high = np.asarray(bounds[task], float).reshape(2).tolist()
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"bounds[{task!r}]={bounds[task]!r} must be a low and a higher score.")
        found[task] = low, high
    return found


def _own_bounds(tasks: Sequence[str], scores: np.ndarray) -> dict[str, tuple[float, float]]:
    found = {x: (float(row.min()), float(row.max())) for x, row in zip(tasks, scores, strict=True)}
    if flat := [task for task, (low, high) in found.items() if low == high]:
        raise ValueError(f"All runs score alike on {', '.join(flat)}. To normalise, give bounds.")
    return found


def _finals(runs: Sequence[Curves]) -> np.ndarray:
    return np.concatenate([run.finals for run in runs])


def _problems(grid: Mapping[str, Mapping[str, list[Curves]]], tasks: list[str]) -> Iterator[str]:
    """Yield a sentence for each thing that an average would hide."""
    if len(tasks) > 1 and all(sum(map(bool, row.values())) == 1 for row in grid.values()):
        yield "Each label has only one task: give all the runs of a method one label."
        return
    for method, row in grid.items():
        if missing := [task for task in tasks if not row[task]]:
            yield f"{method} has no run on {', '.join(missing)}."
        seeds = {task: len(_finals(runs)) for task, runs in row.items() if runs}
        if single := [task for task, count in seeds.items() if count == 1]:
            yield f"{method} has a single seed on {', '.join(single)}, which gives no interval."
        elif len(counts := Counter(seeds.values())) > 1:
            [(usual, _)] = counts.most_common(1)
            odd = ", ".join(f"{n} on {task}" for task, n in seeds.items() if n != usual)
            yield f"{method} has {usual} seeds on most tasks but {odd}: give each as many."
        for task in seeds:
            if unknown := np.isnan(_finals(row[task])).sum():
                yield f"{method} has no final score for {unknown} of its seeds on {task}."
            if names := [x for run in row[task] for x in differing_settings(row[task][0], run)]:
                yield f"The runs of {method} on {task} differ in {names[0]}: label them apart."
            if _repeats_a_seed(row[task]):
                yield f"{method} has one seed twice on {task}: train each run with another seed."
    for task in tasks:
        yield from _differences(task, [run for row in grid.values() for run in row[task]])


def _repeats_a_seed(runs: Sequence[Curves]) -> bool:
    """Say whether two seeds have the same values of every metric."""
    seeds = [
        b"".join(
            column[seed].astype(np.float32).tobytes()
            for name, column in sorted(run.metrics.items())
            if name not in (*INDEX_COLUMNS, WALL_TIME)
        )
        for run in runs
        for seed in range(len(run.metrics["seed"]))
    ]
    return len(set(seeds)) < len(seeds)


def _differences(task: str, runs: Sequence[Curves]) -> Iterator[str]:
    """Yield the ways in which the runs of one task didn't have the same chance."""
    steps = [int(run.metrics["step"][0, -1]) for run in runs]
    batch = max(int(x.metrics["step"][0, 0] // (x.metrics["update"][0, 0] + 1)) for x in runs)
    if max(steps) - min(steps) >= min(batch, _BUDGET_TOLERANCE * max(steps)):
        each = dict.fromkeys(f"{x.label} {n:,}" for x, n in zip(runs, steps, strict=True))
        yield f"The budgets on {task} are unequal: {', '.join(each)} steps."
    if len({run.variant for run in runs}) > 1:
        yield f"The runs on {task} have different env_params or env_kwargs: name their tasks."
    if task == UNNAMED and len(runs) > 1:
        yield "A lambda doesn't say which environment it builds: name the runs' tasks."
    if runs[0].metric in ("episode_return", "eval_return") and runs[0].settings["teams"]:
        yield f"On {task}, that metric mixes the teams: choose episode_return/TEAM."


def _decimals(statistics: Iterable[Estimate]) -> int:
    """Return the decimals that show three digits of the largest, or two if it is under 1."""
    largest = max(abs(x) for statistic in statistics for x in statistic) or 1.0
    digits = 2 - math.floor(math.log10(largest))
    return max(digits - (largest < 1), 0)
