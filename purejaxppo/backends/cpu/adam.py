"""Adam's pass over the parameters, in place and in C++. Plain JAX takes three passes."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.backends.adam import AdamStep, Vectors, plain_adam
from purejaxppo.backends.cpu.calls import call
from purejaxppo.backends.cpu.library import ADAM
from purejaxppo.util.replicas import shardable


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def fused_adam(instruction_set: str, vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
    def on_cpu(vectors: Vectors, grads: Array, step: AdamStep) -> Vectors:
        arguments = (*vectors, grads, jnp.array(step, jnp.float32))
        params, mean, square = call(
            ADAM, [grads.shape] * 3, arguments, in_place=True, instruction_set=instruction_set
        )
        return params, mean, square

    choose = partial(jax.lax.platform_dependent, cpu=on_cpu, default=plain_adam)
    stepped: Vectors = shardable(choose)(vectors, grads, step)
    return stepped


@fused_adam.defjvp
def _fused_adam_jvp(_: str, primals: tuple, tangents: tuple) -> tuple[Vectors, Vectors]:
    return jax.jvp(plain_adam, primals, tangents)
