"""Adam's pass over the parameters, in place and in C++. Plain JAX takes three passes."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.backends.adam import AdamStep, Vectors, plain_adam
from purejaxppo.backends.cpu.calls import call, on_cpu
from purejaxppo.backends.cpu.library import ADAM


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def fused_adam(instruction_set: str, vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    def kernel(vectors: Vectors, grads: Array, step: AdamStep) -> tuple[Array, ...]:
        arguments, shapes = (*vectors, grads, jnp.array(step, jnp.float32)), [grads.shape] * 3
        return tuple(call(ADAM, shapes, arguments, (0, 1, 2), instruction_set=instruction_set))

    stepped: Vectors = on_cpu(kernel, plain_adam, vectors, grads, step)
    return stepped


@fused_adam.defjvp
def _fused_adam_jvp(_: str, primals: tuple, tangents: tuple) -> tuple[Vectors, Vectors]:
    return jax.jvp(plain_adam, primals, tangents)
