"""PRNG keys: any kind is accepted, and training uses a faster form of JAX's default kind.

On the CPU, JAX compiles each Threefry hash to a `while` loop of a dozen tiny kernels. An
environment step hashes several times, and with few environments those loops are most of the
rollout. Keys of the implementation `UNROLLED` give the same bits from one fused kernel.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl

# Threefry-2x32-20, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)


def _hash(key: Array, counter: Array) -> tuple[Array, Array]:
    """Encrypt the 64-bit block `(0, counter)` with `key`, and return its two 32-bit words."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    left, right = lax.broadcast(schedule[0], counter.shape), counter + schedule[1]
    for injection in range(1, _ROUNDS // 4 + 1):
        left, right = _four_rounds(left, right, _ROTATIONS[(injection - 1) % 2])
        left = lax.add(left, schedule[injection % 3])
        right = lax.add(lax.add(right, schedule[(injection + 1) % 3]), np.uint32(injection))
    return left, right


@partial(jax.jit, static_argnums=2)  # so that the five uses are traced and lowered only twice
def _four_rounds(left: Array, right: Array, rotations: tuple[int, ...]) -> tuple[Array, Array]:
    for bits in map(np.uint32, rotations):
        # These `lax` primitives trace several times faster than Python's operators on arrays.
        left, wrapped = lax.add(left, right), lax.shift_right_logical(right, np.uint32(32) - bits)
        right = lax.bitwise_xor(left, lax.bitwise_or(lax.shift_left(right, bits), wrapped))
    return left, right


# Both functions end in a barrier: if XLA fuses a chain of hashes, compiling takes exponential time.
@jax.jit
def _new_keys(key: Array, counter: Array) -> Array:
    return lax.optimization_barrier(jnp.stack(_hash(key, counter), axis=-1))


@jax.jit
def _words(key: Array, counter: Array) -> Array:
    return lax.optimization_barrier(lax.bitwise_xor(*_hash(key, counter)))


def _counters(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return _new_keys(key, _counters(shape))


def _fold_in(key: Array, data: Array | int) -> Array:
    return _new_keys(key, jnp.asarray(data, np.uint32))


def _random_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width != 32 or math.prod(shape) >= 2**32:
        return threefry_prng_impl.random_bits(key, bit_width, shape)
    return _words(key, _counters(shape))


UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="threefry2x32_unrolled",
    tag="ufry",
)


def as_key(key: Any) -> Array:
    """Convert a user's key, typed or a `PRNGKey`, to an `UNROLLED` one.

    Raises:
        ValueError: If `key` is not a key, or is a batch of keys.
    """
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise ValueError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if key.ndim:
        raise ValueError(
            f"Expected one key, but got a batch of shape {key.shape}. Map over it with jax.vmap."
        )
    if jax.random.key_impl(key) == "threefry2x32":
        return from_key_data(jax.random.key_data(key))
    return from_key_data(jax.random.bits(key, (2,), jnp.uint32))


def from_key_data(data: Array) -> Array:
    """Make an `UNROLLED` key from two uint32s, which is the form that a `TrainState` keeps."""
    return jax.random.wrap_key_data(data, impl=UNROLLED)
