"""Adam (Kingma and Ba, 2015) on one vector, with a step that can be dropped.

Dropping a step of `optax.adam` afterwards makes XLA copy both moments and compute them twice,
which costs a tenth of the whole run when there are many seeds.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

B1, B2, EPS = 0.9, 0.999, 1e-5
_TINY = 1e-30  # under the root, so that a meta-gradient is finite where a gradient is 0


class AdamState(NamedTuple):
    steps: Array
    mean: Array
    mean_square: Array


def init_adam(params: Array) -> AdamState:
    return AdamState(jnp.float32(0), jnp.zeros_like(params), jnp.zeros_like(params))


def adam_step(
    params: Array, state: AdamState, grads: Array, learning_rate: Array, taken: Array
) -> tuple[Array, AdamState]:
    """The parameters and state after the step if it is `taken`, and as they were if not."""
    state = AdamState(
        state.steps + taken,
        jnp.where(taken, B1 * state.mean + (1 - B1) * grads, state.mean),
        jnp.where(taken, B2 * state.mean_square + (1 - B2) * grads**2, state.mean_square),
    )
    state = jax.lax.optimization_barrier(state)
    # The bias corrections are moved onto scalars, which leaves one division for each parameter.
    steps = jnp.maximum(state.steps, 1)
    first, second = -jnp.expm1(steps * math.log(B1)), jnp.sqrt(-jnp.expm1(steps * math.log(B2)))
    direction = state.mean / (jnp.sqrt(state.mean_square + _TINY) + EPS * second)
    return jnp.where(taken, params - learning_rate * second / first * direction, params), state
