"""Starting a run in a folder, and picking it up again."""

import logging
import platform
from collections.abc import Mapping
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from purejaxppo import hosts
from purejaxppo.checkpoints import read_manifest, read_state
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import to_record
from purejaxppo.distributions import BoxActions
from purejaxppo.runs.agents import config_of, with_canonical_name
from purejaxppo.runs.claims import CONFIG, METRICS, SWEEP, check_is_free, new_folder
from purejaxppo.runs.folder import CHECKPOINTS, RunFolder, open_run
from purejaxppo.runs.history import newest_good
from purejaxppo.runs.layout import choose_mesh, layout_of
from purejaxppo.runs.loop import Loop
from purejaxppo.runs.memory import check_memory
from purejaxppo.runs.metrics_file import MetricsWriter
from purejaxppo.runs.trackers import Callback, import_tensorboard
from purejaxppo.sharding import ShardedTrainer
from purejaxppo.storage import PathLike, write_json

PACKAGES = ("purejaxppo", "jax", "jaxlib", "flax", "optax", "gymnax", "distrax")

_log = logging.getLogger(__name__)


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
    """Train in the new folder `out`, by default one under `runs/`, and return its path.

    The agents are those of `jax.vmap(train)(jax.random.split(jax.random.key(seed), seeds))`.
    `callback` receives each row of `metrics.csv` as a dict.
    """
    mesh = choose_mesh(devices, devices_per_agent)
    config = with_canonical_name(as_config(config))
    settings = to_record(config) | {
        "seeds": checks.count("seeds", seeds),
        "seed": checks.seed("seed", seed),
        **layout_of(mesh),
        "checkpoint_seconds": checks.number(0)("checkpoint_seconds", checkpoint_seconds),
        "tensorboard": checks.switch("tensorboard", tensorboard),
    }
    hosts.check_agreement(settings)
    if out is not None:
        hosts.on_leader(lambda: check_is_free(Path(out)))
    if tensorboard:
        import_tensorboard()
    trainer = _prepare(config, mesh)
    check_memory(trainer, int(seeds))

    facts, table = settings | _surroundings(trainer), None
    with ExitStack() as stack:

        def create() -> str:
            nonlocal table
            path = new_folder("runs", config.env) if out is None else Path(out)
            path.mkdir(parents=True, exist_ok=True)
            table = stack.enter_context(closing(MetricsWriter(path / METRICS)))
            check_is_free(path)  # again, now that no other process can take it
            write_json(path / CONFIG, "run", facts)
            return str(path)

        folder = RunFolder(Path(hosts.on_leader(create)), facts)
        Loop(folder, trainer, table, callback, progress).finish(None)
    return folder.path


def resume(
    run: PathLike,
    *,
    config: Config | Mapping[str, Any] | None = None,
    devices: int | None = None,
    devices_per_agent: int | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Path:
    """Go on with a run or a sweep, to the same bits as an unbroken one on the same devices.

    Pass your own environment, network or optimiser again, such as `config={"env": MyEnv()}`.
    """
    if Path(run, SWEEP).exists():
        from purejaxppo.runs.sweeps.sweeping import resume_sweep  # it imports Matplotlib

        if callback:
            raise ValueError(f"{run} is a sweep, which has no metrics for a callback.")
        return resume_sweep(Path(run), config, devices, devices_per_agent, progress).path
    folder = open_run(run)
    mesh = choose_mesh(devices, devices_per_agent, folder.facts)
    hosts.check_agreement({**folder.record, **layout_of(mesh)})
    config, table = config_of(folder, config), None
    with ExitStack() as stack:

        def claim() -> str | None:
            nonlocal table
            table = stack.enter_context(closing(MetricsWriter(folder.path / METRICS)))
            # With neither, it was killed before its first checkpoint.
            if folder.checkpoints() or (folder.path / METRICS).stat().st_size:
                return newest_good(folder, config, set_aside=True)[0].name
            return None

        trainer, state = _prepare(config, mesh), None
        if newest := hosts.on_leader(claim):
            path = folder.path / CHECKPOINTS / newest
            state = read_state(path, read_manifest(path), trainer._trainer)
        _warn_of_changes(folder, trainer)
        Loop(folder, trainer, table, callback, progress).finish(state)
    return folder.path


def _prepare(config: Config, mesh: Mesh) -> ShardedTrainer:
    trainer = ShardedTrainer(config, mesh)
    if (path := trainer._trainer._path).unavailable:
        _log.warning("Training is slower than it could be: it runs on %s.", path.description)
    return trainer


def _surroundings(trainer: ShardedTrainer) -> dict[str, Any]:
    actions = trainer._trainer._env.default_actions
    return {
        "action_space": {"continuous": isinstance(actions, BoxActions), "size": actions.size},
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in PACKAGES},
            "device": jax.devices()[0].device_kind,
            "kernel": trainer._trainer._path.instruction_set,
        },
    }


def _warn_of_changes(run: RunFolder, trainer: ShardedTrainer) -> None:
    layout = layout_of(trainer.mesh)
    then = run.facts["versions"] | {name: run.facts.get(name, 1) for name in layout}
    now = _surroundings(trainer)["versions"] | layout
    changed = [f"{x} was {then[x]} and is {now.get(x)}" for x in then if now.get(x) != then[x]]
    if changed and hosts.is_leader():
        _log.warning("The numbers may differ from an unbroken run's: %s.", "; ".join(changed))
