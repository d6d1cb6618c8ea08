"""Loops that launch fewer kernels on an accelerator. `small_steps.py` has their form for a CPU.

Most of this module serves `rollout_scan`. An environment's `step` draws its random numbers and its
next starting state from a key alone, and XLA would compute those in small kernels in every
iteration of the rollout. `split_step` therefore splits the step's jaxpr into the part that can be
computed ahead, for many steps at once, and the part that must wait for the carry. The results
are the same.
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
from purejaxppo.util.small_calls import as_one_function
from purejaxppo.util.small_steps import Step, small_scan

# Identifies one value in a flattened jaxpr. The jaxpr's variables can't, as inlining a function
# that is called twice would give two values the same variable.
Name = object

_SHORT_UNROLL = 32  # iterations of `short_scan` that an accelerator fuses
# Memory for values computed ahead, per transition. A network's activations take about as much.
_BYTES_AHEAD = 512
_MAX_UNROLLED_OPERATIONS = 1500  # a longer step is not unrolled, as it would compile slowly
_MAX_PACKED_NUMBERS = 32  # per environment; a larger output isn't worth the copy that packs it


class SplitStep(NamedTuple):
    """A scan's step in two parts, such that `rest(carry, ahead(x)) == step(carry, x)`."""

    ahead: Callable[[Any], list[Any]]
    rest: Callable[[Any, list[Any]], Any]
    bytes_ahead: int  # of all results of `ahead`, or of its largest intermediate if that is more
    operations_left: int  # in `rest`


class _Operation(NamedTuple):
    equation: core.JaxprEqn
    inputs: list[Name]
    outputs: list[Name]


def split_step(step: Callable[[Any, Any], Any], carry: Any, x: Any) -> SplitStep:
    """Split `step` into what depends only on `x`, and what depends on the carry or has effects.

    Args:
        step: A function of `(carry, x)`.
        carry: An example of the first argument, for its shapes.
        x: An example of the second.
    """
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
        else:  # A loop invariant goes in both parts, and XLA fuses or hoists it as it sees fit.
            early.append(operation)
            late.append(operation)
    late = _needed(late, results)
    read = [name for operation in late for name in operation.inputs] + results
    passed_on = [name for name in dict.fromkeys(read) if name in known_ahead]
    early = _needed(early, passed_on)

    def ahead(x: Any) -> list[Any]:
        return _run(early, constants | dict(zip(of_x, jax.tree.leaves(x), strict=True)), passed_on)

    def rest(carry: Any, known: list[Any]) -> Any:
        given = dict(zip(of_carry + passed_on, jax.tree.leaves(carry) + known, strict=True))
        return jax.tree.unflatten(
            jax.tree.structure(shapes), _run(late, constants | given, results)
        )

    sizes = {
        name: variable.aval.size * variable.aval.dtype.itemsize  # type: ignore[attr-defined]
        for operation in early
        for name, variable in zip(operation.outputs, operation.equation.outvars, strict=True)
        if name in known_ahead
    }
    bytes_ahead = max([sum(sizes.get(name, 0) for name in passed_on), *sizes.values()])
    return SplitStep(ahead, rest, bytes_ahead, count_operations(x.equation for x in late))


def count_operations(equations: Iterable[core.JaxprEqn]) -> int:
    """Count the operations that run. A `while` loop counts as one iteration of its body."""
    total = 0
    for equation in equations:
        inner = sum(count_operations(x.eqns) for x in core.jaxprs_in_params(equation.params))
        total += 1 + inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def _inline(
    program: Any, arguments: list[Name], constants: dict[Name, Any], operations: list[_Operation]
) -> list[Name]:
    """Flatten `program` and the jitted functions that it calls into `constants` and `operations`.

    Returns:
        The names of the program's results.
    """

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
    """Drop the operations that neither lead to `results` nor have effects."""
    wanted, kept = set(results), []
    for operation in reversed(operations):
        if operation.equation.effects or not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _run(operations: list[_Operation], values: dict[Name, Any], results: list[Name]) -> list[Any]:
    """Evaluate `operations` in order, starting from the known `values`."""
    for operation in operations:
        equation, primitive = operation.equation, operation.equation.primitive
        operands = [values[name] for name in operation.inputs]
        # With the original traceback, errors and profiles point at the environment's source.
        with equation.ctx.manager, source_info_util.user_context(equation.source_info.traceback):
            found = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        outputs = found if primitive.multiple_results else [found]
        values.update(zip(operation.outputs, outputs, strict=True))
    return [values[name] for name in results]


