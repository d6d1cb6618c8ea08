"""A scan for a CPU, whose steps are too small to repay XLA's cost for each operation.

XLA's CPU runtime schedules every fused operation by itself, and with a few environments that takes
longer than their arithmetic. So the end of a step, from the last operation that `small_calls.py`
can't take, is compiled as one function. In a rollout, that is all that follows the network.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from purejaxppo.util.replicas import shardable
from purejaxppo.util.small_calls import (
    IS_AVAILABLE,
    KNOWN_TO_WORK,
    MAX_SIZE,
    as_one_function,
    fits,
    nested,
)

Step = Callable[[Any, Any], tuple[Any, Any]]  # `(carry, x) -> (carry, y)`, as for `lax.scan`

_MIN_OPERATIONS = 20  # with fewer, there is nothing to gain


def small_scan(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Run `lax.scan`, with the end of each step as one compiled function if that is small."""
    program, shapes = jax.make_jaxpr(step, return_shape=True)(carry, _at(xs, 0))
    jaxpr, structure = program.jaxpr, jax.tree.structure(shapes)
    start = max((i + 1 for i, x in enumerate(jaxpr.eqns) if not _is_known(x)), default=0)
    first, last = _split(jaxpr, start)
    operations = list(nested(last.eqns))
    is_small = all(fits(x, MAX_SIZE) for x in operations)

    def run(jaxpr: core.Jaxpr, carry: Any, x: Any, *between: Array) -> list[Array]:
        arguments = *program.consts, *jax.tree.leaves((carry, x)), *between
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*arguments)

    def whole_step(carry: Any, x: Any) -> Any:
        return jax.tree.unflatten(structure, run(last, carry, x, *run(first, carry, x)))

    if not IS_AVAILABLE or len(operations) < _MIN_OPERATIONS or not is_small:
        return lax.scan(whole_step, carry, xs)

    # The call also reads `xs`, writes `ys` and counts, since each would be an operation too.
    def finish_step(carry: Any, ys: Any, index: Array, between: list[Array]) -> Any:
        carry, y = jax.tree.unflatten(structure, run(last, carry, _at(xs, index), *between))
        return carry, _put(ys, index, y), index + 1

    def joined_step(now: tuple[Any, Any, Array], _: None) -> Any:
        carry, _, index = now
        between = run(first, carry, _at(xs, index))
        # With more numbers, over all the agents of a `vmap`, several threads may be faster.
        return as_one_function(finish_step, MAX_SIZE)(*now, between), None

    length = len(jax.tree.leaves(xs)[0])
    ys = jax.tree.map(lambda y: jnp.zeros_like(y, shape=(length, *y.shape)), shapes[1])
    # With two steps in an iteration, XLA needn't copy the carry. That leaves so few operations
    # that it runs them in order, on one thread.
    loop = partial(lax.scan, shardable(joined_step), length=length, unroll=2)
    (carry, ys, _), _ = shardable(loop)((carry, ys, jnp.int32(0)))
    return carry, ys


def _at(stacks: Any, index: Array | int) -> Any:
    read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: read(stack, index), stacks)


def _put(stacks: Any, index: Array, values: Any) -> Any:
    write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(lambda stack, value: write(stack, value, index), stacks, values)


def _split(jaxpr: core.Jaxpr, start: int) -> tuple[core.Jaxpr, core.Jaxpr]:
    """Cut `jaxpr` before an equation. The second part takes the first's arguments and results."""
    before, after = jaxpr.eqns[:start], jaxpr.eqns[start:]
    read = {id(x) for equation in after for x in equation.invars} | set(map(id, jaxpr.outvars))
    between = [x for equation in before for x in equation.outvars if id(x) in read]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info.with_unknown_names()
    return (
        core.Jaxpr([], inputs, between, before, jaxpr.effects, info),
        core.Jaxpr([], inputs + between, jaxpr.outvars, after, debug_info=info),
    )


def _is_known(equation: core.JaxprEqn) -> bool:
    return all(x.primitive.name in KNOWN_TO_WORK for x in nested([equation]))
