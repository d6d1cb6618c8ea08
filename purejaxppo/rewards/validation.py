"""Checks of demonstrations and preferences. Only the shape of a traced array can be checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.agent.distributions import BoxActions, MultiDiscreteActions
from purejaxppo.agent.mixed import NO_DEMONSTRATIONS, Actions, MixedActions
from purejaxppo.agent.observations import Field
from purejaxppo.envs import EnvSpec
from purejaxppo.rewards.archives import by_name

_BOUNDS_SLACK = 1e-4  # of the range, for rounding


def check_trajectories(data: Any) -> None:
    """Check that the arrays are finite numbers, and that their shapes and lengths agree."""
    if not all(hasattr(data, name) for name in ("obs", "actions", "lengths", "terminated")):
        raise ValueError(f"Expected Trajectories, from load_demonstrations, not {type(data)}.")
    _check_array("lengths", data.lengths, (None,), "[trajectories]")
    count, actions = len(data.lengths), list(by_name(data.actions, "actions"))
    if not actions or not list(by_name(data.obs)):
        raise ValueError("obs and actions must each hold at least one array.")
    _check_array(*actions[0], (count, None, ...), "[trajectories, steps, ...]")
    steps = actions[0][1].shape[1]
    for name, array in actions[1:]:
        _check_array(name, array, (count, steps, ...), "[trajectories, steps, ...]")
    for name, array in by_name(data.obs, "obs"):
        _check_array(name, array, (count, steps + 1, ...), "[trajectories, steps + 1, ...]")
    _check_whole("lengths", data.lengths, 1, steps)
    for name in ("terminated", "returns"):
        if (array := getattr(data, name)) is not None:
            _check_array(name, array, (count,), "[trajectories]")
    if data.terminated is not None:
        _check_whole("terminated", data.terminated, 0, 1)


def check_pairs(preferences: Any) -> None:
    """Check that the pairs index the trajectories, and that the labels are probabilities."""
    _check_array("pairs", preferences.pairs, (None, 2), "[pairs, 2]")
    _check_whole("pairs", preferences.pairs, 0, len(preferences.trajectories.lengths) - 1)
    _check_array("labels", preferences.labels, (len(preferences.pairs),), "[pairs]")
    _check_values("labels", preferences.labels, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")


def check_suits(data: Any, env: EnvSpec) -> None:
    """Check the trajectories, and that they could have come from this environment."""
    seen = [field for field in env.observations.fields if not field.is_privileged]
    taken = jax.tree.leaves(action_fields(env.default_actions, ()))
    check_layout(data, {"obs": seen, "actions": taken}, "environment")
    if not any(map(_is_traced, jax.tree.leaves((data.obs, data.actions, data.lengths)))):
        _check_legal(data, env, _valid_steps(data, "actions"))


def check_layout(data: Any, fields: Mapping[str, Sequence[Field]], reader: str) -> None:
    """Check the trajectories, and that `obs` and `actions` have the fields that `reader` needs."""
    check_trajectories(data)
    for root, of_root in fields.items():
        for field in of_root:
            _check_field(data, root, field, reader)


def action_fields(actions: Actions, path: tuple[Any, ...]) -> Any:
    """Describe an action with the `Field`s of an observation, so that a network can read it."""
    if isinstance(actions, MixedActions):
        raise ValueError(NO_DEMONSTRATIONS)
    if isinstance(actions, MultiDiscreteActions):
        return tuple(action_fields(x, (*path, index)) for index, x in enumerate(actions.parts))
    if isinstance(actions, BoxActions):
        return Field(path, actions.shape, jnp.dtype("float32"))
    return Field(path, (), jnp.dtype("int32"), actions.size, start=actions.start)


def _valid_steps(data: Any, root: str) -> np.ndarray:
    """Return a mask for the arrays of `obs` or `actions`, which is false on the padding."""
    rows = jax.tree.leaves(getattr(data, root))[0].shape[1]
    return np.arange(rows) < np.asarray(data.lengths)[:, None] + (root == "obs")


def _check_field(data: Any, root: str, field: Field, reader: str) -> None:
    tree = getattr(data, root)
    name, array = ".".join(map(str, (root, *field.path))), field.find(tree)
    if not hasattr(array, "shape"):
        found = ", ".join(name for name, _ in by_name(tree, root))
        raise ValueError(f"This {reader} needs an array {name}, but there is only {found}.")
    if array.shape[2:] != field.shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but this {reader} needs "
            f"{array.shape[:2] + field.shape}."
        )
    if field.categories is not None and not (_is_traced(array) or _is_traced(data.lengths)):
        values = np.where(_valid_steps(data, root), np.asarray(array), field.start)
        _check_whole(name, values, field.start, field.start + field.categories - 1)


def _check_legal(data: Any, env: EnvSpec, valid: np.ndarray) -> None:
    """Check that the actions are inside a `Box`'s bounds, or allowed by the action mask."""
    actions = env.default_actions
    if isinstance(actions, BoxActions):
        low, high = np.asarray(actions.low, float), np.asarray(actions.high, float)
        slack = _BOUNDS_SLACK * np.minimum(high - low, 1e4)
        padding = ~valid.reshape(valid.shape + (1,) * low.ndim)
        _check_values(
            "actions",
            data.actions,
            lambda x: padding | ((x >= low - slack) & (x <= high + slack)),
            f"from {low.tolist()} to {high.tolist()}, as the environment receives them",
        )
    elif fields := [field for field in env.observations.fields if field.is_mask]:
        masks = [np.asarray(x.find(data.obs))[:, :-1].reshape(*valid.shape, -1) for x in fields]
        parts = getattr(actions, "parts", [actions])
        ends = np.cumsum([part.size for part in parts])
        by_part = np.split(np.concatenate(masks, -1).astype(bool), ends[:-1], -1)
        named = by_name(data.actions, "actions")
        for (name, taken), legal, part in zip(named, by_part, parts, strict=True):
            chosen = part.start + np.arange(part.size) == np.asarray(taken)[..., None]
            fine = ~valid | (legal & chosen).any(-1) | ~legal.any(-1)
            _check_values(name, taken, lambda _, fine=fine: fine, "legal under the action_mask")


