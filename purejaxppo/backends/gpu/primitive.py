"""A JAX primitive for the update, so that the choice of the kernel can wait for lowering.

Only then are the platform and the number of agents known, since `vmap` comes after tracing.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.check import check_on_card
from purejaxppo.backends.gpu.plan import make_plan
from purejaxppo.backends.gpu.update import Update
from purejaxppo.backends.update import METRICS, Inputs, Results

# `docs/gpu.md` derives both.
_ROWS_IN_LAUNCH_TIME = 256  # one multiprocessor takes as long over them as XLA's launches take
_AGENTS_TO_BREAK_EVEN = 64  # XLA takes as long to move their rows as the kernel takes over one's

_log = logging.getLogger(__name__)
update_p = Primitive("ppo_update")
update_p.multiple_results = True


def take_steps(loss: Callable[..., Any], clip_value: bool, inputs: Inputs) -> Results:
    """The first two arguments are as in `PPOLoss`."""
    network: Any = inputs.policy.network
    precision = jax.config.jax_default_matmul_precision
    update = Update(make_plan(network, inputs.params, clip_value, precision), loss, precision)
    leaves, structure = jax.tree.flatten(inputs)
    flat = update_p.bind(*leaves, update=update, structure=structure)
    results: Results = jax.tree.unflatten(jax.tree.structure(Results(*inputs[:3])), flat)
    return results


def pays(agents: int, size: int) -> bool:
    """Say whether one program for each agent should beat XLA, on minibatches of this `size`."""
    return size * (1 - agents / _AGENTS_TO_BREAK_EVEN) <= _ROWS_IN_LAUNCH_TIME


@cache
def say_why_not(obstacle: str) -> None:
    _log.warning("kernel='fused' runs on plain JAX here, because %s.", obstacle)


def _plain(*leaves: Array, update: Update, structure: Any) -> list[Array]:
    inputs, function = structure.unflatten(leaves), update.plain
    for _ in inputs.minibatches.shape[:-2]:
        function = jax.vmap(function)
    return jax.tree.leaves(function(inputs))


def _fused(*leaves: Array, update: Update, structure: Any) -> list[Array]:
    axes = structure.unflatten(leaves).minibatches.shape[:-2]
    merged = [x.reshape(math.prod(axes), *x.shape[len(axes) :]) for x in leaves]
    results = update.fused(launch.launch, structure.unflatten(merged))
    return [x.reshape(*axes, *x.shape[1:]) for x in jax.tree.leaves(results)]


def lower_for_cuda(context: Any, *values: Any, update: Update, structure: Any) -> Any:
    inputs = structure.unflatten(context.avals_in)
    *axes, _, size = inputs.minibatches.shape
    agents, obstacle = math.prod(axes), launch.obstacle()
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        obstacle = "jit can't share a kernel among devices, though shard_map can"
    elif not (agents and pays(agents, size)):
        obstacle = f"{agents} agent(s) with minibatches of {size:,} would leave the card idle"
    if obstacle:
        say_why_not(obstacle)
    elif card := launch.card():
        shapes = tuple((x.shape[len(axes) :], x.dtype) for x in context.avals_in)
        check_on_card(update, structure, shapes, agents, card)
    rule = mlir.lower_fun(_plain if obstacle else _fused)
    return rule(context, *values, update=update, structure=structure)


def _shapes(*avals: Any, update: Update, structure: Any) -> list[Any]:
    params, adam, minibatches, *_ = structure.unflatten(avals)
    rows = minibatches.update(shape=(*minibatches.shape[:-1], len(METRICS) + 2), dtype="float32")
    return jax.tree.leaves(Results(params, adam, rows))


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], **settings: Any) -> Any:
    """Each `vmap` puts another axis of agents in front of every array."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    in_front = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, axes, strict=True)
    ]
    results = update_p.bind(*in_front, **settings)
    return results, [0] * len(results)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **settings: Any) -> Any:
    """The kernel has no derivative, so a meta-gradient goes through plain JAX."""
    plain: Callable[..., Any] = partial(_plain, **settings)
    return jax.jvp(plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


update_p.def_impl(_plain)
update_p.def_abstract_eval(_shapes)
batching.primitive_batchers[update_p] = _batch
ad.primitive_jvps[update_p] = _differentiate
mlir.register_lowering(update_p, mlir.lower_fun(_plain))
mlir.register_lowering(update_p, lower_for_cuda, platform="cuda")
