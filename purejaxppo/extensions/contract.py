"""What each method of an extension may return, and errors that say how a result differs."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import OPTIONAL_METRICS, Flat, Metrics, PyTree
from purejaxppo.util.errors import unknown_name

OF_SAMPLES = ("obs", "next_obs", "action", "log_prob", "advantage", "target")
_ALWAYS = ("state", "per_env", "metrics")
_CHANGES = {
    "init": ("state", "per_env", "params", "policy"),
    "before_update": (*_ALWAYS, "hparams", "env_params"),
    "at_reset": ("env_params",),
    "after_rollout": (*_ALWAYS, "reward", "data"),
    "after_advantages": (*_ALWAYS, *OF_SAMPLES, "more_samples", "data"),
    "loss": ("loss", "metrics"),
    "after_update": (*_ALWAYS, "hparams", "env_params", "params", "policy", "reset_optimizer"),
}
_RESERVED_METRICS = (
    *OPTIONAL_METRICS,
    "episode_return",
    "episode_length",
    "episodes",
    "spikes",
    "grad_norm",
    "skipped_steps",
    "learning_rate",
    "eval_return",
    "seed",
    "update",
    "step",
    "wall_time",
    "run",
)


def changes_of(hook: str, result: Any) -> dict[str, Any]:
    """Return a method's result as a dict, after checking its keys."""
    allowed = _CHANGES[hook]
    if hook == "loss" and not isinstance(result, Mapping):
        result = {"loss": result}
    if not isinstance(result, Mapping | None):
        raise ValueError(
            f"it must return a dict of what it changes, with keys among {', '.join(allowed)}, but "
            f"it returned a {type(result).__name__}."
        )
    for name in result or {}:
        if name not in allowed:
            raise unknown_name("key in its result", name, allowed)
    return dict(result or {})


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """Make the leaves strongly typed, so that a function fed its own output compiles once."""

    def as_array(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, int | float) and not hasattr(leaf, "dtype"):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be an array, but it is {leaf!r}. Keep "
                "anything else as an attribute of the extension."
            )
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if getattr(array, "weak_type", False) else array

    return jax.tree.map_with_path(as_array, tree)


def like(name: str, given: PyTree, expected: PyTree) -> PyTree:
    """Return `given` in the dtypes of `expected`, whose structure and shapes it must have."""
    given = as_arrays(name, given)
    if expected is None and given is not None:
        raise ValueError(f"there is no {name} to change. Return a first one from init.")
    if len({jax.tree.structure(given), jax.tree.structure(expected)}) > 1:
        raise ValueError(f"{name} must be nested as {_shapes(expected)}, not {_shapes(given)}.")

    def cast(path: Any, new: Any, old: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        if new.shape != old.shape:
            raise ValueError(f"{where} must have the shape {old.shape}, not {new.shape}.")
        if _is_float(new) and not _is_float(old):
            raise ValueError(f"{where} is {old.dtype}, so it can't take {new.dtype} values.")
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.map_with_path(cast, given, expected)


def starting_with(name: str, tree: PyTree, shape: tuple[int, ...], axes: str) -> PyTree:
    """Check that every array's shape starts with `shape`. `axes` names it in the message."""
    tree = as_arrays(name, tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"the shape of {name}{jax.tree_util.keystr(path)} must start with {axes}, which is "
                f"{shape}, but it is {leaf.shape}."
            )
    return tree


def trainable(params: PyTree) -> PyTree:
    params = as_arrays("params", params)
    for path, leaf in jax.tree.leaves_with_path(params):
        if not _is_float(leaf):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {leaf.dtype}, which has no gradient. "
                "Keep it in the state."
            )
    return jax.tree.map(lambda x: x.astype(jnp.float32), params)


def flat_like(name: str, obs: PyTree, observations: Observations, old: Flat) -> Flat:
    """Flatten raw observations that take the place of `old`."""
    return observations.flatten(like(name, obs, observations.unflatten(old)))


def checked_metrics(given: Any, known: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Metrics:
    """Check that each metric has a new name, and is one number or has this `shape`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"metrics must be a dict of numbers, not a {type(given).__name__}.")
    metrics = {}
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w/.-]*", name):
            raise ValueError(f"the metric {name!r} must be named in letters, digits and _ / . -")
        if name in known or name in _RESERVED_METRICS:
            raise ValueError(f"there is already a metric {name!r}. Choose another name.")
        value = one_or_each(f"metrics[{name!r}]", value, shape)
        is_count = jnp.issubdtype(value.dtype, jnp.integer)
        metrics[name] = value.astype(jnp.int32 if is_count else jnp.float32)
    return metrics


def one_or_each(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(value, int | float) and not hasattr(value, "dtype"):
        raise ValueError(f"{name} must be an array, not {type(value).__name__}.")
    if jnp.shape(value) not in ((), shape):
        each = f", or one for each sample with the shape {shape}" if shape else ""
        raise ValueError(f"{name} must be one number{each}, but its shape is {jnp.shape(value)}.")
    return jnp.broadcast_to(value, shape)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _shapes(tree: PyTree) -> str:
    return str(jax.tree.map(lambda x: list(x.shape), tree))
