"""Adam (Kingma and Ba, 2015) on one vector, with a step that can be dropped.

Dropping a step of `optax.adam` afterwards costs a tenth of the whole run when there are many seeds.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.core.types import Params
from purejaxppo.util.platforms import on_accelerator

B1, B2, EPS = 0.9, 0.999, 1e-5
_TINY = 1e-30  # under the root, so that a meta-gradient is finite where a gradient is 0


class AdamState(struct.PyTreeNode):
    steps: Array
    mean: Array
    mean_square: Array
    # The path and shape of each parameter in those vectors, so that files can name the pieces.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False, repr=False)


class AdamStep(NamedTuple):
    """The scalars of one step. A kernel reads them in this order."""

    taken: ArrayLike  # if 0, nothing changes, even where the gradient is NaN
    grad_scale: ArrayLike
    mean_weight: ArrayLike
    square_weight: ArrayLike
    rate: ArrayLike
    eps: ArrayLike


Vectors = tuple[Array, Array, Array]  # the parameters, the mean gradient and its mean square
AdamPass = Callable[[Vectors, Array, AdamStep], Vectors]


def init_adam(params: Params, flat_params: Array) -> AdamState:
    layout = tuple((jax.tree_util.keystr(k), x.shape) for k, x in jax.tree.leaves_with_path(params))
    mean, mean_square = jnp.zeros_like(flat_params), jnp.zeros_like(flat_params)
    return AdamState(jnp.float32(0), mean, mean_square, layout)


def adam_step(
    adam_pass: AdamPass,
    params: Array,
    state: AdamState,
    grads: Array,
    *,
    grad_scale: Array,
    rate: Array,
    taken: Array,
) -> tuple[Array, AdamState]:
    """Return the parameters and state after the step if it is `taken`, and as they were if not."""
    step = AdamStep(taken, grad_scale, 1 - B1, 1 - B2, *bias_corrected(rate, state.steps))
    params, mean, mean_square = adam_pass((params, state.mean, state.mean_square), grads, step)
    return params, state.replace(steps=state.steps + taken, mean=mean, mean_square=mean_square)


def bias_corrected(rate: Array, steps: Array) -> tuple[Array, Array]:
    """Move the corrections onto the rate and epsilon, to leave one division for each parameter."""
    first = -jnp.expm1((steps + 1) * math.log(B1))
    second = jnp.sqrt(-jnp.expm1((steps + 1) * math.log(B2)))
    return rate * second / first, EPS * second


def plain_adam(vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    params, mean, square = vectors
    taken, grads = step.taken != 0, grads * step.grad_scale
    mean = jnp.where(taken, mean + step.mean_weight * (grads - mean), mean)
    square = jnp.where(taken, square + step.square_weight * (grads**2 - square), square)
    if not on_accelerator():
        # Without the barrier, a CPU copies both moments and computes them twice.
        mean, square = jax.lax.optimization_barrier((mean, square))
    change = step.rate * mean / (jnp.sqrt(square + _TINY) + step.eps)
    return jnp.where(taken, params - change, params), mean, square
