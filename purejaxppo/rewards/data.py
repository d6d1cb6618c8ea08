"""Demonstrations and preferences. `docs/formats.md` describes their arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.rewards.archives import read_archive, write_archive
from purejaxppo.rewards.validation import check_pairs, check_trajectories
from purejaxppo.util.errors import blamed_on, unknown_name
from purejaxppo.util.storage import PathLike

_NEEDED, _OPTIONAL, _OF_PAIRS = (
    ("obs", "actions", "lengths"),
    ("terminated", "returns"),
    ("pairs", "labels"),
)

Transitions = dict[str, PyTree]  # with the keys that `transitions_at` gives


class Trajectories(struct.PyTreeNode):
    """These are `N` episodes, or pieces of them, padded to `T` steps. They are a pytree.

    Attributes:
        obs: `[N, T + 1, ...]`, raw: the one before each action, and the one after the last.
        actions: `[N, T, ...]`, as the environment receives them.
        lengths: `[N]`, from 1 to `T`.
        terminated: `[N]`, whether each ended the task. GAIL and AIRL need it.
        returns: `[N]`, the true returns, which only `simulate_preferences` reads.

    Examples:
        >>> obs, actions = jnp.zeros((2, 6, 4)), jnp.zeros((2, 5), int)
        >>> rewards.Trajectories(obs, actions, lengths=jnp.array([5, 3])).save("two.npz")
    """

    obs: PyTree  # `[trajectories, steps + 1, ...]`: before each action, and after the last
    actions: PyTree  # `[trajectories, steps, ...]`
    lengths: Array
    terminated: Array | None = None  # whether each ended the task; by default none did
    returns: Array | None = None  # no learner reads them

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file for `load_demonstrations`."""
        check_trajectories(self)
        write_archive(Path(path), _trimmed(self))


class Preferences(struct.PyTreeNode):
    """These are `P` comparisons of trajectories. They are a pytree.

    Attributes:
        trajectories: What was compared.
        pairs: `[P, 2]`, of indices into them.
        labels: `[P]`: 1 if the first is the better, 0 if the second is, and 0.5 for a tie.

    Examples:
        >>> rewards.Preferences(demonstrations, jnp.array([[0, 1]]), jnp.ones(1)).save("pair.npz")
    """

    trajectories: Trajectories
    pairs: Array  # `[pairs, 2]`, of indices into them
    labels: Array  # 1 if the first is the better, 0 if the second is, and 0.5 for a tie

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file for `load_preferences`."""
        check_trajectories(self.trajectories)
        check_pairs(self)
        of_pairs = {"pairs": self.pairs, "labels": self.labels}
        write_archive(Path(path), _trimmed(self.trajectories) | of_pairs)


def load_demonstrations(path: PathLike) -> Trajectories:
    """Read `Trajectories`. A bad file raises a `ValueError` that names the array.

    Args:
        path: An `.npz` file, with the arrays of `docs/formats.md`.

    Examples:
        >>> demonstrations.save("expert.npz")
        >>> rewards.load_demonstrations("expert.npz").lengths.shape
        (10,)
    """
    with blamed_on(path):
        return _trajectories(read_archive(Path(path)), _NEEDED)


def load_preferences(path: PathLike) -> Preferences:
    """Read `Preferences`. A bad file raises a `ValueError` that names the array.

    Args:
        path: An `.npz` file, with the arrays of `docs/formats.md`.

    Examples:
        >>> preferences.save("compared.npz")
        >>> rewards.load_preferences("compared.npz").pairs.shape
        (5, 2)
    """
    with blamed_on(path):
        arrays = read_archive(Path(path))
        trajectories = _trajectories(arrays, _NEEDED + _OF_PAIRS)
        check_pairs(preferences := Preferences(trajectories, *map(arrays.__getitem__, _OF_PAIRS)))
        return preferences


def on_device(trajectories: Trajectories) -> Trajectories:
    """Convert the arrays, so that traced indices can pick from them."""
    trajectories = jax.tree.map(jnp.asarray, trajectories)
    lengths, terminated = trajectories.lengths.astype(jnp.int32), trajectories.terminated
    terminated = jnp.zeros_like(lengths, bool) if terminated is None else terminated.astype(bool)
    return trajectories.replace(lengths=lengths, terminated=terminated, returns=None)


def padded_length(trajectories: Trajectories) -> int:
    return int(jax.tree.leaves(trajectories.actions)[0].shape[1])


def transitions_at(trajectories: Trajectories, index: Array, time: Array) -> Transitions:
    """Return the steps at these times of these trajectories. The two arrays broadcast."""

    def at(tree: PyTree, time: Array) -> PyTree:
        return jax.tree.map(lambda x: x[index, time], tree)

    assert trajectories.terminated is not None
    ended = time == trajectories.lengths[index] - 1
    return {
        "obs": at(trajectories.obs, time),
        "action": at(trajectories.actions, time),
        "next_obs": at(trajectories.obs, time + 1),
        "ended": ended,
        "terminated": ended & trajectories.terminated[index],
    }


def time_major(trajectories: Trajectories, index: Array | None = None) -> tuple[Transitions, Array]:
    """Lay these or all trajectories out as `[steps, trajectories]`, and mark the real steps."""
    index = jnp.arange(len(trajectories.lengths)) if index is None else index
    time = jnp.arange(padded_length(trajectories))[:, None]
    # Padding repeats the last step, as the caller's own could make a network give NaN.
    last = trajectories.lengths[index] - 1
    return transitions_at(trajectories, index, jnp.minimum(time, last)), time <= last


def random_steps(trajectories: Trajectories, key: Array, count: int) -> tuple[Array, Array]:
    """Draw steps uniformly, never from the padding, and return their trajectories and times."""
    ends = trajectories.lengths.cumsum()
    draws = jax.random.randint(key, (count,), 0, ends[-1], ends.dtype)
    index = jnp.searchsorted(ends, draws, side="right")
    return index, draws - (ends - trajectories.lengths)[index]


def _trajectories(arrays: Mapping[str, PyTree], needed: tuple[str, ...]) -> Trajectories:
    for name in arrays.keys() - {*_NEEDED, *_OPTIONAL, *_OF_PAIRS}:
        raise unknown_name("array", name, needed + _OPTIONAL)
    if missing := [name for name in needed if name not in arrays]:
        raise ValueError(f"it has no array {missing[0]}. It needs {', '.join(needed)}.")
    fields: dict[str, Any] = {name: arrays.get(name) for name in _NEEDED + _OPTIONAL}
    check_trajectories(trajectories := Trajectories(**fields))
    return trajectories


def _trimmed(trajectories: Trajectories) -> dict[str, PyTree]:
    longest = int(np.max(trajectories.lengths))
    return vars(trajectories) | {
        "obs": jax.tree.map(lambda x: x[:, : longest + 1], trajectories.obs),
        "actions": jax.tree.map(lambda x: x[:, :longest], trajectories.actions),
    }
