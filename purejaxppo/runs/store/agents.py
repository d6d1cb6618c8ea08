"""The agents of a run, from its newest good checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from purejaxppo.checkpoints.folder import read_state
from purejaxppo.config import Config, checks
from purejaxppo.config.records import (
    ONLY_IN_TRAINING,
    differences,
    for_acting,
    from_record,
    to_record,
)
from purejaxppo.core.types import TrainState
from purejaxppo.envs.suites import canonical_name
from purejaxppo.extensions.evaluation import at_its_best
from purejaxppo.runs.store.folder import RunFolder, open_run
from purejaxppo.runs.store.history import newest_good
from purejaxppo.train import Trainer, make_trainer
from purejaxppo.util.storage import PathLike

GivenConfig = Config | Mapping[str, Any] | None  # to supply a user's own objects

_log = logging.getLogger(__name__)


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
    return trainer, at_its_best(state) if checks.switch("best", best) else state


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
    # Not an error, as data that is computed again may differ in its last bits.
    if record.get("reward") and record["reward"] != to_record(config)["reward"]:
        _log.warning("This reward stage has other data or weights than %s began with.", folder)
    return config


def with_canonical_name(config: Config) -> Config:
    return config.replace(env=canonical_name(config.env)) if isinstance(config.env, str) else config


def seed_keys(run: RunFolder) -> Array:
    return jax.random.split(jax.random.key(run.metadata["seed"]), run.seeds)


def unused_key(seed_key: Array) -> Array:
    """Keys 0 to 2 of this split started the training."""
    return jax.random.split(seed_key, 4)[3]
