"""The loops of an update. On a CPU each is JAX's own; on an accelerator it launches less."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.util.lookahead import split_step
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import shardable

Step = Callable[[Any, Any], tuple[Any, Any]]

_SHORT_UNROLL = 16
_BYTES_AHEAD = 512  # for each transition of the rollout, which is about what its activations take
_FEW_OPERATIONS = 1500  # a longer step would take much longer to compile twice
_FEW_NUMBERS = 32  # for each environment; a larger output isn't worth copying again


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
