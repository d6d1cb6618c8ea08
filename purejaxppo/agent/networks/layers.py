"""Dense and convolutional layers, with the batch on the last axis, and their first weights.

XLA's CPU backend has no fast product for a transposed left operand. With the batch first, every
weight gradient is such a product. With the batch last, only the small weights need transposing.
An accelerator needs none of those moves, so there the products are spelled plainly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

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


class ConvolutionShape(NamedTuple):
    channels: int
    kernel_size: int
    stride: int


class Convolution(nn.Module):
    """Its kernel is that of `flax.linen.Conv`, with the first three axes merged."""

    shape: ConvolutionShape
    dtype: Any = None  # of the product

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels, size, _ = self.shape
        zeros = nn.initializers.zeros
        kernel = self.param("kernel", zeros, (size * size * x.shape[2], channels), jnp.float32)
        bias = self.param("bias", zeros, (channels,), jnp.float32)
        kernel = kernel.astype(self.dtype or kernel.dtype)
        outputs: Array = jax.lax.platform_dependent(
            kernel, x, cpu=partial(by_patches, self.shape), default=partial(natively, self.shape)
        )
        return outputs + bias[:, None]


def by_patches(shape: ConvolutionShape, kernel: Array, x: Array) -> Array:
    """Convolve with one matrix product for each position.

    Inside a loop on the CPU, the gradient of XLA's own convolution is 6 to 30 times slower.
    """
    _, size, stride = shape
    height, width = (side - size + 1 for side in x.shape[:2])
    offsets = [(row, column) for row in range(size) for column in range(size)]
    patches = jnp.concatenate(
        [
            x[row : row + height : stride, column : column + width : stride]
            for row, column in offsets
        ],
        axis=2,
    )
    kernels = jnp.broadcast_to(kernel.T, (*patches.shape[:2], *kernel.T.shape))
    return kernels @ patches.astype(kernel.dtype)


def natively(shape: ConvolutionShape, kernel: Array, x: Array) -> Array:
    return jax.lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel.reshape(shape.kernel_size, shape.kernel_size, x.shape[2], shape.channels),
        (shape.stride, shape.stride),
        "VALID",
        dimension_numbers=("HWCN", "HWIO", "HWCN"),
    )


def orthogonal_matrices(key: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Draw an independent matrix of each shape, with orthonormal rows or columns.

    Matrices with the same longer side are cut from one batch, which compiles once.
    """
    matrices: dict[int, Array] = {}
    for length in sorted({max(shape) for shape in shapes}):
        group = [index for index, shape in enumerate(shapes) if max(shape) == length]
        width = max(min(shapes[index]) for index in group)
        normal = jax.random.normal(
            jax.random.fold_in(key, length), (len(group), length, width), jnp.float32
        )
        orthonormal = jax.vmap(partial(never_batched_on_cpu, _signed_q))(normal)
        for index, columns in zip(group, orthonormal, strict=True):
            rows, size = shapes[index]
            matrices[index] = columns[:, :size] if rows >= size else columns[:, :rows].T
    return [matrices[index] for index in range(len(shapes))]


def never_batched_on_cpu(function: Callable[..., Any], *arguments: Any) -> Any:
    """A batched QR on the CPU can block every thread of XLA's pool, and so hang for ever."""
    one_at_a_time = jax.custom_batching.sequential_vmap(function)
    return jax.lax.platform_dependent(*arguments, cpu=one_at_a_time, default=function)


def _signed_q(matrix: Array) -> Array:
    """Return the Q of a QR decomposition, with the signs that make it uniformly distributed."""
    q, r = jnp.linalg.qr(matrix)
    return jnp.where(jnp.diagonal(r) < 0, -q, q)
