"""Before the kernel first runs on a card, it must agree with plain JAX on one made-up update."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.update import Launch, Update
from purejaxppo.backends.samples import made_up
from purejaxppo.backends.update import METRICS, Inputs, Results

_COPIES = 256  # enough to keep every multiprocessor busy, so that a race can show
# TF32 moves a result by about 0.1%, but it can also switch a relu on or off.
TOLERANCES = {"tanh": 0.02, "relu": 0.1}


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
