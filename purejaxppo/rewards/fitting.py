"""What cloning and reward models share: statistics of the data, and a loop of gradient steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.observations import Observations
from purejaxppo.config import checks
from purejaxppo.core.normalize import finite_moments, for_observations, initial_moments
from purejaxppo.core.types import ObsMoments, Params, PyTree
from purejaxppo.loop.validation import static
from purejaxppo.util import replicas


def moments_of(observations: Observations, obs: PyTree, real: Array) -> ObsMoments:
    """Measure the `real` rows. What is privileged is left for training to measure."""
    moments = []
    flat = observations.flatten(obs, needs_privileged=False)
    for field, rows in zip(observations.fields, flat, strict=True):
        rows = jnp.where(real[..., None], rows, jnp.nan).reshape(-1, field.size)
        with replicas.along(None):  # every replica has all of this data
            known = finite_moments(rows)
        known = initial_moments(known.mean) if field.is_privileged else known
        moments.append(for_observations(known) if field.is_quantity else None)
    return tuple(moments)


def number(name: str, value: Any, check: checks.Check) -> Any:
    """Check a number, unless it is traced for a sweep."""
    return value if isinstance(value, jax.core.Tracer) else check(name, value)


def minimise(
    loss: Callable[[Params, Array], Array],
    params: Params,
    key: Array,
    steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
) -> tuple[Params, Array]:
    """Run AdamW, with a rate that falls to 0. `loss` draws its own minibatch with the key."""
    steps = checks.count("steps", static("steps", steps))
    learning_rate = number("learning_rate", learning_rate, checks.number(0))
    weight_decay = number("weight_decay", weight_decay, checks.number(0))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(lambda done: learning_rate * (1 - done / steps), weight_decay=weight_decay),
    )

    def step(now: tuple[Params, PyTree], key: Array) -> tuple[PyTree, Array]:
        value, grads = jax.value_and_grad(loss)(now[0], key)
        updates, opt_state = optimizer.update(grads, now[1], now[0])
        return (optax.apply_updates(now[0], updates), opt_state), value

    start = params, optimizer.init(params)
    (params, _), losses = jax.lax.scan(step, start, jax.random.split(key, steps))
    return params, losses
