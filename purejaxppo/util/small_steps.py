"""A scan for a CPU, whose steps are too small to repay XLA's cost for each operation.

XLA's CPU runtime schedules every fused operation by itself, and with a few environments that takes
longer than their arithmetic. An undocumented attribute makes it compile a call as one function
instead, on one thread. That fails for some operations, such as a matrix product or a scatter. So
only the end of a step is compiled in this way, from the last operation that isn't known to work.
In a rollout, that is all that follows the network.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import xla_metadata
from jax.extend import core

from purejaxppo.util.replicas import shardable

Step = Callable[[Any, Any], tuple[Any, Any]]  # `(carry, x) -> (carry, y)`, as for `lax.scan`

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
# The most numbers in any array of a step, for all agents together. With more, several threads may
# be faster, and XLA may hand a reduction to a library, which such a call can't reach.
MAX_SIZE = 2048
_MIN_OPERATIONS = 20  # with fewer, there is nothing to gain
IS_AVAILABLE = hasattr(xla_metadata, "xla_metadata_call2")  # it isn't in jax 0.10


def as_one_function(function: Callable[..., Any]) -> Any:
    """Have a CPU compile `function` whole, but not its backward pass, which may scatter."""
    if not IS_AVAILABLE:
        return function
    attributes = {"xla_cpu_small_call": True, "inlineable": False}
    return xla_metadata.xla_metadata_call2(function, attributes, ad_metadata="drop")


def small_scan(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Run `lax.scan`, with the end of each step as one compiled function if that is small."""
    program, shapes = jax.make_jaxpr(step, return_shape=True)(carry, _at(xs, 0))
    jaxpr, structure = program.jaxpr, jax.tree.structure(shapes)
    start = max((i + 1 for i, x in enumerate(jaxpr.eqns) if not _is_known(x)), default=0)
    first, last = _split(jaxpr, start)
    operations = list(_nested(last.eqns))
    results = [result for operation in operations for result in operation.outvars]
    size = max((x.aval.size for x in [*results, *jaxpr.outvars]), default=0)  # type: ignore[attr-defined]

    def run(jaxpr: core.Jaxpr, carry: Any, x: Any, *between: Array) -> list[Array]:
        arguments = *program.consts, *jax.tree.leaves((carry, x)), *between
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*arguments)

    def whole_step(carry: Any, x: Any) -> Any:
        return jax.tree.unflatten(structure, run(last, carry, x, *run(first, carry, x)))

    if not IS_AVAILABLE or len(operations) < _MIN_OPERATIONS or size > MAX_SIZE:
        return lax.scan(whole_step, carry, xs)

    # The call also reads `xs`, writes `ys` and counts, since each would be an operation too.
    def finish_step(carry: Any, ys: Any, index: Array, between: list[Array]) -> Any:
        carry, y = jax.tree.unflatten(structure, run(last, carry, _at(xs, index), *between))
        return carry, _put(ys, index, y), index + 1

    def joined_step(now: tuple[Any, Any, Array], _: None) -> Any:
        carry, _, index = now
        between = run(first, carry, _at(xs, index))
        agents = _count_agents(lax.stop_gradient(jax.tree.leaves(carry)[0]))
        # XLA sees that the condition is a constant, and keeps one branch.
        ways = as_one_function(finish_step), finish_step
        return lax.cond(size * agents <= MAX_SIZE, *ways, *now, between), None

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


def _nested(equations: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yield the equations, and those of every function that they call."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _nested(inner.eqns)


def _is_known(equation: core.JaxprEqn) -> bool:
    return all(x.primitive.name in KNOWN_TO_WORK for x in _nested([equation]))


@jax.custom_batching.custom_vmap
def _count_agents(array: Array) -> Array:
    """Return how many copies of `array` there are, under every `vmap` that is applied later."""
    return jnp.int32(1)


@_count_agents.def_vmap
def _count_batched_agents(size: int, _: Any, array: Array) -> tuple[Array, bool]:
    return size * _count_agents(array[0]), False
