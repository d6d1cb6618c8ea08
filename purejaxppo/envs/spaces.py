"""From an environment's spaces to the agent's `Observations` and `Actions`.

A space is recognised by its attributes and not its class, so gymnax's, Gymnasium's and a user's all
work.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.agent.distributions import (
    ActionArray,
    BoxActions,
    DiscreteActions,
    MultiDiscreteActions,
)
from purejaxppo.agent.mixed import Actions, MixedActions, boxes_in
from purejaxppo.agent.observations import MASK, Field, Observations
from purejaxppo.core.types import PyTree

# Integer observations are divided by their bound, unless it is so large as to be just the dtype's.
_LARGEST_DIVISOR = 2**16


@dataclass(frozen=True)
class Box:
    """A continuous space, for adapters. Importing gymnax for its `Box` would take seconds."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = jnp.float32


@dataclass(frozen=True)
class Discrete:
    """The `n` integers from `start`, for adapters."""

    n: int
    dtype: Any = jnp.int32
    start: int = 0


@dataclass(frozen=True)
class ChoiceArray:
    """Several `Discrete` spaces whose choices go into one array, as a part of a larger action."""

    choices: tuple[Discrete, ...]
    array: ActionArray


def read_actions(space: Any, squashed: bool = False) -> Actions:
    """Return the `Actions` for an action space. With `squashed`, a `Box`'s pass through tanh."""
    parts = parts_of(space)
    actions: Actions
    if parts is None:
        actions = _one_part(space, squashed)
    elif isinstance(parts, tuple) and parts and all(map(_is_discrete, parts)):
        actions = MultiDiscreteActions(tuple(map(_discrete_actions, parts)))
    else:
        spaces, structure = jax.tree.flatten(_nested_spaces(space), lambda x: parts_of(x) is None)
        if not spaces:
            raise ValueError(f"The action space {space!r} has no actions.")
        arrays = tuple(x.array if isinstance(x, ChoiceArray) else None for x in spaces)
        actions = MixedActions(tuple(_one_part(x, squashed) for x in spaces), structure, arrays)
    if squashed and not boxes_in(actions):
        raise ValueError(f"squash_actions=True is for Box actions, but the space is {space!r}.")
    return actions


def _nested_spaces(space: Any) -> PyTree:
    """Return a space with plain dicts and tuples in place of each `Dict` and `Tuple`."""
    parts = parts_of(space)
    if isinstance(parts, dict):
        return {key: _nested_spaces(part) for key, part in parts.items()}
    return space if parts is None else tuple(map(_nested_spaces, parts))


def _one_part(space: Any, squashed: bool) -> DiscreteActions | MultiDiscreteActions | BoxActions:
    if _is_box(space):
        shape = _shape(space)
        if math.prod(shape) == 0:
            raise ValueError(f"The action space {space!r} has no actions.")
        low, high = (jnp.broadcast_to(jnp.asarray(x, jnp.float32), shape) for x in _bounds(space))
        return BoxActions(low, high, shape, _dtype(space, jnp.float32), squashed)
    if _is_discrete(space):
        return _discrete_actions(space)
    if isinstance(space, ChoiceArray):
        return MultiDiscreteActions(tuple(map(_discrete_actions, space.choices)))
    raise ValueError(
        f"The action space must be Discrete, Box, or a Dict or Tuple of them, not {space!r}."
    )


def _bounds(space: Any) -> tuple[Any, Any]:
    """Return a `Box`'s bounds, rounded inwards to float32 so that no action lies outside them."""
    given = space.low, space.high
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    if is_traced or getattr(space, "dtype", np.float32) == np.float32:
        return given
    exact_low, exact_high = (np.asarray(x, np.float64) for x in given)
    with np.errstate(over="ignore"):
        low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    return (
        np.where(low < exact_low, np.nextafter(low, high), low),
        np.where(high > exact_high, np.nextafter(high, low), high),
    )


def read_observations(space: Any) -> Observations:
    """Return the layout of an observation space. `with_dtypes` then adds the real dtypes."""
    nested = _nested_fields(space, ())
    fields, structure = jax.tree.flatten(nested)
    if all(field.is_mask or field.is_privileged or not field.size for field in fields):
        raise ValueError(f"The observation space {space!r} has nothing for the actor to see.")
    return Observations(tuple(fields), structure)


def with_dtypes(observations: Observations, dtypes: tuple[Any, ...]) -> Observations:
    """Return the layout with the real dtypes, which often differ from the declared ones."""
    fields = (
        replace(field, dtype=dtype, divisor=field.divisor if _is_integer(dtype) else 1.0)
        for field, dtype in zip(observations.fields, dtypes, strict=True)
    )
    return replace(observations, fields=tuple(fields))


def check_mask(observations: Observations, actions: Actions) -> None:
    """Raise `ValueError` unless the observation's action mask, if any, fits the action space."""
    masks = [field for field in observations.fields if field.is_mask]
    if isinstance(actions, MixedActions):
        actions.masks_by_part(masks)
        return
    if masks and isinstance(actions, BoxActions):
        raise ValueError(f"{masks[0].name} is for discrete actions, but the action space is a Box.")
    if len(masks) > 1 and not all(isinstance(field.path[-1], int) for field in masks):
        raise ValueError(
            f"{' and '.join(field.name for field in masks)} have no order. Make {MASK!r} one tuple "
            "of masks, in the order of the action's parts."
        )
    sizes = [field.size for field in masks]
    by_part = [part.size for part in getattr(actions, "parts", [actions])]
    if len(masks) == 1 < len(by_part) and len(masks[0].shape) == 2:
        sizes = [masks[0].shape[1]] * masks[0].shape[0]  # a row for each part
    if masks and sizes not in ([actions.size], by_part):
        shapes = " and ".join(str(field.shape) for field in masks)
        raise ValueError(
            f"{MASK!r} must have one entry for each action, {' + '.join(map(str, by_part))}, "
            f"but has shape {shapes}."
        )


def _nested_fields(space: Any, path: tuple[Any, ...]) -> PyTree:
    """Return the space's dicts and tuples, with a `Field` for each `Box` or `Discrete` in them."""
    parts = parts_of(space)
    if isinstance(parts, dict):
        return {key: _nested_fields(part, (*path, key)) for key, part in parts.items()}
    if isinstance(parts, tuple):
        return tuple(_nested_fields(part, (*path, index)) for index, part in enumerate(parts))
    if _is_discrete(space):
        return Field(path, (), categories=int(space.n), start=int(getattr(space, "start", 0)))
    if not _is_box(space):
        raise ValueError(
            f"The space of {Field(path, ()).name} must be Discrete, Box, Dict or Tuple, "
            f"not {space!r}."
        )
    shape = _shape(space)
    bounds = np.maximum(*(np.abs(np.asarray(x, float)) for x in (space.low, space.high)))
    divisors = np.where((bounds > 1) & (bounds <= _LARGEST_DIVISOR), bounds, 1)
    if np.unique(divisors).size > 1 and divisors.shape == shape[len(shape) - divisors.ndim :]:
        # The entries have different bounds, so each gets its own divisor.
        return Field(path, shape, divisor=tuple(np.broadcast_to(divisors, shape).ravel().tolist()))
    return Field(path, shape, divisor=float(divisors.max(initial=1)))


def parts_of(space: Any) -> dict[Any, Any] | tuple[Any, ...] | None:
    """Return the spaces inside a `Dict`, a `Tuple` or a plain dict or tuple, or else None."""
    if _is_box(space) or _is_discrete(space):
        return None
    inner = getattr(space, "spaces", space)
    if isinstance(inner, Mapping):
        return dict(inner)
    return tuple(inner) if isinstance(inner, tuple | list) else None


def _discrete_actions(space: Any) -> DiscreteActions:
    if space.n < 1:
        raise ValueError(f"The action space {space!r} has no actions.")
    return DiscreteActions(int(space.n), _dtype(space, jnp.int32), int(getattr(space, "start", 0)))


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and getattr(space, "shape", ()) == ()


def _is_box(space: Any) -> bool:
    return all(hasattr(space, name) for name in ("low", "high", "shape"))


def _is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def _shape(space: Any) -> tuple[int, ...]:
    sizes = [space.shape] if isinstance(space.shape, int) else space.shape
    return tuple(int(size) for size in sizes)


def _dtype(space: Any, default: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(space, "dtype", default))
