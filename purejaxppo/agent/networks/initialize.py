"""Orthogonal weights for a whole network at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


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
