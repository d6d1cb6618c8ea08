"""`Config.log_info`, as an extension."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxppo.config import Config
from purejaxppo.config.extensions import info_entry
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.update import Update
from purejaxppo.loop.episodes import mean_or
from purejaxppo.util.loops import short_scan


class InfoMetrics:
    """Each metric is a mean over the episodes that ended, and is held as `episode_return` is.

    The state is those means. For each environment it is the totals of the episode under way.
    """

    def __init__(self, config: Config, env: EnvSpec) -> None:
        usual = getattr(env.env, "info_reduction", "last")
        entries = {name: info_entry(name) for name in config.log_info}
        self._entries = {name: (entry, how or usual) for name, (entry, how) in entries.items()}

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
        ended = update._rollout.completed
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
