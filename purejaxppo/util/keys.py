"""Random keys: any kind comes in, and the state keeps plain integers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.threefry import UNROLLED


def as_key(key: Any) -> Array:
    """Return one typed threefry key, from a typed key of any kind or a `PRNGKey`."""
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
    return jax.random.wrap_key_data(data, impl=UNROLLED)
