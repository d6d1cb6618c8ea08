"""The policies of another run, or of a file, for a new run to start from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purejaxppo.agent.policy import Policy, load_policy, started_from
from purejaxppo.checkpoints.folder import read_arrays
from purejaxppo.checkpoints.names import by_stored_name, from_stored_names
from purejaxppo.config import built_in_name
from purejaxppo.config.records import differences, policy_settings
from purejaxppo.runs.store.agents import newest_good
from purejaxppo.runs.store.folder import open_run
from purejaxppo.train import Trainer
from purejaxppo.util.errors import blamed_on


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
