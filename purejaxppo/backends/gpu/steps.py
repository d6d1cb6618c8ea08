"""PPO's steps on the GPU kernel, if lowering finds a card and enough agents for it.

Before the kernel first runs on a card, it must agree with plain JAX on one synthetic update.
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

from purejaxppo.backends.agreement import synthetic_inputs
from purejaxppo.backends.arrays import METRICS, Inputs, Results
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.launch import Launch, TritonUpdate
from purejaxppo.backends.gpu.plan import make_plan
from purejaxppo.backends.primitive import Apply, chosen_at_lowering, is_shared

PLATFORM = "cuda"
# The cost model of `is_worthwhile`, which `docs/gpu.md` derives.
_ROWS_IN_LAUNCH_TIME = 256  # samples that the kernel handles in the time of XLA's launches
_AGENTS_TO_BREAK_EVEN = 64  # agents whose memory traffic in XLA takes the kernel's time for one
_COPIES = 256  # of one agent in the check: enough to fill the card, so that a race can show
# The relative errors that the check allows. TF32 causes about 0.1%, but it can also flip a relu.
TOLERANCES = {"tanh": 0.02, "relu": 0.1}

_log = logging.getLogger(__name__)


def take_steps(loss: Callable[..., Any], clip_value: bool, inputs: Inputs) -> Results:
    """Take all of an update's gradient steps, in the kernel if lowering finds that it can run.

    Args:
        loss: `PPO.loss`, for wherever the kernel doesn't run.
        clip_value: Whether the value loss is clipped.
        inputs: One agent's arrays. Agents under `vmap` share one launch.
    """
    network: Any = inputs.policy.network
    precision = jax.config.jax_default_matmul_precision
    update = TritonUpdate(make_plan(network, inputs.params, clip_value, precision), loss, precision)
    results: Results = chosen_at_lowering(
        update.plain, partial(_fused, update), update.plain, inputs
    )
    return results


def is_worthwhile(agents: int, size: int) -> bool:
    """Estimate whether one program for each agent beats XLA, on minibatches of this `size`."""
    return size * (1 - agents / _AGENTS_TO_BREAK_EVEN) <= _ROWS_IN_LAUNCH_TIME


@cache
def say_why_not(reason: str) -> None:
    """Warn that the kernel doesn't run, once for each reason."""
    _log.warning("kernel='fused' runs on plain JAX here, because %s.", reason)


def _fused(update: TritonUpdate, module: Any, apply: Apply) -> Results | None:
    """At lowering, return the kernel's results, or None to keep plain JAX."""
    if [*module.platforms] != [PLATFORM]:
        return None
    inputs = apply(lambda inputs: inputs)  # this puts the axes of `vmap` in front of every array
    *axes, _, size = inputs.minibatches.shape
    agents, reason = math.prod(axes), launch.why_unavailable()
    if is_shared(module):
        reason = "jit can't share a kernel among devices, though shard_map can"
    elif not (agents and is_worthwhile(agents, size)):
        reason = f"{agents} agent(s) with minibatches of {size:,} would leave the card idle"
    if reason:
        say_why_not(reason)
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
def check_on_card(
    update: TritonUpdate, structure: Any, shapes: Any, agents: int, card: Any
) -> None:
    """Run the kernel and plain JAX on the card, and raise `ValueError` if they differ.

    The check has the run's shapes, so it tests the same compiled kernel that the run will use.
    """
    like = structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def measure() -> dict[str, float]:
        with jax.default_device(card):
            return differences(update, launch.launch, like, min(agents, _COPIES))

    # JAX's contexts are thread-local, so a new thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(measure).result()
    tolerance = TOLERANCES[update.plan.activation]
    if faults := [f"{name} by {x:.0%}" for name, x in found.items() if not x <= tolerance]:
        raise ValueError(
            f"kernel='fused' can't be used, because on this {card.device_kind} the GPU kernel "
            f"differs from plain JAX: {', '.join(faults)}. Set kernel='xla'."
        )


def differences(
    update: TritonUpdate, launch: Launch, like: Inputs, copies: int
) -> dict[str, float]:
    """Return the kernel's relative error against plain JAX, for each result by name."""
    inputs = synthetic_inputs(like)
    expected = jax.jit(replace(update, precision="highest").plain)(inputs)
    many = jax.tree.map(lambda x: jnp.broadcast_to(x, (copies, *x.shape)), inputs)
    results = jax.device_get(jax.jit(partial(update.fused, launch))(many))
    first = jax.tree.map(lambda x: x[0], results)
    wanted, found = _changes(inputs, expected), _changes(inputs, first)
    errors = {
        name: float(np.linalg.norm(found[name] - x) / (np.linalg.norm(x) + 1e-9))
        for name, x in wanted.items()
    }
    # Every program does the same sums in the same order, so only a race can make them differ.
    alike = all(np.array_equal(x[1:], x[:-1], equal_nan=True) for x in jax.tree.leaves(results))
    return errors | {"copies of one agent": 0.0 if alike else 1.0}


def _changes(before: Inputs, after: Results) -> dict[str, np.ndarray]:
    """Return what an update changed and measured, under the names that the error uses."""
    moved = jax.tree.map(np.subtract, after.params, before.params)
    return {
        **{f"the {part} layers": np.asarray(ravel_pytree(x)[0]) for part, x in moved.items()},
        "Adam's mean": np.asarray(after.opt_state.mean),
        "Adam's mean square": np.subtract(
            after.opt_state.mean_square, before.opt_state.mean_square
        ),
        **dict(zip((*METRICS, "taken", "skipped"), np.transpose(after.rows), strict=True)),
    }