def _check_array(name: str, array: Any, shape: tuple[Any, ...], meaning: str) -> None:
    """Check dtype, shape and finiteness. In `shape`, None is any size and `...` any more axes."""
    dtype = getattr(array, "dtype", None)
    if dtype is None or not any(
        jnp.issubdtype(dtype, x) for x in (jnp.floating, jnp.integer, bool)
    ):
        raise ValueError(
            f"{name} must be an array of numbers, not {dtype or type(array).__name__}."
        )
    sizes = [size for size in shape if size is not ...]
    actual = array.shape[: len(sizes)] if ... in shape else array.shape
    if len(actual) != len(sizes) or any(
        x not in (None, y) for x, y in zip(sizes, actual, strict=True)
    ):
        known = ", ".join({None: "any", ...: "..."}.get(size, str(size)) for size in shape)
        raise ValueError(f"{name} must have shape {meaning}, here [{known}], not {array.shape}.")
    if 0 in actual:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    _check_values(name, array, lambda x: np.abs(x) <= np.finfo(np.float32).max, "finite")


def _check_whole(name: str, array: Any, low: int, high: int) -> None:
    expected = f"whole numbers from {low} to {high}"
    _check_values(name, array, lambda x: (x >= low) & (x <= high) & (x % 1 == 0), expected)


def _check_values(name: str, array: Any, is_valid: Callable[..., Any], expected: str) -> None:
    if not _is_traced(array) and not (fine := is_valid(values := np.asarray(array))).all():
        place = np.unravel_index(np.argmin(fine), fine.shape)
        raise ValueError(
            f"{name}{list(map(int, place))} is {values[place]}, but its values must be {expected}."
        )


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)
