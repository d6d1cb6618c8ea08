"""The metrics of runs, from their folders or from results in memory, for tables and figures."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.config.mapping import is_setting
from purejaxppo.config.records import task_digest
from purejaxppo.runs.store.folder import CONFIG, RunFolder, group_seeds, open_run
from purejaxppo.runs.store.metrics_file import INDEX_COLUMNS
from purejaxppo.util.errors import blamed_on, unknown_name
from purejaxppo.util.extras import from_extra

Runs = Any  # a run's folder, a folder of runs, a `TrainResult`, or a list of any of them
Names = Iterable[str] | None
UNNAMED = "<lambda>"  # the name of an environment that a lambda builds
_TITLES = {"episode_return": "episode return", "eval_return": "evaluation return"}


class Curves(NamedTuple):
    """The metrics of seeds that share their settings, with what the figures need to label them."""

    label: str
    env: str
    metrics: Mapping[str, np.ndarray]  # each of shape `[seeds, updates]`
    metric: str = "episode_return"  # the one to compare
    every: int = 1  # the metric is measured every so many updates, and repeated in between
    folder: RunFolder | None = None  # whose metadata is that of these seeds alone
    settings: Mapping[str, Any] = MappingProxyType({})  # all that are known, by dotted name
    variant: str = ""  # which differs wherever the environment's parameters or arguments do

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


class Labelled(NamedTuple):
    label: str
    run: Any  # a `RunFolder` or a result
    task: str | None = None  # in place of the environment's name


def labelled(runs: Runs, labels: Names, tasks: Names = None) -> list[Labelled]:
    """Open each run. A folder that holds runs stands for all of them, and they share its label."""
    is_one = isinstance(runs, str | os.PathLike) or _is_result(runs)
    if not is_one and (isinstance(runs, Mapping) or not isinstance(runs, Iterable)):
        raise ValueError(f"runs must be folders or TrainResults, not a {type(runs).__name__}.")
    given = [x if _is_result(x) else _as_path(x) for x in ([runs] if is_one else runs)]
    if not given:
        raise ValueError("runs is empty: give the folder of at least one run.")
    if labels is None and tasks is None:  # a folder that is named twice counts once
        given = list({x if isinstance(x, Path) else id(x): x for x in given}.values())
    labels = _default_labels(given) if labels is None else _one_each("labels", labels, len(given))
    names = [None] * len(given) if tasks is None else _one_each("tasks", tasks, len(given))
    each = zip(labels, given, names, strict=True)
    return [Labelled(label, run, task) for label, x, task in each for run in _runs_in(x)]


def labelled_folders(runs: Runs, labels: Names, tasks: Names = None) -> list[Labelled]:
    """Do `labelled`, for a caller that needs more than metrics."""
    found = labelled(runs, labels, tasks)
    if not all(isinstance(x.run, RunFolder) for x in found):
        raise ValueError("This needs a run's folder. runs.save(config, result, out) writes one.")
    return found


def curves_of(runs: Sequence[Labelled], metric: str) -> list[Curves]:
    """Return the curves of each group of seeds, and refuse a run that lacks the metric."""
    found = [curves for run in runs for curves in _by_seed_group(run, metric)]
    for curves in found:
        name = curves.folder.path if curves.folder else curves.label
        if not curves.metrics["update"].size:
            raise ValueError(f"{name} has no metrics yet.")
        if metric not in curves.metrics:
            with blamed_on(name):
                known = (x for x in curves.metrics if x not in INDEX_COLUMNS)
                raise unknown_name("metric", metric, known)
    return found


def differing_settings(first: Curves, second: Curves) -> list[str]:
    """Name the settings that show two runs to be different experiments, and not only seeds."""
    shared = [name for name in first.settings if name in second.settings and name != "kernel"]
    return [name for name in shared if first.settings[name] != second.settings[name]]


def pooled(all_curves: Sequence[Curves]) -> list[Curves]:
    """Join the seeds of runs that have the same label, task, settings and steps."""
    groups: list[list[Curves]] = []
    for curves in all_curves:
        if group := next((x for x in groups if _are_seeds_of_one(x[0], curves)), None):
            group.append(curves)
        else:
            groups.append([curves])

    def joined(group: list[Curves]) -> Curves:
        names = [name for name in group[0].metrics if all(name in x.metrics for x in group)]
        metrics = {name: np.concatenate([x.metrics[name] for x in group]) for name in names}
        return group[0]._replace(metrics=metrics)

    return list(map(joined, groups))


def _are_seeds_of_one(first: Curves, second: Curves) -> bool:
    return (
        (first.label, first.env, first.variant) == (second.label, second.env, second.variant)
        and first.env != UNNAMED
        and not differing_settings(first, second)
        and np.array_equal(first.metrics["step"][0], second.metrics["step"][0])
    )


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
    for run in labelled(runs, labels):
        groups = [
            pandas.DataFrame(
                {"run": x.label, "env": x.env, **{k: v.ravel() for k, v in x.metrics.items()}}
            )
            for x in _by_seed_group(run, "episode_return")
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


def _one_each(name: str, given: Iterable[str], count: int) -> list[Any]:
    names = [given] if isinstance(given, str) else list(map(str, given))
    if len(names) != count:
        raise ValueError(f"{name}={names} must have one entry for each of {count} runs.")
    return names


def _default_labels(given: Sequence[Any]) -> list[str]:
    paths = [x.resolve() for x in given if isinstance(x, Path)]
    of_paths = iter(_distinct_names(paths) if paths else [])
    names = ["run"] if len(given) == 1 else [f"run {index}" for index in range(len(given))]
    return [next(of_paths) if isinstance(x, Path) else y for x, y in zip(given, names, strict=True)]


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


def _by_seed_group(source: Labelled, metric: str) -> Iterator[Curves]:
    label, run, task = source
    if isinstance(run, RunFolder):
        metadata, metrics = {**run.metadata, "variant": task_digest(run.metadata)}, run.metrics()
    else:
        from purejaxppo.runs.store.results import as_table  # which imports JAX

        metadata, metrics = as_table(run)
    every = (metadata.get("eval_every") or 1) if metric == "eval_return" else 1
    env = task or metadata["env"].removeprefix("own object: ")
    for group in group_seeds(metadata, len(metrics["seed"]), label):
        rows = {name: column[group.seeds] for name, column in metrics.items()}
        own = {**metadata, **group.values, "seeds": len(group.seeds)}
        folder = RunFolder(run.path, own) if isinstance(run, RunFolder) else None
        settings = {name: x for name, x in own.items() if is_setting(name) and name != "env"}
        settings["teams"] = bool(own.get("teams"))
        overrides = {name: x for name, x in group.values.items() if name.startswith("env_params")}
        variant = f"{own['variant']} {overrides}"
        yield Curves(group.label, env, rows, metric, every, folder, settings, variant)
