"""A faster form, on a CPU, of the sums in the line search of MuJoCo's solver.

That search sums an array `[constraints, 3]` over its first axis, dozens of times in each step. For
a batch, XLA hands such a sum to a library that is up to ten times slower at it than XLA's own
loop. It keeps a sum of several arrays at once for itself, so the columns are summed that way.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from purejaxppo.core.types import PyTree

_MOST_COLUMNS = 3
_HOLDS_PROGRAMS = {
    "jit": ["jaxpr"],
    "scan": ["jaxpr"],
    "while": ["body_jaxpr"],
    "cond": ["branches"],
}


def with_fast_sums(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return `function` with its sums of narrow matrices rewritten. Only their rounding changes."""

    def rewritten(*arguments: PyTree) -> PyTree:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewritten(program: Any) -> Any:
    """Return a closed jaxpr with those sums replaced, or the same object if it has none."""
    if isinstance(program, tuple):  # a conditional's branches
        branches = tuple(map(_rewritten, program))
        return program if all(map(operator.is_, program, branches)) else branches
    before = program.jaxpr.eqns
    after = list(map(_replacement, before))
    if all(map(operator.is_, before, after)):
        return program
    return core.ClosedJaxpr(program.jaxpr.replace(eqns=after), program.consts)


def _replacement(equation: Any) -> Any:
    name, params = equation.primitive.name, equation.params
    if name == "reduce_sum" and _is_narrow(matrix := equation.invars[0].aval, params["axes"]):
        (call,) = jax.make_jaxpr(_column_sums)(matrix).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    inner = {key: _rewritten(params[key]) for key in _HOLDS_PROGRAMS.get(name, ())}
    is_same = all(program is params[key] for key, program in inner.items())
    return equation if is_same else equation.replace(params=params | inner)


def _is_narrow(matrix: Any, axes: tuple[int, ...]) -> bool:
    if matrix.ndim != 2 or axes != (0,) or not jnp.issubdtype(matrix.dtype, jnp.floating):
        return False
    rows, columns = matrix.shape
    return bool(1 < columns <= _MOST_COLUMNS < rows)


@jax.jit
def _column_sums(matrix: Array) -> Array:
    def side_by_side(matrix: Array) -> Array:
        columns = jnp.unstack(matrix, axis=1)
        zeros = (np.zeros((), matrix.dtype),) * len(columns)
        return jnp.stack(
            jax.lax.reduce(columns, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), (0,))
        )

    sums: Array = jax.lax.platform_dependent(matrix, cpu=side_by_side, default=lambda x: x.sum(0))
    return sums
