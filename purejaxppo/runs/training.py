"""Starting a run in a folder, and resuming it."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from purejaxppo.agent.mixed import boxes_in
from purejaxppo.agent.policy import Policy
from purejaxppo.checkpoints.folder import open_checkpoint
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import from_record, to_record
from purejaxppo.core.types import TrainState
from purejaxppo.runs.driver.loop import Loop
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.trackers import Callback, import_tracker
from purejaxppo.runs.driver.versions import check_changes, check_versions
from purejaxppo.runs.store.agents import (
    GivenConfig,
    first_policies,
    newest_checkpoint,
    recorded_config,
    with_canonical_name,
)
from purejaxppo.runs.store.folder import (
    CHECKPOINTS,
    CONFIG,
    METRICS,
    SWEEP,
    RunFolder,
    check_is_free,
    new_folder,
    open_run,
)
from purejaxppo.runs.store.metrics_file import MetricsWriter
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import choose_devices
from purejaxppo.scaling.sharding import Programs, ShardedTrainer
from purejaxppo.train import Trainer
from purejaxppo.util.errors import opening_stored
from purejaxppo.util.storage import PathLike, write_json


def train(
    config: Config | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    seeds: int = 1,
    seed: int = 0,
    init_from: PathLike | None = None,
    devices: int | None = None,
    devices_per_agent: int = 1,
    checkpoint_seconds: float = 60,
    tensorboard: bool = False,
    wandb: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Train several seeds side by side, and write their metrics and checkpoints to a new folder.

    The agents are the same as those of
    `jax.vmap(make_train(config))(jax.random.split(jax.random.key(seed), seeds))`.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.
        out: A new or empty folder. By default it is `runs/ENV-DATE-TIME`.
        seeds: The number of agents to train.
        seed: The integer that all their random keys derive from.
        init_from: Another run's folder or a policy's file, whose policies the agents start from.
        devices: The number of devices to use. By default it is `devices_per_agent`, or with
            several hosts, all their devices.
        devices_per_agent: The number of devices that split each agent's environments.
        checkpoint_seconds: The time between checkpoints, or 0 for one at every 5% of the run.
        tensorboard: Whether to also log to `tensorboard/` in the run's folder.
        wandb: Whether to also log to Weights & Biases, with a series for each seed.
        callback: A function that is called with each row of `metrics.csv`, as a dict of numbers.
        progress: Whether to show progress on standard error.

    Returns:
        The path of the run's folder.

    Examples:
        >>> print(runs.train(config, "runs/b", seeds=2))
        runs/b
    """
    chosen = choose_devices(devices, devices_per_agent)
    config = with_canonical_name(as_config(config))
    settings = to_record(config) | {
        "seeds": checks.agents("seeds", seeds),
        "seed": checks.seed("seed", seed),
        **chosen.layout,
        "checkpoint_seconds": checks.number(0)("checkpoint_seconds", checkpoint_seconds),
        "tensorboard": checks.switch("tensorboard", tensorboard),
        "wandb": checks.switch("wandb", wandb),
        "init_from": None if init_from is None else str(Path(init_from).resolve()),
    }
    hosts.check_agreement(settings)
    hosts.on_leader(lambda: None if out is None else check_is_free(Path(out)))
    for name in ("tensorboard", "wandb"):
        if settings[name]:
            import_tracker(name)  # to fail before the folder is created
    programs = Programs(ShardedTrainer(config, chosen), int(seeds))
    check_memory(programs)
    policies = _first_policies(settings, programs.trainer)

    metadata = settings | task_record(programs.trainer)
    metadata["versions"] = check_versions(programs, [config])
    if wandb:
        metadata["wandb_id"] = uuid.uuid4().hex
    path = hosts.on_leader(
        lambda: str(new_folder("runs", config.env) if out is None else Path(out))
    )
    folder = RunFolder(Path(path), metadata)
    with hosts.entered_on_leader(partial(creating_run, folder)) as table:
        Loop(folder, programs, table, callback, progress).finish(policies)
    return folder.path


@contextmanager
def creating_run(run: RunFolder) -> Iterator[MetricsWriter]:
    """Create and lock the run's folder, and write its `config.json`."""
    run.path.mkdir(parents=True, exist_ok=True)
    with closing(MetricsWriter(run.path / METRICS)) as table:
        check_is_free(run.path)  # again, now that no other process can take the folder
        write_json(run.path / CONFIG, "run", run.metadata)
        yield table


