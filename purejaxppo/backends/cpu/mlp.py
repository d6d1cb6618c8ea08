"""An MLP as two foreign calls, with plain JAX behind them for all else.

The calls serve values and first gradients on the CPU. Any further derivative, and any other
platform, gets the `reference` function instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.backends.cpu.calls import call
from purejaxppo.backends.cpu.library import BACKWARD, FORWARD
from purejaxppo.util.replicas import shardable

ACTIVATIONS = ("tanh", "relu")

_PADDING = 16  # kPadding in arithmetic.h
_CHUNK_ROWS = 512  # the backward pass gives a thread at least so many, as each needs a gradient
_MAX_CHUNKS = 32


@dataclass(frozen=True)
class MLPKernel:
    """A function from `params` and `x` of shape `[batch, inputs]` to `[sum(heads), batch]`.

    `x` is float32, uint8 or bool. Each head has its own `hidden` layers, unless they are `shared`.
    `params` is one float32 vector that holds, for each layer in turn and each head after its
    layers, the bias and then the kernel.
    """

    hidden: tuple[int, ...]
    heads: tuple[int, ...]
    shared: bool
    activation: str
    instruction_set: str

    def infer(self, params: Array, x: Array) -> Array:
        """Return the outputs. Every derivative works, but at the speed of plain JAX."""
        return shardable(partial(_forward, self, False))(params, x)[0]

    def train(self, params: Array, x: Array) -> Array:
        """Return the outputs, with a fused gradient for `params`. Only that has a `jvp`."""
        return shardable(partial(_train, self))(params, x)

    def reference(self, params: Array, x: Array) -> Array:
        """Compute the same function in plain JAX."""

        def next_layer(h: Array, size: int) -> Array:
            nonlocal params
            layer, params = jnp.split(params, [(1 + h.shape[1]) * size])
            return h @ layer[size:].reshape(-1, size) + layer[:size]

        outputs: list[Array] = []
        for head in self.heads:
            if not (outputs and self.shared):
                h = x.astype(jnp.float32)
                for size in self.hidden:
                    h = getattr(jax.nn, self.activation)(next_layer(h, size))
            outputs.append(next_layer(h, head).T)
        return jnp.concatenate(outputs)

    def saved_shape(self, batch: int) -> tuple[int, int]:
        width = sum(-(-size // _PADDING) * _PADDING for size in self.hidden)
        return 1 if self.shared else len(self.heads), batch * width

    def call(self, name: str, shapes: Sequence[tuple[int, ...]], *args: Array) -> list[Array]:
        return call(
            name,
            shapes,
            args,
            hidden=np.array(self.hidden, np.int64),
            heads=np.array(self.heads, np.int64),
            shared=self.shared,
            activation=self.activation,
            instruction_set=self.instruction_set,
        )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(kernel: MLPKernel, save: bool, params: Array, x: Array) -> list[Array]:
    """Return the outputs, and the activations that `_backward` needs if they are to be saved."""
    shapes = [(sum(kernel.heads), len(x)), kernel.saved_shape(len(x) if save else 0)]
    return jax.lax.platform_dependent(
        params,
        x,
        cpu=partial(kernel.call, FORWARD, shapes),
        default=shardable(lambda *args: [kernel.reference(*args), jnp.zeros(shapes[1], "float32")]),
    )


@_forward.defjvp
def _forward_jvp(
    kernel: MLPKernel, save: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[list[Array], list[Array]]:
    outputs, saved = _forward(kernel, save, *primals)
    # `_backward_jvp` accounts for the activations, through the arguments that they came from.
    return [outputs, saved], [jax.jvp(kernel.reference, primals, tangents)[1], 0 * saved]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(kernel: MLPKernel, saved: Array, params: Array, x: Array, cotangents: Array) -> Array:
    chunks = min(max(len(x) // _CHUNK_ROWS, 1), _MAX_CHUNKS)
    shapes = [params.shape, (chunks - 1, *params.shape)]
    return jax.lax.platform_dependent(
        params,
        x,
        saved,
        cotangents,
        cpu=lambda *args: kernel.call(BACKWARD, shapes, *args)[0],
        default=lambda params, x, _, cotangents: _plain_gradient(kernel, params, x, cotangents),
    )


@_backward.defjvp
def _backward_jvp(
    kernel: MLPKernel, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    _, tangent = jax.jvp(partial(_plain_gradient, kernel), primals[1:], tangents[1:])
    return _backward(kernel, *primals), tangent


def _plain_gradient(kernel: MLPKernel, params: Array, x: Array, cotangents: Array) -> Array:
    return jax.vjp(lambda params: kernel.reference(params, x), params)[1](cotangents)[0]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _train(kernel: MLPKernel, params: Array, x: Array) -> Array:
    return kernel.infer(params, x)


def _train_forward(kernel: MLPKernel, params: Array, x: Array) -> tuple[Array, tuple[Array, ...]]:
    outputs, saved = _forward(kernel, True, params, x)
    return outputs, (saved, params, x)


def _train_backward(
    kernel: MLPKernel, residuals: tuple[Array, ...], cotangents: Array
) -> tuple[Array, Array]:
    _, params, x = residuals
    # Training never asks for this one, and the compiler then drops it.
    (x_gradient,) = jax.vjp(partial(kernel.reference, params), x)[1](cotangents)
    return _backward(kernel, *residuals, cotangents), x_gradient


_train.defvjp(_train_forward, _train_backward)
