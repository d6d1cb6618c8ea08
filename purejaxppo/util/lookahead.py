"""Splitting a loop's step into what can be computed ahead, and what must wait for the carry.

An environment draws its random numbers and its next start inside `step`, from a key alone. XLA
computes those again in every turn of the loop, in small kernels. The split is made on the jaxpr,
so it works for any environment, and changes no number.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

Name = object  # of a value. A jaxpr's own variables won't do, as a function may be called twice.


class Split(NamedTuple):
    """`rest(carry, ahead(x))` is `step(carry, x)`."""

    ahead: Callable[[Any], list[Any]]
    rest: Callable[[Any, list[Any]], Any]
    bytes_ahead: int  # of the results of `ahead`, or of its largest array if that is more
    operations_left: int  # in `rest`


class _Operation(NamedTuple):
    equation: core.JaxprEqn
    inputs: list[Name]
    outputs: list[Name]


def split_step(step: Callable[[Any, Any], Any], carry: Any, x: Any) -> Split:
    """`carry` and `x` are examples of the arguments."""
    program, shapes = jax.make_jaxpr(step, return_shape=True)(carry, x)
    of_carry, of_x = ([Name() for _ in jax.tree.leaves(tree)] for tree in (carry, x))
    constants: dict[Name, Any] = {}
    operations: list[_Operation] = []
    results = _inline(program, of_carry + of_x, constants, operations)

    waiting, known_ahead = set(of_carry), set(of_x)
    early, late = [], []
    for operation in operations:
        if operation.equation.effects or not waiting.isdisjoint(operation.inputs):
            waiting.update(operation.outputs)
            late.append(operation)
        elif not known_ahead.isdisjoint(operation.inputs):
            known_ahead.update(operation.outputs)
            early.append(operation)
        else:  # It is the same in every turn, and XLA fuses or moves it as it sees fit.
            early.append(operation)
            late.append(operation)
    late = _needed(late, results)
    read = [name for operation in late for name in operation.inputs] + results
    handed_on = [name for name in dict.fromkeys(read) if name in known_ahead]
    early = _needed(early, handed_on)

    def ahead(x: Any) -> list[Any]:
        return _run(early, constants | dict(zip(of_x, jax.tree.leaves(x), strict=True)), handed_on)

    def rest(carry: Any, known: list[Any]) -> Any:
        given = dict(zip(of_carry + handed_on, jax.tree.leaves(carry) + known, strict=True))
        return jax.tree.unflatten(
            jax.tree.structure(shapes), _run(late, constants | given, results)
        )

    sizes = {
        name: variable.aval.size * variable.aval.dtype.itemsize  # type: ignore[attr-defined]
        for equation, _, outputs in early
        for name, variable in zip(outputs, equation.outvars, strict=True)
        if name in known_ahead
    }
    most = max([sum(sizes.get(name, 0) for name in handed_on), *sizes.values()])
    return Split(ahead, rest, most, count_operations(x.equation for x in late))


def count_operations(equations: Iterable[core.JaxprEqn]) -> int:
    """Count those that are run. A loop whose length depends on data counts as one turn."""
    total = 0
    for equation in equations:
        inner = sum(count_operations(x.eqns) for x in core.jaxprs_in_params(equation.params))
        total += 1 + inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def _inline(
    program: Any, arguments: list[Name], constants: dict[Name, Any], operations: list[_Operation]
) -> list[Name]:
    """Add to `constants` and `operations` those of `program`, and of the functions it calls."""

    def constant(value: Any) -> Name:
        constants[name := Name()] = value
        return name

    def name_of(atom: Any) -> Name:
        return constant(atom.val) if isinstance(atom, core.Literal) else names[atom]

    jaxpr = program.jaxpr
    names = dict(zip(jaxpr.invars, arguments, strict=True))
    names.update(zip(jaxpr.constvars, map(constant, program.consts), strict=True))
    for equation in jaxpr.eqns:
        inputs = list(map(name_of, equation.invars))
        if equation.primitive.name == "jit":
            outputs = _inline(equation.params["jaxpr"], inputs, constants, operations)
        else:
            outputs = [Name() for _ in equation.outvars]
            operations.append(_Operation(equation, inputs, outputs))
        names.update(zip(equation.outvars, outputs, strict=True))
    return list(map(name_of, jaxpr.outvars))


def _needed(operations: list[_Operation], results: list[Name]) -> list[_Operation]:
    wanted, kept = set(results), []
    for operation in reversed(operations):
        if operation.equation.effects or not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _run(operations: list[_Operation], values: dict[Name, Any], results: list[Name]) -> list[Any]:
    for equation, inputs, outputs in operations:
        primitive, operands = equation.primitive, [values[name] for name in inputs]
        # Errors and profiles then name the environment's own lines.
        with equation.ctx.manager, source_info_util.user_context(equation.source_info.traceback):
            found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        values.update(zip(outputs, found if primitive.multiple_results else [found], strict=True))
    return [values[name] for name in results]
