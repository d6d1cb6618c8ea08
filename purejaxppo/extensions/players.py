"""The extensions behind `opponents="past_selves"` and `teams`, on the public contract."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.config import PastSelves
from purejaxppo.core.normalize import initial_moments, mean_or, reward_scale, update_moments
from purejaxppo.extensions.update import Update
from purejaxppo.loop.players import Players
from purejaxppo.util.loops import short_scan


class Snapshots:
    """Keep the pool of past selves: a `Policy` whose arrays have a first axis for its members."""

    def __init__(self, settings: PastSelves) -> None:
        self._size, self._every = settings.size, settings.every

    def init(self, update: Update) -> dict[str, Any]:
        return {"state": jax.tree.map(lambda x: jax.lax.broadcast(x, [self._size]), update.policy)}

    def after_update(self, update: Update) -> dict[str, Any]:
        taken, since = jnp.divmod(update.index + 1, self._every)
        slot = taken % self._size

        def with_snapshot(pool: Array, now: Array) -> Array:
            return pool.at[slot].set(jnp.where(since == 0, now, pool[slot]))

        return {"state": jax.tree.map(with_snapshot, update.state, update.policy)}


class TeamReturns:
    """Report each team's mean return over finished episodes, as `episode_return` is reported."""

    def __init__(self, players: Players) -> None:
        self._learners = players.learners

    def init(self, update: Update) -> dict[str, Any]:
        unknown = dict.fromkeys(self._learners, jnp.float32(jnp.nan))
        return {"state": unknown, "per_env": jnp.zeros(update.num_envs, jnp.float32)}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        under_way, returns = _running_returns(update, 1.0)
        counts = update.completed & jnp.isfinite(returns)
        means = {
            team: mean_or(update.state[team], returns, counts & np.resize(rows, update.num_envs))
            for team, rows in self._learners.items()
        }
        metrics = {f"episode_return/{team}": mean for team, mean in means.items()}
        return {"state": means, "per_env": under_way, "metrics": metrics}


class TeamScales:
    """Do `normalize_reward` for each team, as one's rewards may be far smaller than another's."""

    def __init__(self, players: Players) -> None:
        self._members = players.members
        self._agents = sum(map(len, players.members.values()))

    def init(self, update: Update) -> dict[str, Any]:
        moments = dict.fromkeys(self._members, initial_moments(jnp.float32(0)))
        return {"state": moments, "per_env": jnp.zeros(update.num_envs, jnp.float32)}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        under_way, returns = _running_returns(update, update.hparams["gamma"])
        moments, rewards = {}, update.reward
        for team, members in self._members.items():
            is_member = np.isin(np.arange(update.num_envs) % self._agents, members)
            moments[team] = update_moments(update.state[team], returns[:, is_member])
            rewards = jnp.where(is_member, rewards / reward_scale(moments[team]), rewards)
        return {"state": moments, "per_env": under_way, "reward": rewards}


def _running_returns(update: Update, gamma: Array | float) -> tuple[Array, Array]:
    """Continue the totals in `per_env`. Return them after the rollout, and at each of its steps."""

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, ended = now
        total = gamma * total + reward
        return jnp.where(ended, 0, total), total

    under_way, totals = short_scan(step, update.per_env, (update.reward, update.ended))
    return under_way, totals
