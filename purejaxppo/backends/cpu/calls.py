"""A foreign call that works under `vmap` and `shard_map`, with plain JAX where it can't run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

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
    """Call `kernel`, unless lowering finds that it can't. Only then is `plain` traced.

    It has no derivative, so give the caller one.
    """

    def bind(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)

        def flat_plain(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(shardable(plain)(*jax.tree.unflatten(structure, leaves)))

        program, shapes = jax.make_jaxpr(shardable(kernel), return_shape=True)(*arguments)
        results = _on_cpu_p.bind(*leaves, kernel=program, plain=flat_plain)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return shardable(bind)(*arguments)


def _batch(leaves: Sequence[Array], axes: Sequence[Any], *, kernel: Any, plain: Any) -> Any:
    kernel, plain = (jax.vmap(x, tuple(axes)) for x in (jaxpr_as_fun(kernel), plain))
    results = _on_cpu_p.bind(*leaves, kernel=jax.make_jaxpr(kernel)(*leaves), plain=plain)
    return results, [0] * len(results)


def _lower(context: Any, *values: Any, kernel: Any, plain: Any) -> Any:
    """An exported program can't hold a foreign call, and `jit` can't share one among devices."""
    module = context.module_context
    is_shared = getattr(module.axis_context, "num_devices", 1) > 1
    is_plain = is_shared or module.lowering_parameters.for_export or [*module.platforms] != ["cpu"]
    return mlir.lower_fun(plain if is_plain else jaxpr_as_fun(kernel))(context, *values)


_on_cpu_p = Primitive("on_cpu")
_on_cpu_p.multiple_results = True
_on_cpu_p.def_impl(lambda *leaves, kernel, plain: jaxpr_as_fun(kernel)(*leaves))
_on_cpu_p.def_abstract_eval(lambda *_, kernel, plain: kernel.out_avals)
batching.primitive_batchers[_on_cpu_p] = _batch
mlir.register_lowering(_on_cpu_p, _lower)
