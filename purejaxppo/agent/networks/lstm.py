"""A long short-term memory (Hochreiter and Schmidhuber, 1997) over whole sequences."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.dense import transposed
from purejaxppo.core.carries import reset_where
from purejaxppo.util.replicas import scan

_FORGET_BIAS = 1.0  # so that it starts by remembering (Jozefowicz et al., 2015)


class LongShortTermMemory(nn.Module):
    """It is called as `Memory` is. A carry holds the cell's state, and then its output."""

    size: int

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return (2 * self.size,)

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        zeros, gates = nn.initializers.zeros, 4 * self.size
        kernel = self.param("kernel", zeros, (len(x), gates), jnp.float32)
        bias = self.param("bias", zeros, (gates,), jnp.float32)
        recurrent_kernel = self.param("recurrent_kernel", zeros, (self.size, gates), jnp.float32)
        from_input = transposed(x) @ kernel + bias
        if ended is None:
            carry, output = _cell(recurrent_kernel, from_input, carry)
            return output.T, carry

        def step(carry: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            carry, output = _cell(recurrent_kernel, now[0], carry)
            return reset_where(now[1], carry, 0.0), output

        carry, outputs = scan(step, carry, (from_input.reshape(*ended.shape, gates), ended))
        return jax.lax.collapse(outputs, 0, 2).T, carry


def _cell(kernel: Array, from_input: Array, carry: Array) -> tuple[Array, Array]:
    cell, output = jnp.split(carry, 2, axis=-1)
    write, forget, new, read = jnp.split(from_input + output @ kernel, 4, axis=-1)
    cell = nn.sigmoid(forget + _FORGET_BIAS) * cell + nn.sigmoid(write) * jnp.tanh(new)
    output = nn.sigmoid(read) * jnp.tanh(cell)
    return jnp.concatenate([cell, output], axis=-1), output
