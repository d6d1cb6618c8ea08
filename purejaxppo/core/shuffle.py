"""Random minibatches without a sort for all but tiny or nearly prime batches."""

import math

import jax
import jax.numpy as jnp
from jax import Array

_ROUNDS = 3
_MIN_HEIGHT = 4  # a flatter grid, as of a prime, is little more than rotated


def minibatch_indices(key: Array, num_epochs: int, num_minibatches: int, size: int) -> Array:
    """Return `[num_epochs * num_minibatches, size]` indices, with each once in an epoch.

    The batch is laid out as a grid. Rotating every row, then every column, by its own random
    amount is a bijection (a Feistel round), and a few rounds mix the grid well.
    `jax.random.permutation` sorts, which is many times slower.
    """
    total = num_minibatches * size
    height = next(rows for rows in range(math.isqrt(total), 0, -1) if total % rows == 0)
    width = total // height
    if height < _MIN_HEIGHT:
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, total))
        return shuffle(jax.random.split(key, num_epochs)).reshape(-1, size)

    salts = jax.random.bits(key, (_ROUNDS, 2, num_epochs, 1, 1), jnp.uint32)
    row, column = jnp.indices((height, width), jnp.uint32)
    for row_salt, column_salt in salts:
        column = (column + _hash(row ^ row_salt)) % width
        row = (row + _hash(column ^ column_salt)) % height
    return (row * width + column).astype(jnp.int32).reshape(-1, size)


def _hash(x: Array) -> Array:
    """This is MurmurHash3's finaliser, less one bit so that adding an index can't overflow."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)) >> 1
