"""Memories over whole sequences: the GRU, the LSTM and a transformer (Dai et al., 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.networks.layers import transposed
from purejaxppo.config import Transformer
from purejaxppo.core.carries import reset_where
from purejaxppo.util.replicas import scan, shardable

_FORGET_BIAS = 1.0  # so that an LSTM starts by remembering (Jozefowicz et al., 2015)
# At a size of 1 each step of Adam moves the policy so far that a solved task is often unlearned.
_NORM_SIZE = 0.4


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


class Attention(nn.Module):
    """It is called as `Memory` is, and computes all steps of a sequence at once.

    For each layer and earlier step, oldest first, a carry has a key, a value, and a 1 if that step
    is of this episode. So a carry of zeros remembers nothing.
    """

    settings: Transformer

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return self.settings.layers, self.settings.window - 1, 2 * self.settings.size + 1

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        size, earlier = self.settings.size, self.settings.window - 1
        ends = jnp.zeros((len(carry), 1), bool) if ended is None else ended.T
        # From here, arrays are `[episodes, steps, ...]`.
        x = self._dense("input", x.T.reshape(-1, len(carry), len(x)).swapaxes(0, 1), size)
        episode = jnp.cumsum(ends, axis=1) - ends
        # For each step in the carry and then the sequence: its episode, or -1 if it has none.
        episodes = jnp.concatenate([jnp.where(carry[:, 0, :, -1] > 0, 0, -1), episode], axis=1)
        goes_on = (episodes == ends.sum(1, keepdims=True))[:, -earlier:, None]
        caches = []
        for layer in range(self.settings.layers):
            name = f"layer_{layer}"
            projected = self._dense(f"{name}_attend", self._norm(f"{name}_attend", x), 3 * size)
            query, cache = projected[..., :size], projected[..., size:]
            cache = jnp.concatenate([carry[:, layer, :, :-1], cache], axis=1)
            x += self._dense(f"{name}_merge", self._attend(name, query, cache, episodes), size)
            hidden = self._dense(f"{name}_widen", self._norm(f"{name}_widen", x), 2 * size)
            x += self._dense(f"{name}_narrow", nn.relu(hidden), size)
            caches.append(
                jnp.where(goes_on, jnp.concatenate([cache[:, -earlier:], goes_on], -1), 0)
            )
        outputs = self._norm("output", x).swapaxes(0, 1)
        return jax.lax.collapse(outputs, 0, 2).T, jnp.stack(caches, axis=1)

    def _attend(self, name: str, query: Array, cache: Array, episodes: Array) -> Array:
        window, heads = self.settings.window, self.settings.heads
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1) for x in (query, *jnp.split(cache, 2, axis=-1))
        )
        # A learned bias for each head and age is all that tells it the order of the steps.
        bias = self.param(f"{name}_age_bias", nn.initializers.zeros, (heads, window), jnp.float32)
        age = window - 1 + np.arange(query.shape[1])[:, None] - np.arange(key.shape[1])
        scores = jnp.einsum("eqhd,ekhd->ehqk", query, key) * query.shape[-1] ** -0.5
        scores += bias[:, age.clip(0, window - 1)]
        same_episode = episodes[:, window - 1 :, None] == episodes[:, None]
        visible = (age >= 0) & (age < window) & same_episode
        weights = nn.softmax(jnp.where(visible[:, None], scores, -1e30))
        return jax.lax.collapse(jnp.einsum("ehqk,ekhd->eqhd", weights, value), 2)

    def _dense(self, name: str, x: Array, size: int) -> Array:
        zeros = nn.initializers.zeros
        kernel = self.param(f"{name}_kernel", zeros, (x.shape[-1], size), jnp.float32)
        return x @ kernel + self.param(f"{name}_bias", zeros, (size,), jnp.float32)

    def _norm(self, name: str, x: Array) -> Array:
        scale = self.param(f"{name}_scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        return (
            _NORM_SIZE
            * scale
            * jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
        )
