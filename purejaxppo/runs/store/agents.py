"""A run's agents on the disk: adding a checkpoint, and loading the newest undamaged one."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from purejaxppo.agent.fitting import started_from
from purejaxppo.agent.policy import Policy, load_policy
from purejaxppo.checkpoints.folder import Checkpoint, open_checkpoint, save_checkpoint
from purejaxppo.checkpoints.names import by_stored_name, from_stored_names
from purejaxppo.config import Config, built_in_name, checks
from purejaxppo.config.records import (
    ONLY_IN_TRAINING,
    WITH_DIGEST,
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

GivenConfig = Config | Mapping[str, Any] | None  # supplies the user's custom objects
_CHECKPOINTS_KEPT = 3

_log = logging.getLogger(__name__)


@opening_stored()
def load(run: PathLike, *, config: GivenConfig = None) -> tuple[Config, TrainState]:
    """Load a run's config and the state of all its seeds.

    Args:
        run: The run's folder. The run may still be training.
        config: Your custom objects and functions, such as a network or extensions, since a run
            records only their names. Give the whole `Config`, or a mapping with just those
            fields, such as `{"env": MyEnv()}`.

    Returns:
        `(config, state)`. The state is from the newest undamaged checkpoint, and each of its
        arrays has a leading `[seeds]` axis.

    Examples:
        >>> config, state = runs.load("runs/a")
        >>> state.hparams["gamma"].shape
        (2,)
    """
    folder = open_run(run)
    config = recorded_config(folder.record, folder.path, config)
    trainer = make_trainer(config.replace(kernel="xla"))
    return config, _newest_state(folder, config, trainer, only_to_act=False)


@opening_stored()
def open_agents(run: RunFolder, given: GivenConfig, best: bool) -> tuple[Trainer, TrainState]:
    """Load all seeds of a run in order to act with them. Their state stays on the host.

    Unlike `load`, this needs no extensions, schedules or reward stage from the user, and no
    compiler for the fused kernel. With `best`, each state has its best policy's parameters.
    """
    record = for_acting(run.record)
    config = from_record(record, run.path, given).replace(**ONLY_IN_TRAINING)
    config = recorded_config(record, run.path, config)
    trainer = make_trainer(config.replace(kernel="auto") if config.kernel == "fused" else config)
    state = _newest_state(run, config, trainer, only_to_act=True)
    done, total = int(state.update_index[0]), config.num_updates
    if done < total:
        _log.warning(
            "%s is unfinished: using it after %d of its %d updates.", run.path, done, total
        )
    return trainer, with_best_policy(state) if checks.switch("best", best) else state


class StoredAgent(NamedTuple):
    """One seed of a run, ready to act."""

    trainer: Trainer
    state: TrainState
    policy: Policy
    key: Array  # for its episodes


def open_agent(run: RunFolder, seed_index: int, given: GivenConfig, best: bool) -> StoredAgent:
    """Load one seed of a run, as `open_agents` does."""
    if seed_index not in range(run.seeds):
        raise ValueError(
            f"seed_index={seed_index!r} must be from 0 to {run.seeds - 1} in this run."
        )
    trainer, states = open_agents(run, given, best)
    state, key = pick_agents(states, seed_index), evaluation_key(seed_keys(run)[seed_index])
    return StoredAgent(trainer, state, trainer.policy(state), key)


def output_path(
    run: RunFolder, out: PathLike | None, seed_index: int, best: bool, ending: str
) -> Path:
    """Return `out`, or by default a path in the run's folder such as `seed-0-best.gif`."""
    if out is not None:
        return Path(out)
    return run.path / (f"seed-{seed_index}-best{ending}" if best else f"seed-{seed_index}{ending}")


def pick_agents(states: TrainState, index: int | np.ndarray) -> TrainState:
    """Move some agents to the device, without their environments, which acting doesn't need."""
    chosen: TrainState = jax.tree.map(lambda x: x[index], states)
    return jax.device_put(chosen.replace(envs=None)).replace(envs=chosen.envs)


def _newest_state(
    run: RunFolder, config: Config, trainer: Trainer, only_to_act: bool
) -> TrainState:
    while True:
        listed = run.checkpoints()
        try:
            checkpoint = newest_checkpoint(run, config, only_to_act=only_to_act)
            return checkpoint.read_state(trainer, only_to_act=only_to_act, on_host=only_to_act)
        except Exception:
            # Try again if a live run deleted the checkpoint. Orbax's errors have no common type.
            if not listed or listed[0].exists():
                raise


def recorded_config(record: Mapping[str, Any], folder: Path, given: GivenConfig) -> Config:
    """Rebuild a recorded config with the user's objects, and check that they change no setting."""
    config = with_canonical_name(from_record(record, folder, given))
    if changed := differences(record, config):
        raise ValueError(f"This is not the config of {folder}: {'; '.join(changed)}.")
    for part in WITH_DIGEST:
        if record.get(part) and record[part] != to_record(config)[part]:
            raise ValueError(
                f"This {part} object has other data or weights than {folder} began with. Load "
                "them from a file, since computing them again may change their last bits."
            )
    return config


