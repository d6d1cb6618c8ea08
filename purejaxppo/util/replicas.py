"""Reductions and loops for one agent that trains on several devices.

Each device is then a *replica*: it has a share of the agent's environments and a copy of everything
else. `scaling` traces the trainer inside `along(axis)`, and the reductions here span the replicas.
Outside `along` they return their argument unchanged, so training code can call them always.

A user's own `shard_map` also checks that a loop's carry varies along the same mesh axes in every
iteration. `shardable`, `scan` and `while_loop` satisfy that check, and do nothing elsewhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

# The mesh axis that spans the replicas, or None. JAX's trace cache has it in its key.
_axis = jax.make_user_context(None)


@contextmanager
def along(axis: str | None) -> Iterator[None]:
    """Trace code whose samples are split along the mesh axis `axis`, or with None, not split."""
    with _axis(axis):
        yield


def replica_count() -> int:
    """Return the number of devices that train this agent."""
    return jax.lax.axis_size(_axis.value) if _axis.value else 1


def sum_across(tree: Any) -> Any:
    """Sum each leaf over the replicas.

    The leaves travel as one vector, as each message costs a wait, so they should share a dtype.
    """
    if not _axis.value:
        return tree
    vector, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(vector, _axis.value))


def mean_across(tree: Any) -> Any:
    """Average each leaf over the replicas."""
    return jax.tree.map(lambda x: x / replica_count(), sum_across(tree)) if _axis.value else tree


def max_across(value: Array) -> Array:
    """Take the elementwise maximum over the replicas."""
    return jax.lax.pmax(value, _axis.value) if _axis.value else value


def agreed(tree: Any) -> Any:
    """Make a tree equal on all replicas: floats become their mean, and the rest their maximum."""

    def agree(value: Any) -> Array:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(agree(jax.random.key_data(value)), dtype=value.dtype)
        largest = max_across(jax.lax.stop_gradient(value))
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return largest
        # Averaging the differences leaves a value that is already equal unchanged, to the last bit.
        return jnp.asarray(largest + mean_across(jnp.where(value == largest, 0, value - largest)))

    return jax.tree.map(agree, tree) if _axis.value else tree


def replica_key(key: Array) -> Array:
    """Derive a PRNG key that differs from replica to replica."""
    return jax.random.fold_in(key, jax.lax.axis_index(_axis.value)) if _axis.value else key


def replica_rows(rows: Array) -> Array:
    """Take this replica's share of a vector that every replica has in full."""
    if not _axis.value:
        return rows
    return rows.reshape(replica_count(), -1)[jax.lax.axis_index(_axis.value)]


def shardable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that all its arguments and results vary along the same mesh axes.

    Under `shard_map`, JAX requires that of loops, foreign calls and custom derivatives.
    """
    return lambda *arguments: _vary_alike(function(*_vary_alike(arguments)), arguments)


def scan(step: Callable[..., Any], carry: Any, xs: Any = None, length: int | None = None) -> Any:
    """Run `lax.scan` with a carry that passes `shard_map`'s check."""
    return jax.lax.scan(shardable(step), _vary_alike(carry, xs), xs, length)


def while_loop(
    condition: Callable[..., Any], body: Callable[..., Any], start: Any, reads: Any
) -> Any:
    """Run `lax.while_loop` with a carry that passes `shard_map`'s check.

    `reads` holds the arrays that `body` closes over. The carry varies wherever they do.
    """
    return jax.lax.while_loop(condition, shardable(body), _vary_alike(start, reads))


def _vary_alike(tree: Any, others: Any = ()) -> Any:
    """Mark each leaf of `tree` as varying along every axis that any leaf here varies along."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves((tree, others))))
    if not axes:
        return tree
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree
    )


def _varying_axes(value: Any) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying
