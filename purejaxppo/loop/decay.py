"""Decoupled weight decay (Loshchilov and Hutter, 2019), once for all of an update's steps.

So it works with any optimiser, and the fused kernels need not know of it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.config import Config
from purejaxppo.core.types import Params


def decayed(config: Config, params: Params, learning_rate: Array) -> Params:
    """Shrink the network's matrices as far as AdamW would in so many steps."""
    factor = jnp.exp(-learning_rate * config.weight_decay * config._gradient_steps)

    def shrink(x: Array) -> Array:
        return (factor * x).astype(x.dtype) if x.ndim > 1 else x

    return {
        part: arrays if part == "extensions" else jax.tree.map(shrink, arrays)
        for part, arrays in params.items()
    }
