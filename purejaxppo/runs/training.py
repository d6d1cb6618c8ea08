"""Starting a run in a folder, and picking it up again."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.policy import Policy
from purejaxppo.checkpoints.folder import read_manifest, read_state
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import from_record, to_record
from purejaxppo.runs.driver.loop import Loop
from purejaxppo.runs.driver.memory import check_memory
from purejaxppo.runs.driver.progress import Callback, import_tracker
from purejaxppo.runs.driver.versions import check_changes, check_versions
from purejaxppo.runs.store.agents import (
    GivenConfig,
    config_of,
    first_policies,
    newest_good,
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
    """Train agents side by side in a new run folder, and return its path.

    They are those of `jax.vmap(make_train(config))(jax.random.split(jax.random.key(seed), seeds))`.

    Args:
        config: As for `make_train`.
        out: A new or empty folder. By default it is `runs/ENV-DATE-TIME`.
        seeds: How many agents.
        seed: The number that all their keys derive from.
        init_from: Another run's folder, whose policies they start from, or a policy's file.
        devices: How many devices to spread them over.
        devices_per_agent: So many of those share out each agent's environments.
        checkpoint_seconds: The time between checkpoints, or 0 for one at every 5% of the run.
        tensorboard: Whether to log to the folder's `tensorboard/` too.
        wandb: Whether to log to Weights & Biases too, with a series for each seed.
        callback: It receives each row of `metrics.csv` as a dict of numbers.
        progress: Whether to show progress on standard error.

    Examples:
        >>> print(runs.train(config, "runs/b", seeds=2))
        runs/b
    """
    chosen = choose_devices(devices, devices_per_agent)
    config = with_canonical_name(as_config(config))
    trackers = {"tensorboard": tensorboard, "wandb": wandb}
    settings = to_record(config) | {
        "seeds": checks.count("seeds", seeds),
        "seed": checks.seed("seed", seed),
        **chosen.layout,
        "checkpoint_seconds": checks.number(0)("checkpoint_seconds", checkpoint_seconds),
        **{name: checks.switch(name, wanted) for name, wanted in trackers.items()},
        "init_from": None if init_from is None else str(Path(init_from).resolve()),
    }
    hosts.check_agreement(settings)
    hosts.on_leader(lambda: None if out is None else check_is_free(Path(out)))
    for name in filter(trackers.get, trackers):
        import_tracker(name)
    trainer = ShardedTrainer(config, chosen)
    check_memory(programs := Programs(trainer, int(seeds)))
    policies = _first_policies(settings, trainer)

    metadata = settings | task_record(trainer.unsharded)
    metadata["versions"] = check_versions(programs, [config])
    if wandb:
        metadata["wandb_id"] = uuid.uuid4().hex
    table = None
    with ExitStack() as stack:

        def create() -> str:
            nonlocal table
            path = new_folder("runs", config.env) if out is None else Path(out)
            table = stack.enter_context(closing(begin_run(path, metadata)))
            return str(path)

        folder = RunFolder(Path(hosts.on_leader(create)), metadata)
        Loop(folder, programs, table, callback, progress).finish(policies)
    return folder.path


def begin_run(path: Path, metadata: Mapping[str, Any]) -> MetricsWriter:
    """Take the folder, and write its `config.json`. Closing the result lets go of it."""
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        table = stack.enter_context(closing(MetricsWriter(path / METRICS)))
        check_is_free(path)  # again, now that no other process can take it
        write_json(path / CONFIG, "run", metadata)
        stack.pop_all()
    return table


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
    """Go on with a run or a sweep, to the bits of an unbroken one, and return its path.

    Args:
        run: Its folder.
        config: Your own objects, as for `load`.
        total_timesteps: A larger budget for the whole run. From here on, its schedules are those of
            a run that had that budget from the start.
        devices: How many devices to use. By default, as many as it began on.
        devices_per_agent: As for `train`, and by default as before.
        callback: As for `train`. It gets the rows that it hasn't had.
        progress: As for `train`.

    Examples:
        >>> print(runs.resume("runs/a"))
        runs/a
    """
    if Path(run, SWEEP).exists():
        from purejaxppo.runs.sweeps.sweeping import resume_sweep  # it imports Matplotlib

        if total_timesteps is not None:
            raise ValueError(f"{run} is a sweep, which keeps no agents to train further.")
        if callback:
            raise ValueError(f"{run} is a sweep, which has no metrics for a callback.")
        return resume_sweep(Path(run), config, devices, devices_per_agent, progress).path
    found = open_run(run)
    chosen = choose_devices(devices, devices_per_agent, found.metadata)
    folder, config = _lengthened(found, config, total_timesteps)
    hosts.check_agreement({**folder.record, **chosen.layout})
    table = None
    with ExitStack() as stack:

        def lock_folder() -> str | None:
            nonlocal table
            table = stack.enter_context(closing(MetricsWriter(folder.path / METRICS)))
            # With neither, it was killed before its first checkpoint.
            if folder.checkpoints() or (folder.path / METRICS).stat().st_size:
                return newest_good(folder, config, set_aside=True)[0].name
            return None

        trainer = ShardedTrainer(config, chosen)
        check_memory(programs := Programs(trainer, folder.seeds))
        if newest := hosts.on_leader(lock_folder):
            path = folder.path / CHECKPOINTS / newest
            start: Any = read_state(path, read_manifest(path), trainer.unsharded, on_host=True)
        else:
            start = _first_policies(folder.metadata, trainer)
        versions = check_versions(programs, [config.replace(total_timesteps=folder.budgets[0])])
        check_changes(folder.path / CONFIG, folder.metadata, chosen, versions)
        if folder is not found:
            hosts.on_leader(partial(write_json, folder.path / CONFIG, "run", folder.metadata))
        Loop(folder, programs, table, callback, progress).finish(start)
    return folder.path


def _lengthened(run: RunFolder, given: GivenConfig, budget: int | None) -> tuple[RunFolder, Config]:
    before = run.metadata["total_timesteps"]
    if budget is None:
        return run, config_of(run, given)
    if (budget := checks.count("total_timesteps", budget)) < before:
        raise ValueError(
            f"total_timesteps={budget:,} is the whole run's new budget, so it can't be under the "
            f"{before:,} that {run.path} has."
        )
    # A whole config may have either budget.
    config = from_record(run.record, run.path, given).replace(total_timesteps=before)
    config = config_of(run, config).replace(total_timesteps=budget)
    changes = {"total_timesteps": budget, "earlier_timesteps": run.budgets}
    return run if budget == before else RunFolder(run.path, {**run.metadata, **changes}), config


def _first_policies(metadata: Mapping[str, Any], trainer: ShardedTrainer) -> Policy | None:
    source = metadata.get("init_from")
    return first_policies(Path(source), trainer.unsharded, metadata["seeds"]) if source else None


def task_record(trainer: Trainer) -> dict[str, Any]:
    """Return what the diagnosis must know about the environment."""
    env, actions = trainer.env, trainer.env.default_actions
    game = {"self_play": True} if env.is_game else {}
    space = {"continuous": isinstance(actions, BoxActions), "size": actions.size, **game}
    return {"action_space": space, "recorded_time_limit": env.time_limit}
