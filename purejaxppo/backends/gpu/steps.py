"""PPO's steps on the GPU kernel, if lowering finds a card and enough agents for it.

Before the kernel first runs on a card, it must agree with plain JAX on one made-up update.
"""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.backends.agreement import made_up
from purejaxppo.backends.arrays import METRICS, Inputs, Results
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.launch import Launch, Update
from purejaxppo.backends.gpu.plan import make_plan
from purejaxppo.backends.primitive import Apply, chosen_at_lowering, is_shared

PLATFORM = "cuda"
# `docs/gpu.md` derives both.
_ROWS_IN_LAUNCH_TIME = 256  # one multiprocessor takes as long over them as XLA's launches take
_AGENTS_TO_BREAK_EVEN = 64  # XLA takes as long to move their rows as the kernel takes over one's
_COPIES = 256  # enough to keep every multiprocessor busy, so that a race can show
# TF32 moves a result by about 0.1%, but it can also switch a relu on or off.
TOLERANCES = {"tanh": 0.02, "relu": 0.1}

_log = logging.getLogger(__name__)


def take_steps(loss: Callable[..., Any], clip_value: bool, inputs: Inputs) -> Results:
    """The first two arguments are as in `PPOLoss`."""
    network: Any = inputs.policy.network
    precision = jax.config.jax_default_matmul_precision
    update = Update(make_plan(network, inputs.params, clip_value, precision), loss, precision)
    results: Results = chosen_at_lowering(
        update.plain, partial(_fused, update), update.plain, inputs
    )
    return results


def pays(agents: int, size: int) -> bool:
    """Say whether one program for each agent should beat XLA, on minibatches of this `size`."""
    return size * (1 - agents / _AGENTS_TO_BREAK_EVEN) <= _ROWS_IN_LAUNCH_TIME


@cache
def say_why_not(obstacle: str) -> None:
    _log.warning("kernel='fused' runs on plain JAX here, because %s.", obstacle)


def _fused(update: Update, module: Any, apply: Apply) -> Results | None:
    if [*module.platforms] != [PLATFORM]:
        return None
    inputs = apply(lambda inputs: inputs)  # which puts the agents' axes in front of every array
    *axes, _, size = inputs.minibatches.shape
    agents, obstacle = math.prod(axes), launch.obstacle()
    if is_shared(module):
        obstacle = "jit can't share a kernel among devices, though shard_map can"
    elif not (agents and pays(agents, size)):
        obstacle = f"{agents} agent(s) with minibatches of {size:,} would leave the card idle"
    if obstacle:
        say_why_not(obstacle)
        return None
    merged = jax.tree.map(lambda x: x.reshape(agents, *x.shape[len(axes) :]), inputs)
    if card := launch.card():
        leaves, structure = jax.tree.flatten(merged)
        check_on_card(
            update, structure, tuple((x.shape[1:], x.dtype) for x in leaves), agents, card
        )
    return jax.tree.map(
        lambda x: x.reshape(*axes, *x.shape[1:]), update.fused(launch.launch, merged)
    )


@cache
def check_on_card(update: Update, structure: Any, shapes: Any, agents: int, card: Any) -> None:
    """Raise `ValueError` if they differ. With the run's shapes, it tries the run's binary."""
    like = structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def measure() -> dict[str, float]:
        with jax.default_device(card):
            return differences(update, launch.launch, like, min(agents, _COPIES))

    # A new thread has none of the caller's traces, meshes or debugging switches.
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(measure).result()
    tolerance = TOLERANCES[update.plan.activation]
    if faults := [f"{name} by {x:.0%}" for name, x in found.items() if not x <= tolerance]:
        raise ValueError(
            f"kernel='fused' can't be used, because on this {card.device_kind} the GPU kernel "
            f"differs from plain JAX: {', '.join(faults)}. Set kernel='xla'."
        )


def differences(update: Update, launch: Launch, like: Inputs, copies: int) -> dict[str, float]:
    """Return how far apart the two are in each result, as a share of its size in plain JAX."""
    inputs = made_up(like)
    expected = jax.jit(replace(update, precision="highest").plain)(inputs)
    many = jax.tree.map(lambda x: jnp.broadcast_to(x, (copies, *x.shape)), inputs)
    results = jax.device_get(jax.jit(partial(update.fused, launch))(many))
    first = jax.tree.map(lambda x: x[0], results)
    wanted, found = _changes(inputs, expected), _changes(inputs, first)
    shares = {
        name: float(np.linalg.norm(found[name] - x) / (np.linalg.norm(x) + 1e-9))
        for name, x in wanted.items()
    }
    # Every program does the same sums in the same order, so only a race can tell them apart.
    alike = all(np.array_equal(x[1:], x[:-1], equal_nan=True) for x in jax.tree.leaves(results))
    return shares | {"copies of one agent": 0.0 if alike else 1.0}


def _changes(before: Inputs, after: Results) -> dict[str, np.ndarray]:
    moved = jax.tree.map(np.subtract, after.params, before.params)
    return {
        **{f"the {part} layers": np.asarray(ravel_pytree(x)[0]) for part, x in moved.items()},
        "Adam's mean": np.asarray(after.adam.mean),
        "Adam's mean square": np.subtract(after.adam.mean_square, before.adam.mean_square),
        **dict(zip((*METRICS, "taken", "skipped"), np.transpose(after.rows), strict=True)),
    }
