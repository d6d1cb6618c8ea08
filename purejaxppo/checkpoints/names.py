"""The names of a state's arrays in a checkpoint, which stay the same when the source changes.

A stored name is a path, such as `params/actor/output/bias`. `_NAMES` maps each field's name in the
source to its stored name. To rename a field, change its key there. Changing a value changes the
format, which needs a new version and a step in `migrations.py`.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import BetaActions, CustomActions
from purejaxppo.agent.mixed import MixedActions
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.a3c import A3CState
from purejaxppo.algorithms.objectives import PenaltyState
from purejaxppo.algorithms.reinforce import ReinforceState
from purejaxppo.core.normalize import Moments
from purejaxppo.core.types import (
    AdamState,
    Configured,
    EnvBatch,
    EpisodeLog,
    ExtensionStates,
    PyTree,
    RewardPeak,
    TrainState,
)
from purejaxppo.envs.pools import KeptStarts
from purejaxppo.envs.randomized import RandomizedState
from purejaxppo.envs.sim_to_real import Delayed
from purejaxppo.envs.suites.shared import Timed
from purejaxppo.extensions.builtin import EvaluationState
from purejaxppo.loop.opponents import Rival
from purejaxppo.rewards.adversarial import Discriminator
from purejaxppo.rewards.model import RewardModel
from purejaxppo.rewards.penalty import KLState


def _unchanged(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# A class that is not here is a user's or a library's, and its fields keep their own names.
_NAMES: dict[type, dict[str, str]] = {
    TrainState: {
        **_unchanged("params hparams env_params obs_moments return_moments envs carry episodes"),
        "reward_peak": "reward_peak",
        "opt_state": "optimizer",
        "critic_opt_state": "critic_optimizer",
        "algorithm_state": "algorithm",
        "extensions": "extensions",
        "configured": "configured",
        "key_data": "key",
        "update_index": "updates",
    },
    Configured: _unchanged("hparams env_params facts"),
    AdamState: {"steps": "steps", "mean": "first_moment", "mean_square": "second_moment"},
    Moments: _unchanged("mean var weight clip"),
    RewardPeak: _unchanged("size quiet patience"),
    EnvBatch: _unchanged("obs state pool delayed rival"),
    Rival: _unchanged("carry seat owed"),
    KeptStarts: {**_unchanged("ready progress carry"), "key_data": "key"},
    EpisodeLog: _unchanged("returns discounted_returns lengths mean_return mean_length"),
    RandomizedState: _unchanged("inner drawn"),
    Delayed: _unchanged("actions steps"),
    Timed: _unchanged("inner time"),
    PenaltyState: _unchanged("beta_factor"),
    A3CState: _unchanged("stale_params"),
    ReinforceState: _unchanged("baseline"),
    ExtensionStates: _unchanged("common by_env"),
    EvaluationState: _unchanged("last_return best_return best_policy"),
    KLState: _unchanged("reference inner log_factor"),
    Discriminator: {**_unchanged("model others counts"), "opt_state": "optimizer"},
    RewardModel: {"net": "network", "termination_reward": "termination_reward"},
    Policy: _unchanged("params obs_moments return_moments actions epsilon"),
    BoxActions: _unchanged("low high"),
    MixedActions: _unchanged("parts"),
    BetaActions: _unchanged("space"),
    CustomActions: _unchanged("space"),
}
_PATH_ENTRY = re.compile(
    r"""\['([\w.-]+)'\] | \[(\d+)\] | \.(\w+) | (\[(?:'[^']*'|"[^"]*"|[^\]])*\])""", re.VERBOSE
)

Tree = TypeVar("Tree", TrainState, Policy)
Pieces = dict[str, tuple[int, ...]]  # the name and shape of each parameter in a flat vector


def by_stored_name(state: TrainState | Policy | Configured) -> dict[str, Any]:
    """Return each array by its stored name. Adam's flat moments are split by parameter."""
    arrays: dict[str, Any] = {}
    for name, leaf, pieces in _leaves(state):
        arrays |= {name: leaf} if pieces is None else split_vector(leaf, pieces)
    return arrays


def from_stored_names(arrays: Mapping[str, np.ndarray], like: Tree) -> Tree:
    """Undo `by_stored_name`, for a state with the structure and shapes of `like`."""

    def joined(pieces: Pieces, batch_shape: tuple[int, ...]) -> np.ndarray:
        return np.concatenate([arrays[name].reshape(*batch_shape, -1) for name in pieces], -1)

    leaves = (
        arrays[name] if pieces is None else joined(pieces, leaf.shape[:-1])
        for name, leaf, pieces in _leaves(like)
    )
    state: Tree = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return state


def split_vector(vector: Any, pieces: Pieces) -> dict[str, Any]:
    """Cut the last axis of `vector` into arrays of these shapes."""
    arrays, start = {}, 0
    for name, shape in pieces.items():
        start, piece = start + math.prod(shape), vector[..., start : start + math.prod(shape)]
        arrays[name] = piece.reshape(*vector.shape[:-1], *shape)
    return arrays


def as_name(path: str) -> str:
    """Turn JAX's `.params['actor'][0]` into `params/actor/0`. Unusual keys keep their brackets."""
    return _PATH_ENTRY.sub(lambda entry: f"/{entry[entry.lastindex or 0]}", path).removeprefix("/")


def _leaves(state: PyTree) -> Iterator[tuple[str, Any, Pieces | None]]:
    """Yield each leaf's stored name, the leaf, and its pieces if it is one of Adam's moments."""
    for name, leaf, pieces in _paths(state):
        yield _part_first(name), leaf, pieces and {_part_first(x): y for x, y in pieces.items()}


def _part_first(name: str) -> str:
    """Put an extension's name first: `extensions/common/reward` becomes `reward/common`."""
    return re.sub(r"^extensions/(common|by_env)/([^/]+)", r"\2/\1", name)


def _paths(node: PyTree, path: str = "") -> Iterator[tuple[str, Any, Pieces | None]]:
    names = _NAMES.get(type(node))
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if not keys:
            yield as_name(path), node, None
            continue
        (key,) = keys
        here = path + str(GetAttrKey(names[key.name]) if names else key)
        if isinstance(node, AdamState) and key.name != "steps":
            yield as_name(here), child, {as_name(here + x): shape for x, shape in node.layout}
        else:
            yield from _paths(child, here)
