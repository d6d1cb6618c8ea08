"""A reset that lets a simulator settle, computed a few of its steps at a time.

Such a reset is one long `lax.scan`, with a little work before and after it. `SlicedReset` runs the
reset's own jaxpr with that scan shortened, and hands the scan's carry from one call to the next.
After the last slice, the result is what one call of the reset gives for the same key.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.core.types import PyTree

Carry = tuple[Array, ...]  # the arrays that one iteration of the scan reads from the one before


class SlicedReset:
    """A function `reset(key, params)`, traced so that its longest scan can run in slices.

    Attributes:
        length: The iterations of that scan, or 0 if there is none.
        reads_params: Whether the result depends on any of `params`.
    """

    def __init__(self, reset: Callable[[Array, PyTree], PyTree], key: Any, params: PyTree) -> None:
        self._program, shapes = jax.make_jaxpr(reset, return_shape=True)(key, params)
        self._structure = jax.tree.structure(shapes)
        self.reads_params = any(_is_read(self._program.jaxpr)[1:])
        scans = list(_scans(self._program.jaxpr))
        self._path = max(scans, key=lambda path: path[-1].params["length"], default=())
        self.length: int = self._path[-1].params["length"] if scans else 0

    def empty_carry(self) -> Carry:
        """Return zeros in the shape of the carry."""
        carried = compress(self._path[-1].outvars, self._is_carried())
        return tuple(jnp.zeros(x.shape, x.dtype) for x in _types(carried))

    def advance(
        self, key: Array, params: PyTree, carry: Carry, is_first: Array, steps: int
    ) -> tuple[PyTree, Carry]:
        """Run `steps` iterations, from `carry`, or from the reset's beginning if `is_first`.

        Returns:
            The reset's result, which is right once `length` iterations have run, and the carry.
        """
        scan, is_carried = self._path[-1], self._is_carried()
        next_carry: list[Array] = []

        def run_slice(operands: list[Any]) -> list[Any]:
            constants, initial = operands[: -len(is_carried)], operands[-len(is_carried) :]
            stored = iter(carry)
            # With zeros for what the scan only writes, the compiler drops the work that made it.
            start = [
                jax.lax.select(is_first, x, next(stored)) if carried else jnp.zeros_like(x)
                for x, carried in zip(initial, is_carried, strict=True)
            ]
            results = _bind(scan.replace(params=scan.params | {"length": steps}), constants + start)
            next_carry.extend(compress(results, is_carried))
            return results

        results = _evaluate(self._program, jax.tree.leaves((key, params)), self._path, run_slice)
        return jax.tree.unflatten(self._structure, results), tuple(next_carry)

    def _is_carried(self) -> list[bool]:
        """Mark the parts of the scan's carry that its body reads. A simulator recomputes most."""
        scan = self._path[-1]
        return _is_read(scan.params["jaxpr"].jaxpr)[-len(scan.outvars) :]


def _is_read(jaxpr: core.Jaxpr) -> list[bool]:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def _scans(jaxpr: core.Jaxpr) -> Iterator[tuple[core.JaxprEqn, ...]]:
    """Yield each scan that has only a carry, after the calls of `jit` that lead to it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            yield from ((equation, *path) for path in _scans(equation.params["jaxpr"].jaxpr))
        elif equation.primitive.name == "scan":
            # Inputs and outputs for each iteration have one more axis outside the body.
            body = equation.params["jaxpr"].jaxpr
            outside, inside = (_types([*x.invars, *x.outvars]) for x in (equation, body))
            if [x.shape for x in outside] == [x.shape for x in inside]:
                yield (equation,)


def _types(variables: Iterable[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def _evaluate(
    program: Any,
    arguments: list[Any],
    path: Sequence[core.JaxprEqn],
    instead: Callable[[list[Any]], list[Any]],
) -> list[Any]:
    """Evaluate `program`, but call `instead` in place of the equation at the end of `path`."""
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation is not path[0]:
            results = _bind(equation, operands)
        elif len(path) == 1:
            results = instead(operands)
        else:
            results = _evaluate(equation.params["jaxpr"], operands, path[1:], instead)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(found) if primitive.multiple_results else [found]
