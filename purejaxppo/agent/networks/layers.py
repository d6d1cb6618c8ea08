"""Dense and convolutional layers, and their orthogonal initialisation.

Activations here are `[features, batch]`, with the batch last. XLA's CPU backend has no fast product
for a transposed left operand, and with the batch first, every weight gradient is such a product.
With the batch last, only the small weight matrices need transposing. An accelerator needs none of
these tricks, so its variant writes the products plainly.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.platforms import on_accelerator

_THIN = 8  # with at most so many rows or columns, a product is faster as a multiply and a sum


class Dense(nn.Module):
    """A dense layer with the parameters of `flax.linen.Dense`. `ActorCritic.init` fills them."""

    size: int
    dtype: Any = None  # of the product, or None for float32; a thin product is always float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.zeros, (len(x), self.size), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.size,), jnp.float32)
        if self.dtype and min(kernel.shape) > _THIN:
            kernel, x = kernel.astype(self.dtype), x.astype(self.dtype)
        product = _accelerator_product if on_accelerator() else _cpu_product
        return product(kernel, x) + bias[:, None]


def batch_last(features: Array) -> Array:
    """Convert `[batch, size]` to float32 `[size, batch]`. Only a thin matrix is worth copying."""
    features = features.astype(jnp.float32)
    return transposed(features) if features.shape[1] <= _THIN else features.T


def transposed(matrix: Array) -> Array:
    """Transpose by copying on a CPU, where XLA would fold a plain `.T` into a slow product."""
    if on_accelerator():
        return matrix.T
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _accelerator_product(kernel: Array, x: Array) -> Array:
    """Return `kernel.T @ x`. A thin product is a sum, which fuses with the operations around it."""
    return kernel.T @ x if min(kernel.shape) > _THIN else (kernel[:, :, None] * x[:, None]).sum(0)


@jax.custom_jvp
def _cpu_product(kernel: Array, x: Array) -> Array:
    return transposed(kernel) @ x


def _jvp_of_kernel(tangent: Array, _: Array, kernel: Array, x: Array) -> Array:
    return tangent.T @ x


def _jvp_of_x(tangent: Array, _: Array, kernel: Array, x: Array) -> Array:
    if kernel.shape[1] <= _THIN:
        return jnp.stack([(column[:, None] * tangent).sum(0) for column in kernel.T])
    return (tangent.T @ kernel).T


# Both rules compute `kernel.T @ x` with one factor replaced by its tangent. They are written so
# that their transposes, which make up the backward pass, are fast products on a CPU.
_cpu_product.defjvps(_jvp_of_kernel, _jvp_of_x)


class ConvolutionShape(NamedTuple):
    channels: int
    kernel_size: int
    stride: int


class Convolution(nn.Module):
    """An unpadded convolution of `[height, width, channels, batch]`.

    The kernel is that of `flax.linen.Conv`, with its first three axes merged.
    """

    shape: ConvolutionShape
    dtype: Any = None  # of the product, or None for float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels, size = self.shape.channels, self.shape.kernel_size
        zeros = nn.initializers.zeros
        kernel = self.param("kernel", zeros, (size * size * x.shape[2], channels), jnp.float32)
        bias = self.param("bias", zeros, (channels,), jnp.float32)
        kernel = kernel.astype(self.dtype or kernel.dtype)
        outputs: Array = jax.lax.platform_dependent(
            kernel, x, cpu=partial(by_patches, self.shape), default=partial(natively, self.shape)
        )
        return outputs + bias[:, None]


def with_border(x: Array, value: float = 0.0) -> Array:
    """Pad `[height, width, channels, batch]`, so that a 3 by 3 window keeps its size."""
    for axis in range(2):  # jax2onnx can't convert a `pad` over a batch of any size
        edge = jnp.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
        x = jnp.concatenate([edge, x, edge], axis)
    return x


def max_pool(x: Array) -> Array:
    """Halve `[height, width, channels, batch]`, by the maximum of every other 3 by 3 window.

    The gradient of `lax.reduce_window` is a slow scatter on a CPU, and that of these slices isn't.
    """
    (height, width), x = x.shape[:2], with_border(x, float(jnp.finfo(x.dtype).min))
    rows = reduce(jnp.maximum, (x[start : start + height : 2] for start in range(3)))
    return reduce(jnp.maximum, (rows[:, start : start + width : 2] for start in range(3)))


def by_patches(shape: ConvolutionShape, kernel: Array, x: Array) -> Array:
    """Convolve with one matrix product for each position.

    Inside a loop on the CPU, the gradient of XLA's convolution is 6 to 30 times slower.
    """
    size, stride = shape.kernel_size, shape.stride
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
    """Convolve with XLA's convolution, which is the faster way on an accelerator."""
    return jax.lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel.reshape(shape.kernel_size, shape.kernel_size, x.shape[2], shape.channels),
        (shape.stride, shape.stride),
        "VALID",
        dimension_numbers=("HWCN", "HWIO", "HWCN"),
    )


def orthogonal_matrices(key: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Draw an independent matrix of each shape, with orthonormal rows or columns.

    Matrices with the same longer side are cut from one batch, so their QR is compiled once.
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
    """Call `function`, which under `vmap` on a CPU runs for one batch entry at a time.

    Use this for anything that may call QR, as orthogonal initialisers do. A batched QR on a CPU can
    block every thread of XLA's pool, and so hang for ever.
    """
    one_at_a_time = jax.custom_batching.sequential_vmap(function)
    return jax.lax.platform_dependent(*arguments, cpu=one_at_a_time, default=function)


def _signed_q(matrix: Array) -> Array:
    """Return the Q of a QR decomposition, with the signs that make it uniformly distributed."""
    q, r = jnp.linalg.qr(matrix)
    return jnp.where(jnp.diagonal(r) < 0, -q, q)