@opening_stored()
def resume(
    run: PathLike,
    *,
    config: GivenConfig = None,
    total_timesteps: int | None = None,
    devices: int | None = None,
    devices_per_agent: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Continue a run or a sweep from its newest undamaged checkpoint.

    On the same machine, devices and versions, the result is bit for bit that of an uninterrupted
    run.

    Args:
        run: The folder of the run or the sweep.
        config: Your custom objects, as for `load`.
        total_timesteps: A larger budget for the whole run. From here on, the schedules are those
            of a run that had this budget from the start.
        devices: The number of devices to use. By default, as many as the run began on.
        devices_per_agent: The number of devices that split each agent's environments. By default,
            as many as before.
        callback: A function that is called with each new row of `metrics.csv`, as for `train`.
        progress: Whether to show progress on standard error.

    Returns:
        The path of the folder.

    Examples:
        >>> print(runs.resume("runs/a"))
        runs/a
    """
    if Path(run, SWEEP).exists():
        from purejaxppo.runs.sweeps.sweeping import resume_sweep  # slow: it needs Matplotlib

        if total_timesteps is not None:
            raise ValueError(f"{run} is a sweep, which keeps no agents to train further.")
        if callback:
            raise ValueError(f"{run} is a sweep, which has no metrics for a callback.")
        return resume_sweep(Path(run), config, devices, devices_per_agent, progress).path
    found = open_run(run)
    chosen = choose_devices(devices, devices_per_agent, found.metadata)
    folder, config = _lengthened(found, config, total_timesteps)
    hosts.check_agreement({**folder.record, **chosen.layout})
    with hosts.entered_on_leader(lambda: closing(MetricsWriter(folder.path / METRICS))) as table:
        programs = Programs(ShardedTrainer(config, chosen), folder.seeds)
        check_memory(programs)
        start = _resume_point(folder, programs.trainer)
        versions = check_versions(programs, [config.replace(total_timesteps=folder.budgets[0])])
        check_changes(folder.path / CONFIG, folder.metadata, chosen, versions)
        if folder is not found:
            hosts.on_leader(partial(write_json, folder.path / CONFIG, "run", folder.metadata))
        Loop(folder, programs, table, callback, progress).finish(start)
    return folder.path


def _resume_point(run: RunFolder, trainer: Trainer) -> TrainState | Policy | None:
    """Return the newest checkpoint's state, or what the run first started from if it has none."""

    def find_newest() -> str | None:
        if not run.checkpoints() and not (run.path / METRICS).stat().st_size:
            return None  # the run was killed before its first checkpoint
        return newest_checkpoint(run, trainer.config, set_aside=True).path.name

    if name := hosts.on_leader(find_newest):
        return open_checkpoint(run.path / CHECKPOINTS / name).read_state(trainer, on_host=True)
    return _first_policies(run.metadata, trainer)


def _lengthened(run: RunFolder, given: GivenConfig, budget: int | None) -> tuple[RunFolder, Config]:
    """Return the run and its config, with `budget` as their `total_timesteps` if it is given."""
    before = run.metadata["total_timesteps"]
    if budget is None:
        return run, recorded_config(run.record, run.path, given)
    if (budget := checks.timesteps("total_timesteps", budget)) < before:
        raise ValueError(
            f"total_timesteps={budget:,} is the whole run's new budget, so it can't be under the "
            f"{before:,} that {run.path} has."
        )
    # A whole `Config` from the user may have the old budget or the new one.
    config = from_record(run.record, run.path, given).replace(total_timesteps=before)
    config = recorded_config(run.record, run.path, config).replace(total_timesteps=budget)
    changes = {"total_timesteps": budget, "earlier_timesteps": run.budgets}
    return run if budget == before else RunFolder(run.path, {**run.metadata, **changes}), config


def _first_policies(metadata: Mapping[str, Any], trainer: Trainer) -> Policy | None:
    source = metadata.get("init_from")
    return first_policies(Path(source), trainer, metadata["seeds"]) if source else None


def task_record(trainer: Trainer) -> dict[str, Any]:
    """Return the facts about the environment that `diagnose` reads from `config.json`."""
    env, actions = trainer.env, trainer.env.default_actions
    dimensions = sum(box.size for box in boxes_in(actions))
    space = {"continuous": dimensions > 0, "size": dimensions or actions.size}
    if env.is_game or trainer.setup.players.past_selves or trainer.config.teams:
        space["self_play"] = True
    return {"action_space": space, "recorded_time_limit": trainer.setup.time_limit}
