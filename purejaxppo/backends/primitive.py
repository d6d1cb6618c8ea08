"""A JAX primitive that postpones the choice between a kernel and plain JAX until lowering.

While a function is traced, it can't know its platform, its devices or how many agents it runs for:
`vmap` and `jit` may be applied to the trace afterwards. At lowering, all three are known.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from purejaxppo.core.types import PyTree
from purejaxppo.util.replicas import shardable

Function = Callable[..., PyTree]
# Calls a function on the primitive's arguments, under every `vmap` that was applied to it.
Apply = Callable[[Function], PyTree]


def chosen_at_lowering(
    usual: Function, instead: Callable[[Any, Apply], PyTree], plain: Function, *arguments: PyTree
) -> Any:
    """Return `usual(*arguments)`, unless lowering prefers another way to the same results.

    Args:
        usual: The default way. It is traced now, and it is what runs outside `jit`.
        instead: Called at lowering with JAX's `ModuleContext` and an `Apply`. Returns the results,
            or None to keep `usual`.
        plain: The same function in plain JAX. Derivatives go through it, as a kernel has none.
        arguments: Pytrees of arrays.
    """

    def bind(*arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)

        def mapped(function: Function) -> Function:
            return lambda *leaves: shardable(function)(*jax.tree.unflatten(structure, leaves))

        program, shapes = jax.make_jaxpr(shardable(usual), return_shape=True)(*arguments)
        results = _chosen_p.bind(
            *leaves, usual=program, mapped=mapped, instead=instead, plain=plain
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return shardable(bind)(*arguments)


def is_shared(module: Any) -> bool:
    """Return whether `jit` itself partitions the program across devices.

    XLA can't partition a kernel's call. Under `shard_map` it needn't, and this is False.
    """
    return getattr(module.axis_context, "num_devices", 1) > 1


def _batch(leaves: Sequence[Array], axes: Any, *, usual: Any, mapped: Any, **ways: Any) -> Any:
    """Apply `vmap` to `usual` now, and record it in `mapped` for `instead` and `plain`."""

    def remapped(function: Function) -> Function:
        return jax.vmap(mapped(function), tuple(axes))

    program = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(usual), tuple(axes)))(*leaves)
    results = _chosen_p.bind(*leaves, usual=program, mapped=remapped, **ways)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, *, mapped: Any, plain: Function, **_: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *x: jax.tree.leaves(mapped(plain)(*x)), tuple(primals), tangents)


def _lower(context: Any, *values: Any, usual: Any, mapped: Any, instead: Any, **_: Any) -> Any:
    def lowered(*leaves: Array) -> list[Array]:
        results = instead(context.module_context, lambda function: mapped(function)(*leaves))
        return jax.tree.leaves(jaxpr_as_fun(usual)(*leaves) if results is None else results)

    return mlir.lower_fun(lowered)(context, *values)


_chosen_p = Primitive("chosen_at_lowering")
_chosen_p.multiple_results = True
_chosen_p.def_impl(lambda *leaves, usual, **_: jaxpr_as_fun(usual)(*leaves))
_chosen_p.def_abstract_eval(lambda *_, usual, **__: usual.out_avals)
batching.primitive_batchers[_chosen_p] = _batch
ad.primitive_jvps[_chosen_p] = _jvp
mlir.register_lowering(_chosen_p, _lower)
