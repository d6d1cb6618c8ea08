"""A foreign call that works under `vmap` and `shard_map`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.util.replicas import shardable


def call(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    arguments: Sequence[Array],
    in_place: bool = False,
    **settings: Any,
) -> list[Array]:
    """Return float32 arrays of these `shapes`. `in_place`, they overwrite the first arguments."""
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        vmap_method="broadcast_all" if in_place else "expand_dims",
        input_output_aliases={index: index for index in range(len(shapes))} if in_place else None,
    )
    return list(shardable(partial(function, **settings))(*arguments))
