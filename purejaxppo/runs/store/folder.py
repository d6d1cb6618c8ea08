"""A run's folder: creating one, and reading its `config.json` and metrics. JAX is not needed."""

import datetime
import re
import shlex
from collections.abc import Mapping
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
from purejaxppo.util.storage import LOCK, UNFINISHED, PathLike, local_path, read_json

CHECKPOINTS, CONFIG, METRICS, SWEEP = "checkpoints", "config.json", "metrics.csv", "sweep.json"
TUNE = "tune.json"  # which a language model's run has in place of `CONFIG`
_REQUIRED: dict[str, Any] = {  # in `config.json`
    **dict.fromkeys(("seed", "seeds", "num_envs", "num_steps", "total_timesteps"), int),
    "env": str,
    "checkpoint_seconds": int | float,
    "tensorboard": bool,
    "action_space": dict,
    "versions": dict,
}


class SeedGroup(NamedTuple):
    """The seeds of a run that share their hyperparameters and environment parameters.

    A run has a single group, unless `runs.save` wrote it from a `vmap` over those numbers.
    """

    label: str
    values: dict[str, Any]  # the numbers that replace the config's
    seeds: list[int]


@dataclass(frozen=True)
class RunFolder:
    """A run on the disk. `open_run` builds one."""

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
        """List each `total_timesteps` that the run has had, the current one last."""
        return [*self.metadata.get("earlier_timesteps", ()), self.metadata["total_timesteps"]]

    @property
    def record(self) -> dict[str, Any]:
        """Return the part of `config.json` that records the `Config`."""
        return {name: value for name, value in self.metadata.items() if is_setting(name)}

    def checkpoints(self) -> list[Path]:
        """List the checkpoints, newest first. Each is named for its number of updates."""
        found = (path for path in (self.path / CHECKPOINTS).glob("*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name), reverse=True)

    def metrics(self, updates: int | None = None) -> dict[str, np.ndarray]:
        """Read each metric as `[seeds, updates]`, for the first `updates` updates or for all."""
        return read_table(self.path / METRICS, self.seeds, updates)

    def seed_groups(self, label: str) -> list[SeedGroup]:
        return group_seeds(self.metadata, self.seeds, label)

    @property
    def resume_command(self) -> str:
        return resume_command(self.path, self.metadata["env"])


def group_seeds(metadata: Mapping[str, Any], seeds: int, label: str = "") -> list[SeedGroup]:
    """Group the seeds. A group's label is `label`, then the values that set the group apart."""
    by_seed = metadata.get("by_seed", {})
    varied = [name for name, column in by_seed.items() if len(set(column)) > 1]
    groups: dict[str, SeedGroup] = {}
    for seed in range(seeds):
        values = {name: column[seed] for name, column in by_seed.items()}
        text = ", ".join([label, *(f"{name}={values[name]}" for name in varied)])
        groups.setdefault(text, SeedGroup(text, values, [])).seeds.append(seed)
    return list(groups.values())


def resume_command(path: Path, env: str) -> str:
    """Return the shell command that resumes a run or a sweep."""
    return _command("resume", str(path), env=env)


def train_best_command(sweep: Path, env: Any = None) -> str:
    """Return the shell command that trains a sweep's best setting."""
    return _command("train", "--config", str(sweep / "best.json"), env=env)


def _command(*words: str, env: Any) -> str:
    # Code that a stored file names is imported only if the command names it too.
    flags = ["--env", env] if is_factory(env) else []
    return shlex.join(["purejaxppo", *words, *flags])


def open_run(path: PathLike) -> RunFolder:
    """Read a run's `config.json`, or raise a `ValueError` that says why `path` is not a run."""
    file = Path(path, CONFIG)
    if Path(path, SWEEP).exists():
        raise ValueError(
            f"{path} is a sweep, which keeps no agents. For a run of its best setting: "
            f"{train_best_command(Path(path))}"
        )
    if Path(path, TUNE).exists():
        raise ValueError(f"{path} is a language model's run, which only resume and report take.")
    if not file.is_file():
        raise ValueError(f"{path} is not a run: there is no {file}.")
    metadata = read_json(file, "run", _REQUIRED)
    is_before_0_2 = "path" not in metadata["versions"]
    return RunFolder(Path(path), as_once_meant(metadata) if is_before_0_2 else metadata)


def read_metrics(run: PathLike) -> dict[str, np.ndarray]:
    """Read a run's `metrics.csv`.

    Args:
        run: The run's folder. The run may still be training.

    Returns:
        A dict from each column's name to a NumPy array of shape `[seeds, updates]`.

    Examples:
        >>> runs.read_metrics("runs/a")["step"].tolist()
        [[2048, 4096], [2048, 4096]]
    """
    return open_run(run).metrics()


def new_folder(parent: str, env: Any) -> Path:
    """Create an empty folder in `parent`, named for the environment and the time."""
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
    """Raise `ValueError` unless a new run or sweep may be written to `path`."""
    for name, kind in ((CONFIG, "run"), (SWEEP, "sweep")):
        if (local_path(path) / name).exists():
            raise ValueError(
                f"{path} already exists and has a {name}. A {kind} is never overwritten: choose "
                f"another folder, or continue it with purejaxppo resume {path}."
            )
    if path.exists() and not (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def _is_leftover(path: Path) -> bool:
    """Say whether a process that was killed before it wrote its config could have left `path`."""
    is_lock = path.name in (METRICS, LOCK) and not path.stat().st_size
    return is_lock or path.name.startswith(UNFINISHED)
