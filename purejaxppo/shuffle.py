"""Random minibatches without a sort."""

import jax
import jax.numpy as jnp
from jax import Array

_ROUNDS = 3


def minibatch_indices(key: Array, num_epochs: int, num_minibatches: int, size: int) -> Array:
    """Indices of shape `[num_epochs * num_minibatches, size]`; an epoch has each index once.

    The batch is a grid with a row for each minibatch. Rotating every row, then every column, by
    its own random amount is a bijection (a Feistel round), and a few rounds mix the grid well.
    `jax.random.permutation` sorts, which is many times slower.
    """
    salts = jax.random.bits(key, (_ROUNDS, 2, num_epochs, 1, 1), jnp.uint32)
    row, column = jnp.indices((num_minibatches, size), jnp.uint32)
    for row_salt, column_salt in salts:
        column = (column + _hash(row ^ row_salt)) % size
        row = (row + _hash(column ^ column_salt)) % num_minibatches
    return (row * size + column).astype(jnp.int32).reshape(-1, size)


def _hash(x: Array) -> Array:
    """MurmurHash3's finaliser, less one bit so that adding an index can't overflow."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)) >> 1