def with_canonical_name(config: Config) -> Config:
    """Spell the environment's name as its suite does, so that records can be compared."""
    return config.replace(env=canonical_name(config.env)) if isinstance(config.env, str) else config


def seed_keys(run: RunFolder) -> Array:
    """Return the key that each seed of the run started from."""
    return jax.random.split(jax.random.key(run.metadata["seed"]), run.seeds)


def evaluation_key(seed_key: Array) -> Array:
    """Derive a key that training never used: `Trainer.init` takes keys 0 to 2 of this split."""
    return jax.random.split(seed_key, 4)[3]


def add_checkpoint(run: RunFolder, config: Config, state: TrainState, update: int) -> None:
    """Add a checkpoint atomically, and delete old ones. The caller must hold the run's lock."""
    folder = run.path / CHECKPOINTS
    draft, target = folder / f"{UNFINISHED}-{uuid.uuid4().hex}", folder / str(update)
    try:
        save_checkpoint(draft, config, state)
        if target.exists():
            _discard(target)
        draft.rename(target)
        sync(folder)
        up_to_now = [path for path in run.checkpoints() if int(path.name) <= update]
        for old in up_to_now[_CHECKPOINTS_KEPT:]:
            _discard(old)
    finally:
        for leftover in folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)


def newest_checkpoint(
    run: RunFolder, config: Config | None, *, set_aside: bool = False, only_to_act: bool = False
) -> Checkpoint:
    """Open the newest undamaged checkpoint, with a warning for each damaged one after it.

    Args:
        run: The run.
        config: If given, the checkpoint must have been written with this config.
        set_aside: Rename the damaged checkpoints, so that they don't count among those kept.
        only_to_act: Don't compare the settings that only training needs.
    """
    damaged = []
    for path in run.checkpoints():
        try:
            checkpoint = open_checkpoint(path)
            break
        except DamagedError as error:
            if not path.exists():  # a live run has just deleted it
                raise FileNotFoundError(f"{path} has been deleted.") from error
            _log.warning("%s Trying the one before.", error)
            damaged.append(path)
    else:
        reason = f": {', '.join(map(str, damaged))} damaged" if damaged else ""
        raise ValueError(f"{run.path} has no good checkpoint{reason}.")

    if config:
        record = for_acting(checkpoint.record) if only_to_act else checkpoint.record
        if record.get("total_timesteps") in run.budgets:  # the run may have been lengthened since
            record["total_timesteps"] = config.total_timesteps
        if changed := differences(record, config):
            raise ValueError(f"The config has changed since {path}: {'; '.join(changed)}.")
    if set_aside:
        for path in damaged:
            path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))
    return checkpoint


def _discard(checkpoint: Path) -> None:
    """Mark a checkpoint for deletion, so that a kill can't leave half of it under its name."""
    checkpoint.rename(checkpoint.with_name(f"{UNFINISHED}-{uuid.uuid4().hex}"))


def first_policies(source: Path, trainer: Trainer, seeds: int) -> Policy:
    """Load a policy for each seed from a run or a policy's file, repeating them if too few."""
    fresh = jax.eval_shape(lambda: trainer.policy(trainer.init(jax.random.key(0))))
    with blamed_on(f"The run can't start from {source}"):
        if source.is_file():
            policies = jax.tree.map(lambda x: x[None], _policy_of_file(source, trainer))
        else:
            policies = _policies_of_run(source, trainer, fresh)
        jax.eval_shape(jax.vmap(started_from, (0, None)), policies, fresh)
    chosen: Policy = jax.tree.map(lambda x: np.asarray(x)[np.arange(seeds) % len(x)], policies)
    return chosen


def _policy_of_file(path: Path, trainer: Trainer) -> Policy:
    network, distribution = trainer.config.network, trainer.config.distribution
    custom_network = None if built_in_name("network", network) else network
    return load_policy(path, network=custom_network, distribution=distribution)


def _policies_of_run(path: Path, trainer: Trainer, fresh: Policy) -> Policy:
    """Read another run's policies from its arrays alone, without its environment or extensions."""
    run = open_run(path)
    if changed := differences(policy_settings(run.record), trainer.config):
        raise ValueError(f"{'; '.join(changed)}.")
    if (run.record["algorithm"] == "q_learning") != (fresh.epsilon is not None):
        raise ValueError("only one of them has Q-values in the place of a policy.")
    stored = newest_checkpoint(run, None).read_arrays()
    if run.record["algorithm"] in ("reinforce", "q_learning") or not fresh.network.has_critic:
        fresh = fresh.replace(network=fresh.network.with_critic(False))
        fresh = fresh.replace(params=fresh.params | {"critic": {}})
    arrays = {}
    for name, like in by_stored_name(fresh).items():
        shape = (run.seeds, *like.shape)
        if not name.startswith(("params/", "obs_moments/", "return_moments/")):
            arrays[name] = np.zeros(shape, like.dtype)  # the new run supplies these itself
        elif name in stored and stored[name].shape == shape:
            arrays[name] = stored[name]
        else:
            found = f"shape {stored[name].shape[1:]}" if name in stored else "no such array"
            raise ValueError(
                f"this config gives {name} the shape {like.shape}, and that run has {found}."
            )
    return from_stored_names(arrays, fresh)
