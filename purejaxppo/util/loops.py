"""The loops of an update. On a CPU each is JAX's own; on an accelerator it launches less.

An environment draws its random numbers and its next start inside `step`, from a key alone. XLA
computes those again in every turn of the loop, in small kernels. So the step's jaxpr is split into
what can be computed ahead and what must wait for the carry, which changes no number.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend import core, source_info_util

from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import shardable

Name = object  # of a value. A jaxpr's own variables won't do, as a function may be called twice.
Step = Callable[[Any, Any], tuple[Any, Any]]

_SHORT_UNROLL = 16
_BYTES_AHEAD = 512  # for each transition of the rollout, which is about what its activations take
_FEW_OPERATIONS = 1500  # a longer step would take much longer to compile twice
_FEW_NUMBERS = 32  # for each environment; a larger output isn't worth copying again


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


def short_scan(step: Step, carry: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """Scan a step of a few sums. An accelerator fuses many turns into one kernel."""
    unroll = _SHORT_UNROLL if on_accelerator() else 1
    return jax.lax.scan(step, carry, xs, reverse=reverse, unroll=unroll)


def bounded_while(
    going: Callable[[Any], Array],
    turn: Callable[[Any], Any],
    start: Any,
    limit: int,
    reads: Any = (),
) -> Any:
    """Run a while loop for at most `limit` turns. An accelerator takes all, and drops the rest."""

    def loop(start: Any, _: Any) -> Any:
        if on_accelerator():
            return jax.lax.fori_loop(
                0, limit, lambda _, now: optax.tree.where(going(now), turn(now), now), start
            )
        return jax.lax.while_loop(
            lambda now: (now[0] < limit) & going(now[1]),
            lambda now: (now[0] + 1, turn(now[1])),
            (0, start),
        )[1]

    return shardable(loop)(start, reads)


def rollout_scan(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Scan over arrays of shape `[num_steps, num_envs, ...]`.

    An accelerator first computes what doesn't depend on the carry, for a block of steps at once.
    """
    scan = _scan_in_blocks if on_accelerator() else jax.lax.scan
    carry, ys = shardable(partial(scan, shardable(step)))(carry, xs)
    return carry, ys


def _scan_in_blocks(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    num_steps, num_envs = jax.tree.leaves(xs)[0].shape[:2]
    split = split_step(step, carry, jax.tree.map(lambda x: x[0], xs))
    fitting = _BYTES_AHEAD * num_steps * num_envs // max(split.bytes_ahead, 1)
    block = max((n for n in range(1, min(fitting, num_steps) + 1) if num_steps % n == 0), default=1)
    # With two steps in a turn, XLA needn't copy the state from one to the next.
    unroll = 2 if split.operations_left <= _FEW_OPERATIONS and block % 2 == 0 else 1

    def scan_block(carry: Any, xs: Any) -> tuple[Any, Any]:
        known = jax.vmap(split.ahead)(xs)
        return _packed_scan(split.rest, carry, known, block, unroll, _FEW_NUMBERS * num_envs)

    if block == num_steps:
        return scan_block(carry, xs)
    blocks = jax.tree.map(lambda x: x.reshape(num_steps // block, block, *x.shape[1:]), xs)
    carry, ys = jax.lax.scan(scan_block, carry, blocks)
    return carry, jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), ys)


def _packed_scan(
    step: Step, carry: Any, xs: Any, length: int, unroll: int, small: int
) -> tuple[Any, Any]:
    """Each array that a scan collects costs a kernel in every turn, so small ones share a row."""
    like: list[Any] = []

    def shares(y: Any) -> bool:
        return y.size <= small and y.dtype in (jnp.float32, jnp.bool)  # which float32 holds exactly

    def packing(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = step(carry, x)
        like[:] = jax.tree.flatten(jax.tree.map(jax.typeof, y))
        leaves = jax.tree.leaves(y)
        row = jnp.concatenate([y.ravel() for y in leaves if shares(y)], dtype=jnp.float32)
        return carry, (row, [y for y in leaves if not shares(y)])

    carry, (rows, others) = jax.lax.scan(packing, carry, xs, length, unroll=unroll)
    types, structure = like
    columns = list(jax.lax.split(rows, [y.size for y in types if shares(y)], axis=1))
    return carry, structure.unflatten(
        columns.pop(0).reshape(length, *y.shape).astype(y.dtype) if shares(y) else others.pop(0)
        for y in types
    )
