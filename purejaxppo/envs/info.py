"""Entries of a step's `info`, by name."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.errors import unknown_name


def info_number(info: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Array:
    """Return one environment's entry. A nested one is named by its path, as in `a/b`.

    `shape` is that of its agents, which may have a number each.
    """
    entries = {
        jax.tree_util.keystr(path, simple=True, separator="/"): value
        for path, value in jax.tree.leaves_with_path(dict(info))
        if not isinstance(value, str)
    }
    numbers = [name for name, x in entries.items() if jnp.size(x) == 1 or jnp.shape(x) == shape]
    if name not in entries:
        raise unknown_name("entry of the environment's info", name, numbers)
    if name not in numbers:
        raise ValueError(
            f"log_info needs one number for each step, but info[{name!r}] has the shape "
            f"{jnp.shape(entries[name])}."
        )
    return jnp.broadcast_to(jnp.asarray(entries[name], jnp.float32).squeeze(), shape)
