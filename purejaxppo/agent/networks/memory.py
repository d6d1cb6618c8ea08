"""The recurrent layers: a GRU, an LSTM and a transformer.

Each layer takes three arguments, and returns `[size, steps * episodes]` and the next carry:

    x      `[inputs, steps * episodes]`, time-major
    carry  `[episodes, *carry_shape]`, the state before the first step; zeros start an episode
    ended  `[steps, episodes]`, the steps after which the carry is reset; or None, for one step
"""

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
# The standard deviation of the transformer's LayerNorm outputs. At 1, each step of Adam moves the
# policy so far that a solved task is often unlearned.
_NORM_SIZE = 0.4


class GRULayer(nn.Module):
    """A gated recurrent unit (Cho et al., 2014)."""

    size: int

    @property
    def carry_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @nn.compact
    def __call__(self, x: Array, carry: Array, ended: Array | None) -> tuple[Array, Array]:
        from_input, recurrent_kernel = _gates(self, x, self.size, 3)
        if ended is None:
            carry = _gru_cell(from_input, carry @ recurrent_kernel, carry)
            return carry.T, carry
        from_input = from_input.reshape(*ended.shape, -1)
        outputs = shardable(_unroll_gru)(recurrent_kernel, from_input, carry, ended)
        return jax.lax.collapse(outputs, 0, 2).T, _reset(ended[-1], outputs[-1])


class LSTMLayer(nn.Module):
    """An LSTM (Hochreiter and Schmidhuber, 1997). Its carry is the cell state, then the output."""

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

        def step(carry: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            from_input, ended = inputs
            carry, output = _lstm_cell(recurrent_kernel, from_input, carry)
            return _reset(ended, carry), output

        carry, outputs = scan(step, carry, (from_input.reshape(*ended.shape, -1), ended))
        return jax.lax.collapse(outputs, 0, 2).T, carry


def _gates(module: nn.Module, x: Array, size: int, count: int) -> tuple[Array, Array]:
    """Declare the weights of `count` gates. Return the input's term and the recurrent kernel."""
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


def _gru_cell(from_input: Array, from_carry: Array, carry: Array) -> Array:
    """Take one step. The two terms each hold the reset gate, the update gate and the candidate."""
    size = carry.shape[-1]
    gates = _sigmoid(from_input[..., :-size] + from_carry[..., :-size])
    new = jnp.tanh(from_input[..., -size:] + gates[..., :size] * from_carry[..., -size:])
    return new + gates[..., size:] * (carry - new)


def _sigmoid(x: Array) -> Array:
    """Compute the logistic function through tanh, which is cheaper than `exp` and a division."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def _reset(ended: Array, carry: Array) -> Array:
    reset: Array = reset_where(ended, carry, 0.0)
    return reset


@jax.custom_jvp
def _unroll_gru(kernel: Array, from_input: Array, carry: Array, ended: Array) -> Array:
    def step(carry: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        from_input, ended = inputs
        output = _gru_cell(from_input, carry @ kernel, carry)
        return _reset(ended, output), output

    return jax.lax.scan(step, carry, (from_input, ended))[1]


@_unroll_gru.defjvp
def _unroll_gru_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate the unrolled GRU, with as much work as possible outside the loop over time.

    JAX's automatic rule would add a thin product to the kernel's gradient at every step, and save a
    dozen arrays for the backward pass. With this rule, that gradient is one large product.
    """
    (kernel, from_input, first, ended), (d_kernel, d_input, d_first, _) = primals, tangents
    outputs = _unroll_gru(*primals)
    carries = jnp.concatenate([first[None], jax.vmap(_reset)(ended, outputs)[:-1]])
    # The cell is elementwise, so the gradient of its sum holds every partial derivative.
    grad_input, grad_gates, grad_carry = jax.grad(lambda *args: _gru_cell(*args).sum(), (0, 1, 2))(
        from_input, carries @ kernel, carries
    )
    d_gates = (transposed(jax.lax.collapse(carries, 0, 2)).T @ d_kernel).reshape(grad_gates.shape)
    direct = _sum_gates(grad_input * d_input + grad_gates * d_gates)
    kernel_t = transposed(kernel)

    def step(d_carry: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        direct, grad_gates, grad_carry, ended = inputs
        d_output = direct + _sum_gates(grad_gates * (d_carry @ kernel_t.T)) + grad_carry * d_carry
        return _reset(ended, d_output), d_output

    return outputs, jax.lax.scan(step, d_first, (direct, grad_gates, grad_carry, ended))[1]


def _sum_gates(gates: Array) -> Array:
    reset, update, candidate = jnp.split(gates, 3, axis=-1)
    return reset + update + candidate


class TransformerLayer(nn.Module):
    """A transformer that attends to the episode's last `window` steps (Dai et al., 2019).

    All steps of a sequence are computed at once. The carry is a cache: for each layer and earlier
    step, oldest first, it holds a key, a value, and a 1 if that step belongs to this episode.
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
        still_running = (episodes == ends.sum(1, keepdims=True))[:, -earlier:, None]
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
                jnp.where(
                    still_running, jnp.concatenate([cache[:, -earlier:], still_running], -1), 0
                )
            )
        outputs = self._norm("output", x).swapaxes(0, 1)
        return jax.lax.collapse(outputs, 0, 2).T, jnp.stack(caches, axis=1)

    def _attend(self, name: str, query: Array, cache: Array, episodes: Array) -> Array:
        window, heads = self.settings.window, self.settings.heads
        query, key, value = (
            x.reshape(*x.shape[:2], heads, -1) for x in (query, *jnp.split(cache, 2, axis=-1))
        )
        # The only positional encoding is a learned bias for each head and each age of a step.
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
        scale = _NORM_SIZE * scale
        return scale * jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
