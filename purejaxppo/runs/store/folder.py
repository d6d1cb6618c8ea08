"""A run's folder: taking one, where its files are, and what `config.json` says. It needs no JAX."""

import datetime
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.config.mapping import is_setting
from purejaxppo.config.records import as_once_meant, is_factory
from purejaxppo.runs.store.metrics_file import read_table
from purejaxppo.util.errors import name_of
from purejaxppo.util.extras import from_extra
from purejaxppo.util.storage import LOCK, UNFINISHED, PathLike, local_path, parse_json

CHECKPOINTS = "checkpoints"
_NEEDED: dict[str, Any] = {
    **dict.fromkeys(("seed", "seeds", "num_envs", "num_steps", "total_timesteps"), int),
    "env": str,
    "checkpoint_seconds": int | float,
    "tensorboard": bool,
    "action_space": dict,
    "versions": dict,
}
CONFIG, METRICS, SWEEP = "config.json", "metrics.csv", "sweep.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    metadata: Mapping[str, Any]  # all of `config.json`

    @property
    def seeds(self) -> int:
        return int(self.metadata["seeds"])

    @property
    def planned_updates(self) -> int:
        batch_size = self.metadata["num_envs"] * self.metadata["num_steps"]
        return int(self.metadata["total_timesteps"] // batch_size)

    @property
    def planned_steps(self) -> int:
        return int(self.planned_updates * self.metadata["num_envs"] * self.metadata["num_steps"])

    @property
    def budgets(self) -> list[int]:
        """List each `total_timesteps` that the run has had, the present one last."""
        return [*self.metadata.get("earlier_timesteps", ()), self.metadata["total_timesteps"]]

    @property
    def record(self) -> dict[str, Any]:
        """Return the config's own settings."""
        return {name: value for name, value in self.metadata.items() if is_setting(name)}

    def checkpoints(self) -> list[Path]:
        """List them, the newest first. Each is named for the updates that came before it."""
        found = (path for path in (self.path / CHECKPOINTS).glob("*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name), reverse=True)

    def metrics(self, updates: int | None = None) -> dict[str, np.ndarray]:
        return read_table(self.path / METRICS, self.seeds, updates)

    def seed_groups(self, label: str) -> list["Setting"]:
        return settings_of(self.metadata, self.seeds, label)

    @property
    def resume_command(self) -> str:
        return resume_command(self.path, self.metadata["env"])


class Setting(NamedTuple):
    """The seeds of a run that had the same numbers. Only a saved `vmap` has several such groups."""

    label: str
    values: dict[str, Any]  # in place of the config's
    seeds: list[int]


def settings_of(metadata: Mapping[str, Any], seeds: int, label: str = "") -> list[Setting]:
    """Each label is the run's, and then the values that tell the settings apart."""
    columns, found = metadata.get("by_seed", {}), dict[str, Setting]()
    varied = [name for name, column in columns.items() if len(set(column)) > 1]
    for seed in range(seeds):
        values = {name: column[seed] for name, column in columns.items()}
        text = ", ".join([label, *(f"{name}={values[name]}" for name in varied)])
        found.setdefault(text, Setting(text, values, [])).seeds.append(seed)
    return list(found.values())


def resume_command(path: Path, env: str) -> str:
    return shlex.join(["purejaxppo", "resume", str(path), *["--env", env] * is_factory(env)])


def train_best_command(sweep: Path, env: Any = None) -> str:
    words = ["--config", str(sweep / "best.json"), *["--env", env] * is_factory(env)]
    return shlex.join(["purejaxppo", "train", *words])


def open_run(path: PathLike) -> RunFolder:
    file = Path(path, CONFIG)
    if Path(path, SWEEP).exists():
        raise ValueError(
            f"{path} is a sweep, which keeps no agents. For a run of its best setting: "
            f"{train_best_command(Path(path))}"
        )
    if not file.is_file():
        raise ValueError(f"{path} is not a run: there is no {file}.")
    metadata = parse_json(file.read_bytes(), "run", file)
    for name, kind in _NEEDED.items():
        if not isinstance(metadata.get(name), kind):
            raise ValueError(f"{file} is damaged: its {name} is {metadata.get(name)!r}.")
    is_older = "path" not in metadata.get("versions", {})  # which version 0.2 added
    return RunFolder(Path(path), as_once_meant(metadata) if is_older else metadata)


def open_runs(runs: PathLike | Iterable[PathLike], labels: Any) -> list[tuple[str, RunFolder]]:
    """Return each with its label, which by default is its folder's name."""
    paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else list(map(Path, runs))
    if not paths:
        raise ValueError("This needs at least one run.")
    if labels is None:
        paths = list(dict.fromkeys(paths))
        labels = _telling_names([path.resolve() for path in paths])
    labels = [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(labels) != len(paths):
        raise ValueError(f"labels={labels} must have one entry for each of {len(paths)} runs.")
    return list(zip(labels, map(open_run, paths), strict=True))


def _telling_names(paths: list[Path]) -> list[str]:
    """Return the folders' names, with as many of their parents as tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def read_metrics(run: PathLike) -> dict[str, np.ndarray]:
    """Return each column of a run's `metrics.csv`, with the shape `[seeds, updates]`.

    Args:
        run: Its folder. It may still be training.

    Examples:
        >>> runs.read_metrics("runs/a")["step"].tolist()
        [[2048, 4096], [2048, 4096]]
    """
    return open_run(run).metrics()


def dataframe(runs: PathLike | Iterable[PathLike], *, labels: Iterable[str] | None = None) -> Any:
    """Return the metrics of runs as one pandas table, with a row for each seed and update.

    Args:
        runs: One run's folder, or several.
        labels: What the column `run` says for each. By default it is the folder's name.

    Examples:
        >>> runs.dataframe("runs/a").groupby(["run", "step"])["entropy"].mean().shape
        (2,)
    """
    pandas = from_extra("pandas", "pandas")
    tables = []
    for label, run in open_runs(runs, labels):
        table = pandas.DataFrame({"run": label, **{x: y.ravel() for x, y in run.metrics().items()}})
        of_seed = {seed: x.label for x in run.seed_groups(label) for seed in x.seeds}
        tables.append(table.assign(run=table["seed"].map(of_seed)))
    return pandas.concat(tables, ignore_index=True)


def new_folder(parent: str, env: Any) -> Path:
    """Make an empty one, named for the environment and the time."""
    env = env if isinstance(env, str) else name_of(env)
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', env)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    Path(parent).mkdir(exist_ok=True)
    for attempt in count(1):
        path = Path(parent, name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def check_is_free(path: Path) -> None:
    for name, kind in ((CONFIG, "run"), (SWEEP, "sweep")):
        if (local_path(path) / name).exists():
            raise ValueError(
                f"{path} already exists and has a {name}. A {kind} is never overwritten: choose "
                f"another folder, or go on with purejaxppo resume {path}."
            )
    if path.exists() and not (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def _is_leftover(path: Path) -> bool:
    """Say whether a process leaves this if it is killed before its work has begun."""
    is_lock = path.name in (METRICS, LOCK) and not path.stat().st_size
    return is_lock or path.name.startswith(UNFINISHED)
