"""Having a CPU compile a small function whole, and not as one task for each fused operation.

XLA does that for a call with an undocumented attribute, but it fails on a product, a scatter or a
large reduction. `vmap` may add those after tracing, so a primitive puts off the choice until
lowering, when the operations and their sizes are final. Derivatives are of the plain function.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import xla_metadata
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

# A test compiles each of these primitives, to notice if a version of JAX drops one.
KNOWN_TO_WORK = """
    abs add and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    convert_element_type copy cos custom_jvp_call div dynamic_slice dynamic_update_slice eq erf_inv
    exp floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul ne
    neg not or pow random_bits random_fold_in random_split random_unwrap random_wrap reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt select_n
    shift_left shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub
    tanh transpose unstack xor
""".split()  # noqa: SIM905
# XLA may hand a reduction of more numbers than this to a library, which such a call can't reach.
MAX_SIZE = 2048
IS_AVAILABLE = hasattr(xla_metadata, "xla_metadata_call2")  # it isn't in jax 0.10


def as_one_function(function: Callable[..., Any], max_size: float = math.inf) -> Any:
    """Have a CPU compile `function` whole, on one thread, if XLA can.

    Args:
        function: A function of pytrees of arrays.
        max_size: It is compiled as usual if an operation writes more numbers than this.
    """

    def whole(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _bind(program, jax.tree.leaves(arguments), max_size)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return whole if IS_AVAILABLE else function


def nested(equations: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yield the equations, and those of every function that they call."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def fits(equation: core.JaxprEqn, max_size: float) -> bool:
    """Return whether an operation works in such a call, and writes at most `max_size` numbers."""
    name = equation.primitive.name
    if (block := _written_block(equation)) is not None:
        return _size(block) <= max_size
    if name.startswith(("reduce_", "arg")) and _size(equation.invars[0]) > MAX_SIZE:
        return False
    return name in (*KNOWN_TO_WORK, "scan") and all(_size(x) <= max_size for x in equation.outvars)


def _written_block(equation: core.JaxprEqn) -> Any:
    """Return what an operation writes to one place in its first operand, or else None."""
    name, operands = equation.primitive.name, equation.invars
    if name == "jit":  # JAX wraps its own updates in one
        inner = equation.params["jaxpr"].jaxpr
        last = inner.eqns[-1] if inner.eqns and inner.invars else None
        if last and last.invars[:1] == inner.invars[:1] and [*last.outvars] == [*inner.outvars]:
            return _written_block(last)
    # `vmap` makes such an update a scatter, and if that still has one place, XLA changes it back.
    if name == "scatter" and operands[1].aval.ndim == 1:  # type: ignore[attr-defined]
        return operands[2]
    return operands[1] if name == "dynamic_update_slice" else None


def _size(atom: Any) -> int:
    return int(atom.aval.size)


def _bind(program: Any, arguments: Sequence[Array], max_size: float) -> Any:
    """Apply the primitive, with the constants of `program` as further arguments."""
    old = program.jaxpr
    inputs, info = [*old.constvars, *old.invars], old.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr([], inputs, old.outvars, old.eqns, debug_info=info)
    return _small_call_p.bind(*program.consts, *arguments, jaxpr=jaxpr, max_size=max_size)


def _run(*arguments: Array, jaxpr: core.Jaxpr, **_: Any) -> Any:
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*arguments)


def _run_whole(*arguments: Array, jaxpr: core.Jaxpr, max_size: float) -> Any:
    has_empty_argument = not all(map(_size, jaxpr.invars))
    if has_empty_argument or not all(fits(x, max_size) for x in nested(jaxpr.eqns)):
        return _run(*arguments, jaxpr=jaxpr)

    # XLA aborts the process if such a call has a parameter that nothing reads, as when it has
    # folded a constant into the call or simplified a use away. So a barrier hides the constants,
    # and the call returns its arguments too. That would copy one that it updates in place.
    results = set(map(id, jaxpr.outvars))
    updated = {
        id(x.invars[0])
        for x in jaxpr.eqns
        if (block := _written_block(x)) is not None
        if id(x.outvars[0]) in results and _size(block) < _size(x.invars[0])
    }
    is_returned = [id(x) not in updated for x in jaxpr.invars]
    call = xla_metadata.xla_metadata_call2(
        lambda *x: (_run(*x, jaxpr=jaxpr), list(compress(x, is_returned))),
        {"xla_cpu_small_call": True, "inlineable": False},
    )
    return call(*lax.optimization_barrier(arguments))[0]


def _reached(jaxpr: core.Jaxpr, is_source: Sequence[bool]) -> list[bool]:
    """Return whether each result may depend on the marked arguments."""
    reached = set(map(id, compress(jaxpr.invars, is_source)))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return [id(x) in reached for x in jaxpr.outvars]


def _batch(arguments: Sequence[Array], axes: Any, *, jaxpr: core.Jaxpr, max_size: float) -> Any:
    out_axes = [0 if x else None for x in _reached(jaxpr, [x is not None for x in axes])]
    mapped = jax.vmap(lambda *x: _run(*x, jaxpr=jaxpr), tuple(axes), out_axes)
    return _bind(jax.make_jaxpr(mapped)(*arguments), arguments, max_size), out_axes


def _jvp(primals: Any, tangents: Any, *, jaxpr: core.Jaxpr, **_: Any) -> Any:
    varies = [not isinstance(x, ad.Zero) for x in tangents]

    def of_varying(*varying: Array) -> Any:
        given = iter(varying)
        arguments = (next(given) if y else x for x, y in zip(primals, varies, strict=True))
        return _run(*arguments, jaxpr=jaxpr)

    points, directions = tuple(compress(primals, varies)), tuple(compress(tangents, varies))
    results, changes = jax.jvp(of_varying, points, directions)
    return results, [
        x if is_reached and x.dtype != jax.dtypes.float0 else ad.Zero(y.aval.to_tangent_aval())
        for x, y, is_reached in zip(changes, jaxpr.outvars, _reached(jaxpr, varies), strict=True)
    ]


def _without_unused(is_used: list[bool], equation: core.JaxprEqn) -> tuple[list[bool], Any]:
    jaxpr, is_read = partial_eval.dce_jaxpr(equation.params["jaxpr"], is_used)
    pruned = equation.replace(
        invars=list(compress(equation.invars, is_read)),
        outvars=list(compress(equation.outvars, is_used)),
        params=equation.params | {"jaxpr": jaxpr},
    )
    return is_read, pruned if any(is_used) else None


_small_call_p = core.Primitive("small_call")
_small_call_p.multiple_results = True
_small_call_p.def_impl(_run)
_small_call_p.def_abstract_eval(lambda *_, jaxpr, **__: [x.aval for x in jaxpr.outvars])
batching.primitive_batchers[_small_call_p] = _batch
ad.primitive_jvps[_small_call_p] = _jvp
partial_eval.dce_rules[_small_call_p] = _without_unused
mlir.register_lowering(_small_call_p, mlir.lower_fun(_run))
mlir.register_lowering(_small_call_p, mlir.lower_fun(_run_whole), platform="cpu")
