"""Rare values so far beyond all others that a normaliser would never recover from them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.replicas import max_across, sum_across

_FACTOR = 1000.0  # ordinary runs stay far below it, so they are left exactly as they are
_RARE = 1 / 8  # of the steps; a size that more of them have is the usual one
_CUT_TO = 10.0


def without_spikes(values: Array, known: Any) -> tuple[Array, Array]:
    """Cut down any spikes in `values`, of shape `[num_steps, ...]`, and count them.

    A spike is 1,000 times both the usual size in this rollout and the root mean square of the
    `known` moments. It is cut to 10 times that. Where both are 0, as rewards may be, none is.
    """
    if not (jnp.issubdtype(values.dtype, jnp.floating) and values.size):
        return values, jnp.int32(0)
    sizes = jnp.abs(jax.lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0)))
    peaks = max_across(sizes.reshape(len(values), -1).max(axis=1))
    rare = max(int(_RARE * len(values)), 1)
    usual = jax.lax.top_k(peaks, rare + 1)[0][-1] if len(values) > rare else jnp.float32(0)
    so_far = jnp.where(known.weight > 0, jnp.sqrt(jnp.square(known.mean) + known.var), 0)
    usual = jnp.maximum(usual, jax.lax.stop_gradient(so_far).max())
    is_spike = (sizes > _FACTOR * usual) & (usual > 0)
    cut = jnp.where(is_spike, jnp.sign(values) * _CUT_TO * usual, values)
    return cut.astype(values.dtype), sum_across(is_spike.sum(dtype=jnp.int32))
