"""Adam (Kingma and Ba, 2015) on one vector, with a step that can be dropped.

Dropping a step of `optax.adam` afterwards costs a tenth of the whole run when there are many seeds.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from purejaxppo.backends.cpu import AdamStep, fused_adam, plain_adam

B1, B2, EPS = 0.9, 0.999, 1e-5


class AdamState(NamedTuple):
    steps: Array
    mean: Array
    mean_square: Array


def init_adam(params: Array) -> AdamState:
    return AdamState(jnp.float32(0), jnp.zeros_like(params), jnp.zeros_like(params))


def adam_step(
    params: Array,
    state: AdamState,
    grads: Array,
    *,
    grad_scale: Array,
    rate: Array,
    taken: Array,
    instruction_set: str | None,
) -> tuple[Array, AdamState]:
    """The parameters and state after the step if it is `taken`, and as they were if not."""
    # The bias corrections are moved onto scalars, which leaves one division for each parameter.
    first = -jnp.expm1((state.steps + 1) * math.log(B1))
    second = jnp.sqrt(-jnp.expm1((state.steps + 1) * math.log(B2)))
    step = AdamStep(taken, grad_scale, 1 - B1, 1 - B2, rate * second / first, EPS * second)
    vectors = (params, state.mean, state.mean_square)
    if instruction_set:
        params, *moments = fused_adam(instruction_set, vectors, grads, step)
    else:
        params, *moments = plain_adam(vectors, grads, step)
    return params, AdamState(state.steps + taken, *moments)
