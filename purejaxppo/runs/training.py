"""Starting a run in a folder, and picking it up again."""

import datetime
import logging
import platform
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import jax

from purejaxppo.checkpoints import read_state
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import to_record
from purejaxppo.distributions import BoxActions
from purejaxppo.errors import name_of
from purejaxppo.runs.agents import config_of, with_canonical_name
from purejaxppo.runs.folder import CONFIG, METRICS, RunFolder, open_run
from purejaxppo.runs.history import newest_good
from purejaxppo.runs.loop import Loop
from purejaxppo.runs.memory import check_memory
from purejaxppo.runs.metrics_file import MetricsWriter
from purejaxppo.runs.trackers import Callback, import_tensorboard
from purejaxppo.storage import UNFINISHED, PathLike, write_json
from purejaxppo.train import Trainer, make_trainer

PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "distrax")

_log = logging.getLogger(__name__)


def train(
    config: Config | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    seeds: int = 1,
    seed: int = 0,
    checkpoint_seconds: float = 60,
    tensorboard: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Train in the new folder `out`, by default one under `runs/`, and return its path.

    The agents are those of `jax.vmap(train)(jax.random.split(jax.random.key(seed), seeds))`.
    `callback` receives each row of `metrics.csv` as a dict.
    """
    config = with_canonical_name(as_config(config))
    options: dict[str, Any] = {
        "seeds": checks.count("seeds", seeds),
        "seed": checks.seed("seed", seed),
        "checkpoint_seconds": checks.number(0)("checkpoint_seconds", checkpoint_seconds),
        "tensorboard": checks.switch("tensorboard", tensorboard),
    }
    if out is not None:
        _check_is_free(Path(out))
    if tensorboard:
        import_tensorboard()
    trainer = _prepare(config)
    check_memory(trainer, int(seeds))

    path = _new_folder(config) if out is None else Path(out)
    path.mkdir(parents=True, exist_ok=True)
    with closing(MetricsWriter(path / METRICS)) as table:
        _check_is_free(path)  # again, now that no other process can take it
        write_json(path / CONFIG, "run", to_record(config) | options | _surroundings(trainer))
        Loop(open_run(path), trainer, None, table, callback).finish(progress)
    return path


def resume(
    run: PathLike,
    *,
    config: Config | Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Go on from the newest good checkpoint, to the same bits as an unbroken run.

    Pass your own environment, network or optimiser again, such as `config={"env": MyEnv()}`.
    """
    folder = open_run(run)
    with closing(MetricsWriter(folder.path / METRICS)) as table:
        trainer, state = _prepare(config_of(folder, config)), None
        _warn_of_changes(folder, trainer)
        # With neither, it was killed before its first checkpoint.
        if folder.checkpoints() or (folder.path / METRICS).stat().st_size:
            state = read_state(*newest_good(folder, trainer.config, set_aside=True), trainer)
        Loop(folder, trainer, state, table, callback).finish(progress)
    return folder.path


def _check_is_free(path: Path) -> None:
    if (path / CONFIG).exists():
        raise ValueError(
            f"{path} already exists and has a {CONFIG}. A run is never overwritten: choose another "
            f"folder, or go on with purejaxppo resume {path}."
        )
    if path.exists() and not (path.is_dir() and all(map(_is_leftover, path.iterdir()))):
        raise ValueError(f"{path} already exists and is not an empty folder. Choose another.")


def _is_leftover(path: Path) -> bool:
    """What a process leaves if it is killed before its run has begun."""
    return path.name.startswith(UNFINISHED) or (path.name == METRICS and not path.stat().st_size)


def _new_folder(config: Config) -> Path:
    env = config.env if isinstance(config.env, str) else name_of(config.env)
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', env)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _prepare(config: Config) -> Trainer:
    trainer = make_trainer(config)
    if trainer._path.unavailable:
        _log.warning(
            "Training is slower than it could be: it runs on %s.", trainer._path.description
        )
    return trainer


def _surroundings(trainer: Trainer) -> dict[str, Any]:
    actions = trainer._env.default_actions
    return {
        "action_space": {"continuous": isinstance(actions, BoxActions), "size": actions.size},
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in PACKAGES},
            "device": jax.devices()[0].device_kind,
            "kernel": trainer._path.instruction_set,
        },
    }


def _warn_of_changes(run: RunFolder, trainer: Trainer) -> None:
    now = _surroundings(trainer)["versions"]
    changed = [
        f"{name} was {before} and is {now.get(name)}"
        for name, before in run.facts["versions"].items()
        if now.get(name) != before
    ]
    if changed:
        _log.warning("The last bits may differ from an unbroken run's: %s.", "; ".join(changed))
