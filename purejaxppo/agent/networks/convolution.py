"""A convolution without padding, on images of shape `[height, width, channels, batch]`."""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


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
