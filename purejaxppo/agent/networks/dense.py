"""A dense layer on activations of shape `[features, batch]`.

XLA's CPU backend has no fast product for a transposed left operand. With the batch first, every
weight gradient is such a product. With the batch last, only the small weights need transposing.

An accelerator needs none of those moves, so there the products are spelled plainly.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.platforms import on_accelerator

_FEW = 8  # so few rows or columns that a product is better done element by element


class Dense(nn.Module):
    """Its parameters are those of `flax.linen.Dense`, and start at zero."""

    size: int
    dtype: Any = None  # of the product, unless it has only a few rows or columns

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.zeros, (len(x), self.size), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.size,), jnp.float32)
        if self.dtype and min(kernel.shape) > _FEW:
            kernel, x = kernel.astype(self.dtype), x.astype(self.dtype)
        product = _accelerator_product if on_accelerator() else _product
        return product(kernel, x) + bias[:, None]


def batch_last(features: Array) -> Array:
    """Transpose to float32. Wide features aren't moved, as that costs more than it saves."""
    features = features.astype(jnp.float32)
    return transposed(features) if features.shape[1] <= _FEW else features.T


def transposed(matrix: Array) -> Array:
    """Really move the data, as XLA would fold a plain transpose into the product."""
    if on_accelerator():
        return matrix.T
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _accelerator_product(kernel: Array, x: Array) -> Array:
    """A thin one is written as a sum, which fuses with the bias and the activation around it."""
    return kernel.T @ x if min(kernel.shape) > _FEW else (kernel[:, :, None] * x[:, None]).sum(0)


@jax.custom_jvp
def _product(kernel: Array, x: Array) -> Array:
    return transposed(kernel) @ x


def _along_kernel(tangent: Array, _: Array, kernel: Array, x: Array) -> Array:
    return tangent.T @ x


def _along_x(tangent: Array, _: Array, kernel: Array, x: Array) -> Array:
    if kernel.shape[1] <= _FEW:
        return jnp.stack([(column[:, None] * tangent).sum(0) for column in kernel.T])
    return (tangent.T @ kernel).T


# Each is `kernel.T @ x`, spelled so that its transpose, the backward pass, is a fast product.
_product.defjvps(_along_kernel, _along_x)
