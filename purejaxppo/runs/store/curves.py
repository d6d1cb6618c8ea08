"""The metrics of runs, from their folders or from results in memory, for tables and figures."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.runs.store.folder import CONFIG, RunFolder, group_seeds, open_run
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS
from purejaxppo.util.errors import blamed_on, unknown_name
from purejaxppo.util.extras import from_extra

Runs = Any  # a run's folder, a folder of runs, a `TrainResult`, or a list of any of them
_TITLES = {"episode_return": "episode return", "eval_return": "evaluation return"}


class Curves(NamedTuple):
    """The metrics of seeds that share their settings, with what the figures need to label them."""

    label: str
    env: str
    metrics: Mapping[str, np.ndarray]  # each of shape `[seeds, updates]`
    metric: str = "episode_return"  # the one to compare
    every: int = 1  # the metric is measured every so many updates, and repeated in between
    folder: RunFolder | None = None  # whose metadata is that of these seeds alone

    @property
    def measured(self) -> "Curves":
        """Keep the updates at which the metric was measured, and the last update."""
        is_kept = (self.metrics["update"][0] + 1) % self.every == 0
        is_kept[-1] = True
        metrics = {name: x[:, is_kept] for name, x in self.metrics.items()}
        return self._replace(metrics=metrics, every=1)

    @property
    def title(self) -> str:
        return _TITLES.get(self.metric, self.metric)

    @property
    def finals(self) -> np.ndarray:
        """Return each seed's mean over the last twentieth of the measurements."""
        values = self.measured.metrics[self.metric]
        last = np.ma.masked_invalid(values[:, -max(values.shape[1] // 20, 1) :].astype(float))
        return np.asarray(last.mean(axis=1).filled(np.nan))


def labelled(runs: Runs, labels: Iterable[str] | None) -> list[tuple[str, Any]]:
    """Return each run, as a `RunFolder` or a result, with its label.

    A folder that holds runs stands for all of them, and they share its label.
    """
    is_one = isinstance(runs, str | os.PathLike) or _is_result(runs)
    if not is_one and (isinstance(runs, Mapping) or not isinstance(runs, Iterable)):
        raise ValueError(f"runs must be folders or TrainResults, not a {type(runs).__name__}.")
    given = [x if _is_result(x) else _as_path(x) for x in ([runs] if is_one else runs)]
    if not given:
        raise ValueError("runs is empty: give the folder of at least one run.")
    if labels is None:
        paths = list(dict.fromkeys(x for x in given if isinstance(x, Path)))
        names = _distinct_names([path.resolve() for path in paths]) if paths else []
        results = [x for x in given if not isinstance(x, Path)]
        names += ["run"] if len(results) == 1 else [f"run {i}" for i in range(len(results))]
        given, labels = paths + results, names
    labels = [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(labels) != len(given):
        raise ValueError(f"labels={labels} must have one entry for each of {len(given)} runs.")
    return [(label, run) for label, x in zip(labels, given, strict=True) for run in _runs_in(x)]


def labelled_folders(runs: Runs, labels: Iterable[str] | None) -> list[tuple[str, RunFolder]]:
    """Do `labelled`, for a caller that needs more than metrics."""
    found = labelled(runs, labels)
    if not all(isinstance(run, RunFolder) for _, run in found):
        raise ValueError("This needs a run's folder. runs.save(config, result, out) writes one.")
    return found


def curves_of(runs: Sequence[tuple[str, Any]], metric: str) -> list[Curves]:
    """Return the curves of each group of seeds, and refuse a run that lacks the metric."""
    found = []
    for label, run in runs:
        for curves in _by_seed_group(label, run, metric):
            name = curves.folder.path if curves.folder else label
            if not curves.metrics["update"].size:
                raise ValueError(f"{name} has no metrics yet.")
            if metric not in curves.metrics:
                with blamed_on(name):
                    known = (x for x in curves.metrics if x not in INDEX_COLUMNS)
                    raise unknown_name("metric", metric, known)
            found.append(curves)
    return found


def pooled(all_curves: Sequence[Curves]) -> list[Curves]:
    """Join the seeds of runs that have the same label, environment and steps."""
    groups: dict[Any, list[Curves]] = {}
    for curves in all_curves:
        key = curves.label, curves.env, curves.every, curves.metrics["step"][0].tobytes()
        groups.setdefault(key, []).append(curves)

    def joined(group: list[Curves]) -> Curves:
        names = [name for name in group[0].metrics if all(name in x.metrics for x in group)]
        metrics = {name: np.concatenate([x.metrics[name] for x in group]) for name in names}
        return group[0]._replace(metrics=metrics)

    return list(map(joined, groups.values()))


def dataframe(runs: Runs, *, labels: Iterable[str] | None = None) -> Any:
    """Put the metrics of one or more runs into a pandas table. This needs the `pandas` extra.

    Args:
        runs: A run's folder, a folder of runs, a `TrainResult`, or a list of any of them.
        labels: A name for each. By default it is the folder's name.

    Returns:
        A `pandas.DataFrame` with a row for each run, seed and update. The column `run` holds the
        label, and the other columns are those of `metrics.csv`. If the runs are of several
        environments, the column `env` names them.

    Examples:
        >>> runs.dataframe("runs/a").groupby(["run", "step"])["entropy"].mean().shape
        (2,)
    """
    pandas, tables = from_extra("pandas", "pandas"), []
    for label, run in labelled(runs, labels):
        groups = [
            pandas.DataFrame(
                {"run": x.label, "env": x.env, **{k: v.ravel() for k, v in x.metrics.items()}}
            )
            for x in _by_seed_group(label, run, "episode_return")
        ]
        tables.append(pandas.concat(groups).sort_values(["seed", "update"]))
    table = pandas.concat(tables, ignore_index=True)
    return table if table["env"].nunique() > 1 else table.drop(columns="env")


def _is_result(value: Any) -> bool:
    return hasattr(value, "state") and hasattr(value, "metrics")


def _as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"A run must be a folder or a TrainResult, not a {type(value).__name__}.")
    return Path(value)


def _distinct_names(paths: list[Path]) -> list[str]:
    """Return the folders' names, with as many parent folders as it takes to tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _runs_in(source: Any) -> list[Any]:
    if not isinstance(source, Path):
        return [source]
    inside = [] if (source / CONFIG).exists() else sorted(source.glob(f"*/{CONFIG}"))
    return [open_run(path) for path in [file.parent for file in inside] or [source]]


def _by_seed_group(label: str, run: Any, metric: str) -> Iterator[Curves]:
    if isinstance(run, RunFolder):
        metadata, metrics = run.metadata, run.metrics()
    else:
        from purejaxppo.runs.store.results import as_table  # which imports JAX

        metadata, metrics = as_table(run)
    every = (metadata.get("eval_every") or 1) if metric == "eval_return" else 1
    env = metadata["env"].removeprefix("own object: ")
    for group in group_seeds(metadata, len(metrics["seed"]), label):
        rows = {name: column[group.seeds] for name, column in metrics.items()}
        own = {**metadata, **group.values, "seeds": len(group.seeds)}
        folder = RunFolder(run.path, own) if isinstance(run, RunFolder) else None
        yield Curves(group.label, env, rows, metric, every, folder)
