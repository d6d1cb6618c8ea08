"""Reading the numbers in a JAX environment's `info`, for `log_info`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.util.errors import unknown_name


def _by_path(info: Mapping[str, Any]) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): value
        for path, value in jax.tree.leaves_with_path(dict(info))
        if not isinstance(value, str)
    }


def numbers_in(info: Mapping[str, Any], shape: tuple[int, ...]) -> list[str]:
    """Name the entries of `info` that are one number, or one for each agent in this `shape`."""
    return [
        name
        for name, x in _by_path(info).items()
        if np.size(x) == 1 or np.shape(x) == shape
        if not jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
    ]


def info_number(info: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Array:
    """Return an entry of one environment's `info`. A nested one is named by its path, as in `a/b`.

    `shape` is that of the environment's agents, which may have a number each.
    """
    entries, numbers = _by_path(info), numbers_in(info, shape)
    if name not in entries:
        raise unknown_name("entry of the environment's info", name, numbers)
    if name not in numbers:
        raise ValueError(
            f"log_info needs one number for each step, but info[{name!r}] has the shape "
            f"{jnp.shape(entries[name])}."
        )
    return jnp.broadcast_to(jnp.asarray(entries[name], jnp.float32).squeeze(), shape)
