"""The agents of a run: adding a checkpoint of them, and opening the newest good one."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from purejaxppo.agent.policy import Policy, load_policy, started_from
from purejaxppo.checkpoints.folder import read_arrays, read_manifest, read_state, save_checkpoint
from purejaxppo.checkpoints.names import by_stored_name, from_stored_names
from purejaxppo.config import Config, built_in_name, checks
from purejaxppo.config.records import (
    ONLY_IN_TRAINING,
    differences,
    for_acting,
    from_record,
    policy_settings,
    to_record,
)
from purejaxppo.core.types import TrainState
from purejaxppo.envs.suites import canonical_name
from purejaxppo.extensions.builtin import with_best_policy
from purejaxppo.runs.store.folder import CHECKPOINTS, RunFolder, open_run
from purejaxppo.train import Trainer, make_trainer
from purejaxppo.util.errors import blamed_on, opening_stored
from purejaxppo.util.storage import UNFINISHED, DamagedError, PathLike, sync

GivenConfig = Config | Mapping[str, Any] | None  # to supply a user's own objects
_KEPT = 3

_log = logging.getLogger(__name__)


@opening_stored()
def load(run: PathLike, *, config: GivenConfig = None) -> tuple[Config, TrainState]:
    """Return a run's config, and its newest good state with the axis `[seeds]` in front.

    Args:
        run: Its folder. It may still be training.
        config: Your own objects and functions, such as a network or extensions, which files
            hold by name only. It is the whole `Config`, or a mapping such as `{"env": MyEnv()}`.

    Examples:
        >>> config, state = runs.load("runs/a")
        >>> state.hparams["gamma"].shape
        (2,)
    """
    folder = open_run(run)
    config = config_of(folder, config)
    trainer = make_trainer(config.replace(kernel="xla"))
    return config, _newest_state(folder, config, trainer, only_to_act=False)


@opening_stored()
def open_agents(run: RunFolder, given: GivenConfig, best: bool) -> tuple[Trainer, TrainState]:
    """Open them to act, on any machine and with no extensions. The state is on the host."""
    record = for_acting(run.record)
    config = from_record(record, run.path, given).replace(**ONLY_IN_TRAINING)
    config = recorded_config(record, run.path, config)
    trainer = make_trainer(config.replace(kernel=config.kernel.replace("fused", "auto")))
    state = _newest_state(run, config, trainer, only_to_act=True)
    if (done := int(state.update_index[0])) < config.num_updates:
        _log.warning(
            "%s is unfinished: this is from after %d of its %d updates.",
            *(run.path, done, config.num_updates),
        )
    return trainer, with_best_policy(state) if checks.switch("best", best) else state


def open_agent(
    run: RunFolder, seed_index: int, given: GivenConfig, best: bool
) -> tuple[Trainer, TrainState]:
    if seed_index not in range(run.seeds):
        raise ValueError(
            f"seed_index={seed_index!r} must be from 0 to {run.seeds - 1} in this run."
        )
    trainer, states = open_agents(run, given, best)
    return trainer, pick_agents(states, seed_index)


def pick_agents(states: TrainState, index: int | np.ndarray) -> TrainState:
    """Their environments stay on the host: they are most of a state, and acting needs none."""
    chosen: TrainState = jax.tree.map(lambda x: x[index], states)
    return jax.device_put(chosen.replace(envs=None)).replace(envs=chosen.envs)


def _newest_state(
    run: RunFolder, config: Config, trainer: Trainer, only_to_act: bool
) -> TrainState:
    while True:
        listed = run.checkpoints()
        try:
            newest = newest_good(run, config, only_to_act=only_to_act)
            return read_state(*newest, trainer, only_to_act=only_to_act, on_host=only_to_act)
        except Exception:
            # A live run may have discarded it meanwhile, and Orbax's errors have no one type.
            if all(path.exists() for path in listed[:1]):
                raise


def config_of(run: RunFolder, given: GivenConfig) -> Config:
    return recorded_config(run.record, run.path, given)


def recorded_config(record: Mapping[str, Any], folder: Path, given: GivenConfig) -> Config:
    config = with_canonical_name(from_record(record, folder, given))
    if changed := differences(record, config):
        raise ValueError(f"This is not the config of {folder}: {'; '.join(changed)}.")
    if record.get("reward") and record["reward"] != to_record(config)["reward"]:
        raise ValueError(
            f"This reward stage has other data or weights than {folder} began with. Load those "
            "from their file, as computing them again may change their last bits."
        )
    return config


def with_canonical_name(config: Config) -> Config:
    return config.replace(env=canonical_name(config.env)) if isinstance(config.env, str) else config


def seed_keys(run: RunFolder) -> Array:
    return jax.random.split(jax.random.key(run.metadata["seed"]), run.seeds)


def unused_key(seed_key: Array) -> Array:
    """Keys 0 to 2 of this split started the training."""
    return jax.random.split(seed_key, 4)[3]


def add_checkpoint(run: RunFolder, config: Config, state: TrainState, update: int) -> None:
    """Only the holder of the run's lock may call this."""
    folder = run.path / CHECKPOINTS
    draft, target = folder / f"{UNFINISHED}-{uuid.uuid4().hex}", folder / str(update)
    try:
        save_checkpoint(draft, config, state)
        if target.exists():
            _discard(target)
        draft.rename(target)
        sync(folder)
        for old in [path for path in run.checkpoints() if int(path.name) <= update][_KEPT:]:
            _discard(old)
    finally:
        for leftover in folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def newest_good(
    run: RunFolder, config: Config | None, *, set_aside: bool = False, only_to_act: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Find it and its manifest. Damaged ones are named, and renamed if to be `set_aside`."""
    damaged = []
    for path in run.checkpoints():
        try:
            manifest = read_manifest(path)
        except DamagedError as error:
            if not path.exists():  # a live run has just discarded it
                raise FileNotFoundError(f"{path} has gone.") from error
            _log.warning("%s Trying the one before.", error)
            damaged.append(path)
            continue
        record = for_acting(manifest["config"]) if only_to_act else manifest["config"]
        if (
            config and record.get("total_timesteps") in run.budgets
        ):  # the run may have been lengthened since
            record = record | {"total_timesteps": config.total_timesteps}
        if config and (changed := differences(record, config)):
            raise ValueError(f"The config has changed since {path}: {'; '.join(changed)}.")
        for bad in damaged if set_aside else ():  # or they would count among those kept
            bad.rename(bad.with_name(f"damaged-{bad.name}-{uuid.uuid4().hex[:8]}"))
        return path, manifest
    names = ", ".join(map(str, damaged))
    raise ValueError(
        f"{run.path} has no good checkpoint" + (f": {names} damaged." if names else ".")
    )


def _discard(checkpoint: Path) -> None:
    """Rename it first, so that a kill can't leave half of it under its old name."""
    checkpoint.rename(checkpoint.with_name(f"{UNFINISHED}-{uuid.uuid4().hex}"))


def first_policies(source: Path, trainer: Trainer, seeds: int) -> Policy:
    """Return one for each seed. If there are too few, they are used again in turn."""
    fresh = jax.eval_shape(lambda: trainer.policy(trainer.init(jax.random.key(0))))
    with blamed_on(f"The run can't start from {source}"):
        if source.is_file():
            policies = jax.tree.map(lambda x: x[None], _of_file(source, trainer))
        else:
            policies = _of_run(source, trainer, fresh)
        jax.eval_shape(jax.vmap(started_from, (0, None)), policies, fresh)
    chosen: Policy = jax.tree.map(lambda x: np.asarray(x)[np.arange(seeds) % len(x)], policies)
    return chosen


def _of_file(path: Path, trainer: Trainer) -> Policy:
    network, distribution = trainer.config.network, trainer.config.distribution
    own_network = None if built_in_name("network", network) else network
    return load_policy(path, network=own_network, distribution=distribution)


def _of_run(path: Path, trainer: Trainer, fresh: Policy) -> Policy:
    """Only its arrays are read, so neither its environment nor its extensions are needed."""
    run = open_run(path)
    if changed := differences(policy_settings(run.record), trainer.config):
        raise ValueError(f"{'; '.join(changed)}.")
    if (run.record["algorithm"] == "q_learning") != (fresh.epsilon is not None):
        raise ValueError("only one of them has Q-values in the place of a policy.")
    stored = read_arrays(*newest_good(run, None))
    if not _has_critic(run.record) or not fresh.network.has_critic:
        fresh = fresh.replace(network=fresh.network.with_critic(False))
        fresh = fresh.replace(params=fresh.params | {"critic": {}})
    arrays = {}
    for name, like in by_stored_name(fresh).items():
        shape = (run.seeds, *like.shape)
        is_stored = name.startswith(("params/", "obs_moments/", "return_moments/"))
        arrays[name] = stored.get(name, np.empty(0)) if is_stored else np.zeros(shape, like.dtype)
        if arrays[name].shape != shape:
            found = f"shape {arrays[name].shape[1:]}" if name in stored else "no such array"
            raise ValueError(
                f"this config gives {name} the shape {like.shape}, and it has {found}."
            )
    return from_stored_names(arrays, fresh)


def _has_critic(record: Mapping[str, Any]) -> bool:
    return record["algorithm"] not in ("reinforce", "q_learning")
