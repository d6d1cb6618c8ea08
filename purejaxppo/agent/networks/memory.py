"""Recurrent layers over whole sequences: the GRU and the LSTM."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.dense import transposed
from purejaxppo.core.carries import reset_where
from purejaxppo.util.replicas import scan, shardable

_FORGET_BIAS = 1.0  # so that an LSTM starts by remembering (Jozefowicz et al., 2015)


class Memory(nn.Module):
    """A gated recurrent unit (Cho et al., 2014).

    It maps `x` of shape `[inputs, steps * episodes]` and a carry to outputs and the next carry.
    """

    size: int

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        from_input, recurrent_kernel = _gates(self, x, self.size, 3)
        if ended is None:
            carry = _cell(from_input, carry @ recurrent_kernel, carry)
            return carry.T, carry
        from_input = from_input.reshape(*ended.shape, -1)
        outputs = shardable(_unroll)(recurrent_kernel, from_input, carry, ended)
        return jax.lax.collapse(outputs, 0, 2).T, _forget(ended[-1], outputs[-1])


class LongShortTermMemory(nn.Module):
    """An LSTM (Hochreiter and Schmidhuber, 1997). A carry is the cell's state, then its output."""

    size: int

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return (2 * self.size,)

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        from_input, recurrent_kernel = _gates(self, x, self.size, 4)
        if ended is None:
            carry, output = _lstm_cell(recurrent_kernel, from_input, carry)
            return output.T, carry

        def step(carry: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            carry, output = _lstm_cell(recurrent_kernel, now[0], carry)
            return _forget(now[1], carry), output

        carry, outputs = scan(step, carry, (from_input.reshape(*ended.shape, -1), ended))
        return jax.lax.collapse(outputs, 0, 2).T, carry


def _gates(module: nn.Module, x: Array, size: int, count: int) -> tuple[Array, Array]:
    """Declare the weights of `count` gates. Return the input's share, and the recurrent kernel."""
    zeros, width = nn.initializers.zeros, count * size
    kernel = module.param("kernel", zeros, (len(x), width), jnp.float32)
    bias = module.param("bias", zeros, (width,), jnp.float32)
    recurrent_kernel = module.param("recurrent_kernel", zeros, (size, width), jnp.float32)
    return transposed(x) @ kernel + bias, recurrent_kernel


def _lstm_cell(kernel: Array, from_input: Array, carry: Array) -> tuple[Array, Array]:
    cell, output = jnp.split(carry, 2, axis=-1)
    write, forget, new, read = jnp.split(from_input + output @ kernel, 4, axis=-1)
    cell = nn.sigmoid(forget + _FORGET_BIAS) * cell + nn.sigmoid(write) * jnp.tanh(new)
    output = nn.sigmoid(read) * jnp.tanh(cell)
    return jnp.concatenate([cell, output], axis=-1), output


def _cell(from_input: Array, from_carry: Array, carry: Array) -> Array:
    """The last axis of the first two holds the reset gate, the keep gate and the new value."""
    size = carry.shape[-1]
    gates = _sigmoid(from_input[..., :-size] + from_carry[..., :-size])
    new = jnp.tanh(from_input[..., -size:] + gates[..., :size] * from_carry[..., -size:])
    return new + gates[..., size:] * (carry - new)


def _sigmoid(x: Array) -> Array:
    """This is cheaper than `exp` and a division."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def _forget(ended: Array, carry: Array) -> Array:
    forgotten: Array = reset_where(ended, carry, 0.0)
    return forgotten


@jax.custom_jvp
def _unroll(kernel: Array, from_input: Array, carry: Array, ended: Array) -> Array:
    def step(carry: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        output = _cell(now[0], carry @ kernel, carry)
        return _forget(now[1], output), output

    return jax.lax.scan(step, carry, (from_input, ended))[1]


@_unroll.defjvp
def _unroll_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate, with all that doesn't depend on the step before moved out of the loop.

    JAX's own would add a thin product to the kernel's gradient at every step, and save a dozen
    arrays. Here that gradient is one large product.
    """
    (kernel, from_input, first, ended), (d_kernel, d_input, d_first, _) = primals, tangents
    outputs = _unroll(*primals)
    carries = jnp.concatenate([first[None], jax.vmap(_forget)(ended, outputs)[:-1]])
    # The cell works element by element, so one gradient gives all its slopes.
    by_input, by_gates, by_carry = jax.grad(lambda *args: _cell(*args).sum(), (0, 1, 2))(
        from_input, carries @ kernel, carries
    )
    d_gates = (transposed(jax.lax.collapse(carries, 0, 2)).T @ d_kernel).reshape(by_gates.shape)
    direct = _sum_gates(by_input * d_input + by_gates * d_gates)
    by_rows = transposed(kernel)

    def step(d_carry: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        direct, by_gates, by_carry, ended = now
        d_output = direct + _sum_gates(by_gates * (d_carry @ by_rows.T)) + by_carry * d_carry
        return _forget(ended, d_output), d_output

    return outputs, jax.lax.scan(step, d_first, (direct, by_gates, by_carry, ended))[1]


def _sum_gates(gates: Array) -> Array:
    reset, keep, new = jnp.split(gates, 3, axis=-1)
    return reset + keep + new
