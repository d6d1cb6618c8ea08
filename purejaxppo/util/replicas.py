"""One agent on several devices: each has some of its environments, and a copy of all else.

`axes` names the mesh axes that the environments are shared out along. With none, every function
here leaves its argument as it is.
"""

from typing import Any

import jax
from jax import Array
from jax.flatten_util import ravel_pytree

Axes = tuple[str, ...]


def replica_count(axes: Axes) -> int:
    return jax.lax.axis_size(axes) if axes else 1


def sum_across(tree: Any, axes: Axes) -> Any:
    """As one vector, since each message costs a wait. The leaves should share a dtype."""
    if not axes:
        return tree
    vector, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(vector, axes))


def mean_across(tree: Any, axes: Axes) -> Any:
    if not axes:
        return tree
    return jax.tree.map(lambda x: x / replica_count(axes), sum_across(tree, axes))


def max_across(value: Array, axes: Axes) -> Array:
    return jax.lax.pmax(value, axes) if axes else value


def own_key(key: Array, axes: Axes) -> Array:
    """A key that differs from replica to replica."""
    return jax.random.fold_in(key, jax.lax.axis_index(axes)) if axes else key


def own_rows(rows: Array, axes: Axes) -> Array:
    """This replica's share of the first axis."""
    return rows.reshape(replica_count(axes), -1)[jax.lax.axis_index(axes)] if axes else rows
