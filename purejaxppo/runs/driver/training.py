"""Starting a run in a folder, and picking it up again."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.checkpoints.folder import read_manifest, read_state
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import to_record
from purejaxppo.runs.driver.loop import Loop
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.trackers import Callback, import_tensorboard
from purejaxppo.runs.driver.versions import (
    check_versions,
    warn_of_changes,
)
from purejaxppo.runs.store.agents import GivenConfig, config_of, with_canonical_name
from purejaxppo.runs.store.folder import CHECKPOINTS, RunFolder, open_run
from purejaxppo.runs.store.history import newest_good
from purejaxppo.runs.store.lock import CONFIG, METRICS, check_is_free, new_folder
from purejaxppo.runs.store.metrics_file import MetricsWriter
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.sharding import ShardedTrainer, sharded_on
from purejaxppo.util.storage import PathLike, write_json


def train(
    config: Config | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    seeds: int = 1,
    seed: int = 0,
    devices: int | None = None,
    devices_per_agent: int = 1,
    checkpoint_seconds: float = 60,
    tensorboard: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Train agents side by side in a new run folder, and return its path.

    They are those of `jax.vmap(make_train(config))(jax.random.split(jax.random.key(seed), seeds))`.

    Args:
        config: As for `make_train`.
        out: A new or empty folder. By default it is `runs/ENV-DATE-TIME`.
        seeds: How many agents.
        seed: The number that all their keys derive from.
        devices: How many devices to spread them over.
        devices_per_agent: So many of those share out each agent's environments.
        checkpoint_seconds: The time between checkpoints, or 0 for one at every 5% of the run.
        tensorboard: Whether to log to the folder's `tensorboard/` too.
        callback: It receives each row of `metrics.csv` as a dict of numbers.
        progress: Whether to show progress on standard error.

    Examples:
        >>> print(runs.train(config, "runs/b", seeds=2))
        runs/b
    """
    chosen = choose_devices(devices, devices_per_agent)
    config = with_canonical_name(as_config(config))
    settings = to_record(config) | {
        "seeds": checks.count("seeds", seeds),
        "seed": checks.seed("seed", seed),
        **chosen.layout,
        "checkpoint_seconds": checks.number(0)("checkpoint_seconds", checkpoint_seconds),
        "tensorboard": checks.switch("tensorboard", tensorboard),
    }
    hosts.check_agreement(settings)
    hosts.on_leader(lambda: None if out is None else check_is_free(Path(out)))
    if tensorboard:
        import_tensorboard()
    trainer = sharded_on(chosen, config)
    check_memory(trainer, int(seeds))

    metadata = settings | {"action_space": _action_space(trainer)}
    metadata["versions"], table = check_versions(trainer), None
    with ExitStack() as stack:

        def create() -> str:
            nonlocal table
            path = new_folder("runs", config.env) if out is None else Path(out)
            path.mkdir(parents=True, exist_ok=True)
            table = stack.enter_context(closing(MetricsWriter(path / METRICS)))
            check_is_free(path)  # again, now that no other process can take it
            write_json(path / CONFIG, "run", metadata)
            return str(path)

        folder = RunFolder(Path(hosts.on_leader(create)), metadata)
        Loop(folder, trainer, table, callback, progress).finish(None)
    return folder.path


def resume_run(
    run: PathLike,
    config: GivenConfig,
    devices: int | None,
    devices_per_agent: int | None,
    callback: Callback | None,
    progress: bool,
) -> Path:
    folder = open_run(run)
    chosen = choose_devices(devices, devices_per_agent, folder.metadata)
    hosts.check_agreement({**folder.record, **chosen.layout})
    config, table = config_of(folder, config), None
    with ExitStack() as stack:

        def lock_folder() -> str | None:
            nonlocal table
            table = stack.enter_context(closing(MetricsWriter(folder.path / METRICS)))
            # With neither, it was killed before its first checkpoint.
            if folder.checkpoints() or (folder.path / METRICS).stat().st_size:
                return newest_good(folder, config, set_aside=True)[0].name
            return None

        trainer, state = sharded_on(chosen, config), None
        check_memory(trainer, folder.seeds)
        if newest := hosts.on_leader(lock_folder):
            path = folder.path / CHECKPOINTS / newest
            state = read_state(path, read_manifest(path), trainer._trainer, on_host=True)
        warn_of_changes(folder.metadata, chosen, check_versions(trainer))
        Loop(folder, trainer, table, callback, progress).finish(state)
    return folder.path


def _action_space(trainer: ShardedTrainer) -> dict[str, Any]:
    actions = trainer._trainer._env.default_actions
    return {"continuous": isinstance(actions, BoxActions), "size": actions.size}
