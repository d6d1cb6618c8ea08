"""Entries of a step's `info`, by name."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.errors import unknown_name


def info_number(info: Mapping[str, Any], name: str) -> Array:
    """Return one environment's entry. A nested one is named by its path, as in `a/b`."""
    entries = {
        jax.tree_util.keystr(path, simple=True, separator="/"): value
        for path, value in jax.tree.leaves_with_path(dict(info))
        if not isinstance(value, str)
    }
    if name not in entries:
        numbers = [name for name, value in entries.items() if jnp.size(value) == 1]
        raise unknown_name("entry of the environment's info", name, numbers)
    if jnp.size(entries[name]) != 1:
        raise ValueError(
            f"log_info needs one number for each step, but info[{name!r}] has the shape "
            f"{jnp.shape(entries[name])}."
        )
    return jnp.asarray(entries[name], jnp.float32).reshape(())
