"""A foreign call that works under `vmap` and `shard_map`, and on the CPU alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.platforms import only_for_cpu
from purejaxppo.util.replicas import shardable


def call(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    arguments: Sequence[Array],
    overwrites: Sequence[int] = (),
    **settings: Any,
) -> list[Array]:
    """Return float32 arrays of these `shapes`. The first take the place of the `overwrites`."""
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        vmap_method="broadcast_all" if overwrites else "expand_dims",
        input_output_aliases={argument: result for result, argument in enumerate(overwrites)},
    )
    return list(shardable(partial(function, **settings))(*arguments))


def on_cpu(kernel: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
    """Tracing `plain` takes time, so that is done only if another platform may get this code."""
    if only_for_cpu():
        return shardable(kernel)(*arguments)
    choose = partial(jax.lax.platform_dependent, cpu=shardable(kernel), default=shardable(plain))
    return shardable(choose)(*arguments)
