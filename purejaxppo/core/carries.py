"""A recurrent network's memory, for a batch of episodes. A feed-forward network's is `()`."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import PyTree


def repeated(initial: PyTree, count: int) -> PyTree:
    """Give `count` episodes the same initial carry."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), initial)


def reset_where(ended: Array, carry: PyTree, initial: PyTree) -> PyTree:
    """Start a carry again where an episode has ended, whether acting or learning."""

    def reset(rows: Array, first: Array) -> Array:
        return jnp.where(jnp.expand_dims(ended, range(1, rows.ndim)), first, rows)

    return jax.tree.map(reset, carry, initial)


def without_nan(carry: PyTree, initial: PyTree) -> PyTree:
    """Reset carries that hold a NaN, or one NaN observation would spoil a whole episode."""
    spoilt = [jnp.isnan(rows).reshape(len(rows), -1).any(1) for rows in jax.tree.leaves(carry)]
    return reset_where(jnp.stack(spoilt).any(0), carry, initial) if spoilt else carry


def batch_of_carries(given: PyTree, initial: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
    """Give a caller's carry, for one episode or for each of `batch_shape`, one leading axis."""

    def misfit() -> ValueError:
        return ValueError(
            f"carry must come from initial_carry or step: {jax.tree.map(jnp.shape, initial)} for "
            f"each of a batch of shape {batch_shape}. Got {jax.tree.map(jnp.shape, given)}."
        )

    def as_rows(leaf: Array, first: Array) -> Array:
        if jnp.shape(leaf) not in (first.shape, batch_shape + first.shape):
            raise misfit()
        rows = jnp.broadcast_to(jnp.asarray(leaf, first.dtype), batch_shape + first.shape)
        return rows.reshape(math.prod(batch_shape), *first.shape)

    if len({jax.tree.structure(given), jax.tree.structure(initial)}) > 1:
        raise misfit()
    return jax.tree.map(as_rows, given, initial)
