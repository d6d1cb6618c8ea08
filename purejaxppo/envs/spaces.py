"""Reading gymnax's spaces. They are recognised by their attributes, not their classes."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.distributions import Actions, BoxActions, DiscreteActions
from purejaxppo.observations import Observations


def read_actions(space: Any) -> Actions:
    if _is_discrete(space):
        if space.n < 1:
            raise ValueError(f"The action space {space!r} has no actions.")
        return DiscreteActions(_size(space), _dtype(space, jnp.int32))
    if not _is_box(space):
        raise ValueError(f"The action space must be Discrete or Box, not {space!r}.")
    shape = _shape(space)
    if math.prod(shape) == 0:
        raise ValueError(f"The action space {space!r} has no actions.")
    low, high = (
        jnp.broadcast_to(jnp.asarray(bound, jnp.float32), shape)
        for bound in (space.low, space.high)
    )
    return BoxActions(low, high, shape, _dtype(space, jnp.float32))


def read_observations(space: Any) -> Observations:
    if _is_discrete(space):
        return Observations((), _size(space))
    if not _is_box(space):
        raise ValueError(f"The observation space must be Discrete or Box, not {space!r}.")
    return Observations(_shape(space))


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and getattr(space, "shape", ()) == ()


def _size(space: Any) -> int:
    if getattr(space, "start", 0):
        raise ValueError(f"A Discrete space must start at 0, unlike {space!r}.")
    return int(space.n)


def _is_box(space: Any) -> bool:
    return all(hasattr(space, name) for name in ("low", "high", "shape"))


def _shape(space: Any) -> tuple[int, ...]:
    sizes = [space.shape] if isinstance(space.shape, int) else space.shape
    return tuple(int(size) for size in sizes)


def _dtype(space: Any, default: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(getattr(space, "dtype", default))
