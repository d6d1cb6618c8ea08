"""`Config.schedules` and `anneal_lr`, as an extension."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.config import AdaptiveKL, Config, traced_checks, traced_values
from purejaxppo.config.schedules import adaptive_rate
from purejaxppo.extensions.update import Update
from purejaxppo.util.errors import blamed_on, summarize

_RATE_STEP = 1.5
_CHECKED_POINTS = 100


class Schedules:
    """Its state is the adaptive rate's factor, so that `learning_rate` stays a hyperparameter."""

    def __init__(self, config: Config) -> None:
        self._updates, self._adapts = config.num_updates, bool(adaptive_rate(config.schedules))
        self._schedules = {"learning_rate": "linear"} if config.anneal_lr else {}
        self._schedules |= config.schedules or {}
        for name, schedule in self._schedules.items():
            if callable(schedule):
                _check(config, name, schedule)

    def __bool__(self) -> bool:
        return bool(self._schedules)

    def init(self, update: Update) -> dict[str, Any]:
        return {"state": {"rate_factor": jnp.float32(1)}} if self._adapts else {}

    def before_update(self, update: Update) -> dict[str, Any]:
        hparams = {}
        for name, schedule in self._schedules.items():
            value = update.hparams[name]
            scaled = value * self._factor(schedule, update)
            # A limit that is infinite stays off, even at a factor of 0.
            is_rate = name == "learning_rate"
            hparams[name] = scaled if is_rate else jnp.where(jnp.isinf(value), value, scaled)
        return {"hparams": hparams}

    def after_update(self, update: Update) -> dict[str, Any]:
        if not self._adapts:
            return {}
        numbers = update._now.scheduled or update.hparams  # these may have schedules too
        desired, low, high = (
            numbers[f"{AdaptiveKL.part}.{x}"] for x in ("desired_kl", "min_rate", "max_rate")
        )
        kl, rate = update.metrics["approx_kl"], update.hparams["learning_rate"]
        # With one gradient step the KL is 0, which says nothing about the rate.
        is_low = (kl < desired / 2) & (kl > 1e-10)
        step = jnp.select([kl > 2 * desired, is_low], [1 / _RATE_STEP, _RATE_STEP], 1.0)
        factor = jnp.clip(update.state["rate_factor"] * step, low / rate, high / rate)
        return {"state": {"rate_factor": jnp.where(rate > 0, factor, 1)}}

    def _factor(self, schedule: Any, update: Update) -> Array:
        if callable(schedule):
            return jnp.asarray(schedule(update.progress), jnp.float32)
        if schedule == "linear":  # counted down in whole numbers, which is exact near the end
            left = jnp.maximum(self._updates - update.index, 0)
            return left.astype(jnp.float32) / self._updates
        if schedule == "cosine":
            return (1 + jnp.cos(jnp.pi * update.progress)) / 2
        factor: Array = update.state["rate_factor"]
        return factor


def _check(config: Config, name: str, schedule: Callable[[Array], Any]) -> None:
    contract = f"schedules[{name!r}] must map a traced progress, from 0 to 1, to one factor"
    updates = np.linspace(0, config.num_updates - 1, _CHECKED_POINTS).round()
    points = (updates / config.num_updates).astype(np.float32)
    try:
        with jax.ensure_compile_time_eval():
            factors = jax.vmap(lambda x: jnp.asarray(schedule(x), jnp.float32))(points)
    except Exception as error:
        raise ValueError(
            f"{contract}, but it raised {summarize(error)} Write it with jax.numpy, and with "
            "jnp.where in place of if."
        ) from error
    if factors.shape != points.shape:
        raise ValueError(f"{contract}, but it gave the shape {factors.shape[1:]}.")
    if isinstance(factors, jax.core.Tracer):  # it closes over a number that is being swept
        return
    for point, factor in zip(points, np.asarray(factors), strict=True):
        if not 0 <= factor < np.inf:
            raise ValueError(f"{contract} of 0 or more, but at {point:.3g} it gave {factor}.")
    if (value := traced_values(config)[name]) and (most := float(np.max(factors))) > 1:
        with blamed_on(f"With schedules[{name!r}] at its largest"):
            traced_checks(config)[name](name, value * most)
