"""All that the training code needs to know of meshes. Outside `shard_map`, none of it acts.

When one agent trains on several devices, each *replica* has some of its environments and a copy of
everything else. `scaling` traces the trainer inside `along`, and the reductions here then span the
replicas.

A caller's own `shard_map` also checks that a loop's carry varies along the same mesh axes at every
turn. `shardable`, `scan` and `while_loop` see to that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

_AXIS: ContextVar[str | None] = ContextVar("replica_axis", default=None)


@contextmanager
def along(axis: str | None) -> Iterator[None]:
    """Trace code whose samples are shared out along this mesh axis, or with None, are all here."""
    token = _AXIS.set(axis)
    try:
        yield
    finally:
        _AXIS.reset(token)


def replica_count() -> int:
    return jax.lax.axis_size(axis) if (axis := _AXIS.get()) else 1


def sum_across(tree: Any) -> Any:
    """Sum over replicas in one message, as each costs a wait. The leaves should share a dtype."""
    if not (axis := _AXIS.get()):
        return tree
    vector, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(vector, axis))


def mean_across(tree: Any) -> Any:
    return jax.tree.map(lambda x: x / replica_count(), sum_across(tree)) if _AXIS.get() else tree


def max_across(value: Array) -> Array:
    return jax.lax.pmax(value, axis) if (axis := _AXIS.get()) else value


def agreed(tree: Any) -> Any:
    """Give every replica the same: the mean of floats, and the largest of whole numbers."""

    def agree(value: Any) -> Array:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(agree(jax.random.key_data(value)), dtype=value.dtype)
        most = max_across(jax.lax.stop_gradient(value))
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return most
        # What they already agree on stays as it is, to the last bit.
        return jnp.asarray(most + mean_across(jnp.where(value == most, 0, value - most)))

    return jax.tree.map(agree, tree) if _AXIS.get() else tree


def replica_key(key: Array) -> Array:
    """Derive a key that differs from replica to replica."""
    return jax.random.fold_in(key, jax.lax.axis_index(axis)) if (axis := _AXIS.get()) else key


def replica_rows(rows: Array) -> Array:
    """Take this replica's share of a vector."""
    axis = _AXIS.get()
    return rows.reshape(replica_count(), -1)[jax.lax.axis_index(axis)] if axis else rows


def shardable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make all arguments and results of `function` vary along the same mesh axes.

    Loops, foreign calls and functions with a derivative of their own need that.
    """
    return lambda *arguments: _vary_alike(function(*_vary_alike(arguments)), arguments)


def scan(step: Callable[..., Any], carry: Any, xs: Any = None, length: int | None = None) -> Any:
    """Run `lax.scan` in a way that is `shardable`."""
    return jax.lax.scan(shardable(step), _vary_alike(carry, xs), xs, length)


def while_loop(going: Callable[..., Any], turn: Callable[..., Any], start: Any, reads: Any) -> Any:
    """Run `lax.while_loop` in a way that is `shardable`. `reads` is what `turn` closes over."""
    return jax.lax.while_loop(going, shardable(turn), _vary_alike(start, reads))


def _vary_alike(tree: Any, others: Any = ()) -> Any:
    """Mark each leaf of `tree` as varying wherever any leaf of it, or of `others`, does."""
    axes = frozenset().union(*map(_axes, jax.tree.leaves((tree, others))))
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _axes(x)), to="varying"), tree)


def _axes(value: Any) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying
