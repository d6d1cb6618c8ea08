"""Demonstrations and preferences: their types, their files, and drawing steps from them."""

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

_NEEDED = ("obs", "actions", "lengths")
_OPTIONAL = ("terminated", "returns")
_OF_PAIRS = ("pairs", "labels")

Transitions = dict[str, PyTree]  # with the keys that `transitions_at` gives


class Trajectories(struct.PyTreeNode):
    """A pytree of `N` episodes, or pieces of episodes, padded to `T` steps.

    Attributes:
        obs: `[N, T + 1, ...]`, the raw observation before each action, and the one after the last.
        actions: `[N, T, ...]`, the actions as the environment receives them.
        lengths: `[N]`, the number of steps in each trajectory, from 1 to `T`.
        terminated: `[N]`, whether each trajectory ended by termination, as opposed to being cut
            off. It is optional, but GAIL and AIRL need it.
        returns: `[N]`, the true returns. They are optional, and only `simulate_preferences` reads
            them.

    Examples:
        >>> obs, actions = jnp.zeros((2, 6, 4)), jnp.zeros((2, 5), int)
        >>> rewards.Trajectories(obs, actions, lengths=jnp.array([5, 3])).save("two.npz")
    """

    obs: PyTree
    actions: PyTree
    lengths: Array
    terminated: Array | None = None
    returns: Array | None = None

    def save(self, path: PathLike) -> None:
        """Write the trajectories to a file, for `load_demonstrations`.

        Args:
            path: The `.npz` file to write.
        """
        check_trajectories(self)
        write_archive(Path(path), _trimmed(self))


class Preferences(struct.PyTreeNode):
    """A pytree of `P` comparisons between pairs of trajectories.

    Attributes:
        trajectories: The `Trajectories` that were compared.
        pairs: `[P, 2]`, the indices of the two trajectories in each comparison.
        labels: `[P]`, which is 1 if the first is better, 0 if the second is, and 0.5 for a tie.

    Examples:
        >>> rewards.Preferences(demonstrations, jnp.array([[0, 1]]), jnp.ones(1)).save("pair.npz")
    """

    trajectories: Trajectories
    pairs: Array
    labels: Array

    def save(self, path: PathLike) -> None:
        """Write the preferences and their trajectories to a file, for `load_preferences`.

        Args:
            path: The `.npz` file to write.
        """
        check_trajectories(self.trajectories)
        check_pairs(self)
        of_pairs = {"pairs": self.pairs, "labels": self.labels}
        write_archive(Path(path), _trimmed(self.trajectories) | of_pairs)


def load_demonstrations(path: PathLike) -> Trajectories:
    """Read demonstrations from a file. A bad file raises a `ValueError` that names the array.

    Args:
        path: An `.npz` file with the arrays that `docs/formats.md` lists.

    Returns:
        `Trajectories` of NumPy arrays.

    Examples:
        >>> demonstrations.save("expert.npz")
        >>> rewards.load_demonstrations("expert.npz").lengths.shape
        (10,)
    """
    with blamed_on(path):
        return _trajectories(read_archive(Path(path)), _NEEDED)


def load_preferences(path: PathLike) -> Preferences:
    """Read preferences from a file. A bad file raises a `ValueError` that names the array.

    Args:
        path: An `.npz` file with the arrays that `docs/formats.md` lists.

    Returns:
        `Preferences` of NumPy arrays.

    Examples:
        >>> preferences.save("compared.npz")
        >>> rewards.load_preferences("compared.npz").pairs.shape
        (5, 2)
    """
    with blamed_on(path):
        arrays = read_archive(Path(path))
        trajectories = _trajectories(arrays, _NEEDED + _OF_PAIRS)
        preferences = Preferences(trajectories, arrays["pairs"], arrays["labels"])
        check_pairs(preferences)
        return preferences


def on_device(trajectories: Trajectories) -> Trajectories:
    """Convert to JAX arrays, which traced indices can index. The true returns are dropped."""
    trajectories = jax.tree.map(jnp.asarray, trajectories)
    lengths, terminated = trajectories.lengths.astype(jnp.int32), trajectories.terminated
    terminated = jnp.zeros_like(lengths, bool) if terminated is None else terminated.astype(bool)
    return trajectories.replace(lengths=lengths, terminated=terminated, returns=None)


def padded_length(trajectories: Trajectories) -> int:
    return int(jax.tree.leaves(trajectories.actions)[0].shape[1])


def transitions_at(trajectories: Trajectories, index: Array, time: Array) -> Transitions:
    """Return step `time` of trajectory `index`. The two index arrays broadcast together."""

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
    """Return the steps as `[T, trajectories]`, and a mask that is false on the padding.

    `index` picks the trajectories. By default all are taken.
    """
    index = jnp.arange(len(trajectories.lengths)) if index is None else index
    time = jnp.arange(padded_length(trajectories))[:, None]
    # Pad by repeating the last step, since the user's padding could make a network return NaN.
    last = trajectories.lengths[index] - 1
    return transitions_at(trajectories, index, jnp.minimum(time, last)), time <= last


def random_steps(trajectories: Trajectories, key: Array, count: int) -> tuple[Array, Array]:
    """Draw steps uniformly, never from the padding. Return their `index` and `time`."""
    ends = trajectories.lengths.cumsum()
    draws = jax.random.randint(key, (count,), 0, ends[-1], ends.dtype)
    index = jnp.searchsorted(ends, draws, side="right")
    return index, draws - (ends - trajectories.lengths)[index]


def _trajectories(arrays: Mapping[str, PyTree], needed: tuple[str, ...]) -> Trajectories:
    if unknown := arrays.keys() - {*_NEEDED, *_OPTIONAL, *_OF_PAIRS}:
        raise unknown_name("array", min(unknown), needed + _OPTIONAL)
    if missing := [name for name in needed if name not in arrays]:
        raise ValueError(f"it has no array {missing[0]}. It needs {', '.join(needed)}.")
    fields: dict[str, Any] = {name: arrays.get(name) for name in _NEEDED + _OPTIONAL}
    check_trajectories(trajectories := Trajectories(**fields))
    return trajectories


def _trimmed(trajectories: Trajectories) -> dict[str, PyTree]:
    """Return the fields, without the padding beyond the longest trajectory."""
    longest = int(np.max(trajectories.lengths))
    return vars(trajectories) | {
        "obs": jax.tree.map(lambda x: x[:, : longest + 1], trajectories.obs),
        "actions": jax.tree.map(lambda x: x[:, :longest], trajectories.actions),
    }