def short_scan(step: Step, carry: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """Scan a step of a few elementwise operations.

    An accelerator unrolls and fuses them, and a CPU compiles the whole loop as one function.
    """
    scan = partial(jax.lax.scan, step, reverse=reverse)
    if on_accelerator():
        return scan(carry, xs, unroll=_SHORT_UNROLL)
    carry, ys = as_one_function(scan)(carry, xs)
    return carry, ys


def bounded_while(
    condition: Callable[[Any], Array],
    body: Callable[[Any], Any],
    start: Any,
    limit: int,
    reads: Any = (),
) -> Any:
    """Run a while loop for at most `limit` iterations.

    An accelerator always runs all of them, and discards those after `condition` fails, so that the
    host needn't read the condition. `reads` holds the arrays that `body` closes over.
    """

    def step_if_wanted(_: int, value: Any) -> Any:
        return optax.tree.where(condition(value), body(value), value)

    def loop(start: Any, _: Any) -> Any:
        if on_accelerator():
            return jax.lax.fori_loop(0, limit, step_if_wanted, start)
        return jax.lax.while_loop(
            lambda counted: (counted[0] < limit) & condition(counted[1]),
            lambda counted: (counted[0] + 1, body(counted[1])),
            (0, start),
        )[1]

    return shardable(loop)(start, reads)


def rollout_scan(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Run `lax.scan` over arrays of shape `[num_steps, num_envs, ...]`.

    An accelerator first computes what doesn't depend on the carry, for a block of steps at once.
    """
    scan = _scan_in_blocks if on_accelerator() else small_scan
    carry, ys = shardable(partial(scan, shardable(step)))(carry, xs)
    return carry, ys


def _scan_in_blocks(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Scan in the longest blocks that divide the rollout and fit in `_BYTES_AHEAD`."""
    num_steps, num_envs = jax.tree.leaves(xs)[0].shape[:2]
    split = split_step(step, carry, jax.tree.map(lambda x: x[0], xs))
    fitting = _BYTES_AHEAD * num_steps * num_envs // max(split.bytes_ahead, 1)
    block = max((n for n in range(1, min(fitting, num_steps) + 1) if num_steps % n == 0), default=1)
    # With two steps in an iteration, XLA needn't copy the state from one to the next.
    unroll = 2 if split.operations_left <= _MAX_UNROLLED_OPERATIONS and block % 2 == 0 else 1

    def scan_block(carry: Any, xs: Any) -> tuple[Any, Any]:
        known = jax.vmap(split.ahead)(xs)
        return _packed_scan(split.rest, carry, known, block, unroll, _MAX_PACKED_NUMBERS * num_envs)

    if block == num_steps:
        return scan_block(carry, xs)
    blocks = jax.tree.map(lambda x: x.reshape(num_steps // block, block, *x.shape[1:]), xs)
    carry, ys = jax.lax.scan(scan_block, carry, blocks)
    return carry, jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), ys)


def _packed_scan(
    step: Step, carry: Any, xs: Any, length: int, unroll: int, max_size: int
) -> tuple[Any, Any]:
    """Run `lax.scan`, with the step's outputs of up to `max_size` numbers packed into one row.

    Each array that a scan collects costs a kernel launch in every iteration.
    """
    output_types: list[Any] = []  # filled in when the step is traced

    def is_packed(y: Any) -> bool:
        return y.size <= max_size and y.dtype in (jnp.float32, jnp.bool)  # exact in float32

    def packing_step(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, outputs = step(carry, x)
        output_types.append(jax.tree.map(jax.typeof, outputs))
        leaves = jax.tree.leaves(outputs)
        row = jnp.concatenate([y.ravel() for y in leaves if is_packed(y)], dtype=jnp.float32)
        return carry, (row, [y for y in leaves if not is_packed(y)])

    carry, (rows, others) = jax.lax.scan(packing_step, carry, xs, length, unroll=unroll)
    types, structure = jax.tree.flatten(output_types[-1])
    columns = list(jax.lax.split(rows, [y.size for y in types if is_packed(y)], axis=1))
    leaves = [
        columns.pop(0).reshape(length, *y.shape).astype(y.dtype) if is_packed(y) else others.pop(0)
        for y in types
    ]
    return carry, jax.tree.unflatten(structure, leaves)
