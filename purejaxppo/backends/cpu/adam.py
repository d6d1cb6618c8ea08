"""Adam's pass over the parameters: three passes in plain JAX, or one in place in C++."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxppo.backends.cpu.calls import call
from purejaxppo.backends.cpu.library import ADAM
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.varying import vary_alike

_TINY = 1e-30  # under the root, so that a meta-gradient is finite where a gradient is 0

Vectors = tuple[Array, Array, Array]  # the parameters, the mean gradient and its mean square


class AdamStep(NamedTuple):
    """The scalars of one step, in the order of `AdamStep` in arithmetic.h."""

    taken: ArrayLike  # if 0, nothing changes, even where the gradient is NaN
    grad_scale: ArrayLike
    mean_weight: ArrayLike
    square_weight: ArrayLike
    rate: ArrayLike
    eps: ArrayLike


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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def fused_adam(instruction_set: str, vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    def on_cpu(vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
        arguments = (*vectors, grads, jnp.array(step, jnp.float32))
        params, mean, square = call(
            ADAM, [grads.shape] * 3, arguments, in_place=True, instruction_set=instruction_set
        )
        return params, mean, square

    return jax.lax.platform_dependent(
        *vary_alike((vectors, grads, step)), cpu=on_cpu, default=plain_adam
    )


@fused_adam.defjvp
def _fused_adam_jvp(_: str, primals: tuple, tangents: tuple) -> tuple[Vectors, Vectors]:
    return jax.jvp(plain_adam, primals, tangents)
