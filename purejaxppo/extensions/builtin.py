"""The extensions behind `schedules`, `log_info` and `eval_every`, on the public contract."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import AdaptiveKL, Config, traced_checks, traced_values
from purejaxppo.config.extensions import adaptive_rate, info_entry, matching_entries
from purejaxppo.core.normalize import mean_or
from purejaxppo.core.types import TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.update import Update
from purejaxppo.loop.setup import with_policy
from purejaxppo.util.errors import blamed_on, summarize
from purejaxppo.util.loops import short_scan

_RATE_STEP = 1.5
_CHECKED_POINTS = 100


class Schedules:
    """Multiply each scheduled number by its factor, and report the result as a metric.

    An adaptive learning rate keeps its factor as the state, so `learning_rate` can still be swept.
    """

    def __init__(self, config: Config) -> None:
        self._updates, self._adapts = config.num_updates, bool(adaptive_rate(config.schedules))
        self._schedules = config.schedules or {}
        for name, schedule in self._schedules.items():
            if callable(schedule):
                _check(config, name, schedule)

    def init(self, update: Update) -> dict[str, Any]:
        return {"state": {"rate_factor": jnp.float32(1)}} if self._adapts else {}

    def before_update(self, update: Update) -> dict[str, Any]:
        hparams = {}
        for name, schedule in self._schedules.items():
            value = update.hparams[name]
            scaled = value * self._factor(schedule, update)
            # A limit that is infinite stays off, even at a factor of 0.
            if name != "learning_rate":
                scaled = jnp.where(jnp.isinf(value), value, scaled)
            hparams[name] = scaled
        return {"hparams": hparams}

    def after_update(self, update: Update) -> dict[str, Any]:
        used = update.scheduled_hparams
        # The update itself reports the learning rate.
        changes = {"metrics": {x: used[x] for x in self._schedules if x != "learning_rate"}}
        if self._adapts:
            changes["state"] = {"rate_factor": self._adapted_factor(update)}
        return changes

    def _adapted_factor(self, update: Update) -> Array:
        """Lower the learning rate at twice the desired KL, and raise it at half of it."""
        numbers = update.scheduled_hparams  # these may have schedules too
        desired, low, high = (
            numbers[f"{AdaptiveKL.part}.{x}"] for x in ("desired_kl", "min_rate", "max_rate")
        )
        kl, rate = update.metrics["approx_kl"], update.hparams["learning_rate"]
        # With one gradient step the KL is 0, which says nothing about the learning rate.
        is_low = (kl < desired / 2) & (kl > 1e-10)
        step = jnp.select([kl > 2 * desired, is_low], [1 / _RATE_STEP, _RATE_STEP], 1.0)
        factor = jnp.clip(update.state["rate_factor"] * step, low / rate, high / rate)
        return jnp.where(rate > 0, factor, 1)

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
    """Try a user's schedule at 100 points of the run, before anything compiles."""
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


class InfoMetrics:
    """Report entries of `info` as means over finished episodes, as `episode_return` is.

    The state holds the last means, and `per_env` the totals of each episode under way.
    """

    def __init__(self, config: Config, env: EnvSpec) -> None:
        self._entries = {}
        for pattern, how in map(info_entry, config.log_info):
            for entry in matching_entries(pattern, env.logged):
                self._entries[f"{entry}:{how}" if how else entry] = entry, how or env.info_reduction

    def init(self, update: Update) -> dict[str, Any]:
        zeros = jnp.zeros(update.num_envs, jnp.float32)
        return {
            "state": dict.fromkeys(self._entries, jnp.float32(jnp.nan)),
            "per_env": {"lengths": zeros, "totals": dict.fromkeys(self._entries, zeros)},
        }

    def after_rollout(self, update: Update) -> dict[str, Any]:
        def step(under_way: Any, now: tuple[dict[str, Array], Array]) -> tuple[Any, Any]:
            (info, ended), lengths = now, under_way["lengths"] + 1
            totals = {
                name: _with_step(how, under_way["totals"][name], info[entry], lengths)
                for name, (entry, how) in self._entries.items()
            }
            return {"lengths": jnp.where(ended, 0, lengths), "totals": totals}, totals

        under_way, totals = short_scan(step, update.per_env, (dict(update.info), update.ended))
        ended = update.completed
        means = {x: mean_or(update.state[x], y, ended & jnp.isfinite(y)) for x, y in totals.items()}
        metrics = {f"info/{name}": mean for name, mean in means.items()}
        return {"state": means, "per_env": under_way, "metrics": metrics}


def _with_step(how: str, total: Array, value: Array, length: Array) -> Array:
    """Reduce an episode's first `length` values, given the result for all but the last.

    A NaN means that the step has no such entry.
    """
    if how in ("sum", "mean"):
        value = jnp.where(jnp.isnan(value), 0, value)
    reduced = {
        "last": jnp.where(jnp.isnan(value), total, value),
        "sum": total + value,
        "mean": total + (value - total) / length,
        "max": jnp.fmax(total, value),
    }
    return jnp.where(length > 1, reduced[how], value)


class EvaluationState(NamedTuple):
    """Until there has been an evaluation, both returns are NaN and the best policy is the last."""

    last_return: Array
    best_return: Array
    best_policy: Policy


class Evaluation:
    """Evaluate every `eval_every` updates and after the last, and keep the best policy."""

    def __init__(self, config: Config) -> None:
        self._every, self._episodes = config.eval_every or 1, config.eval_episodes
        self._updates = config.num_updates

    def init(self, update: Update) -> dict[str, Any]:
        unknown = jnp.float32(jnp.nan)
        return {"state": EvaluationState(unknown, unknown, update.policy)}

    def after_update(self, update: Update) -> dict[str, Any]:
        last, best = update.state.last_return, update.state.best_return
        done = update.index + 1
        is_due = (done % self._every == 0) | (done == self._updates)
        score = update.evaluate(self._episodes, when=is_due).returns.mean()
        last, is_best = jnp.where(is_due, score, last), (score >= best) | jnp.isnan(best)
        best_policy = optax.tree.where(is_best, update.policy, update.state.best_policy)
        best = jnp.where(is_best, score, best)
        return {"state": EvaluationState(last, best, best_policy), "metrics": {"eval_return": last}}


def with_best_policy(state: TrainState) -> TrainState:
    """Put the policy with the best evaluation in the place of the last one."""
    if "evaluation" not in state.extensions.common:
        raise ValueError("There is no best policy, as this was trained without eval_every.")
    if "teams" in state.extensions.common:
        raise ValueError("With teams there is no best policy, as eval_return mixes their returns.")
    return with_policy(state, state.extensions.common["evaluation"].best_policy)
