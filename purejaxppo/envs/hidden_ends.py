"""Adapters for a `step` that hides how its episode ended.

In the style of gymnax 0.x, one `done` stands for both kinds of end, and the final observation is
lost. And a wrapper often changes `obs` but not `info["final_observation"]`. For both, the step is
repeated with one more step allowed: an end that then vanishes was the time limit, and the
observation is the final one, as every wrapper sees it. The compiler merges nearly all of the two.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import GYMNAX_LIMIT, step_limit, with_one_more_step
from purejaxppo.envs.suites.shared import inner_name, traits_of

# An attribute that holds the same wrappers over a core that neither truncates nor restarts.
UNLIMITED = "_without_time_limit"
FINAL = "final_observation"


class _Adapter:
    """Only `step` differs. It never looks inside the environment, so wrappers keep their effect."""

    hides_final_obs = True  # at a termination, where the trainer itself doesn't need it

    def __init__(self, env: Any) -> None:
        self.wrapped, self._traits = env, traits_of(env)
        self.auto_reset = getattr(env, "auto_reset", self._traits.auto_reset)
        self.reset, self.action_space = env.reset, env.action_space
        self.observation_space = env.observation_space
        self.time_limit = getattr(env, "time_limit", None)
        self._longer = getattr(env, "__dict__", {}).get(UNLIMITED) or with_later_limits(env)

    def _one_step_longer(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> Any:
        """Repeat the step with a later time limit, or return None if there is no limit."""
        field = self._traits.limit_field
        if self._longer is self.wrapped and step_limit(params, field) is None:
            return None
        return self._longer.step(key, state, action, with_one_more_step(params, field))


class FiveValueAdapter(_Adapter):
    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = dict(info) if isinstance(info, Mapping) else {}
        done, told = jnp.asarray(done, bool), reported_termination(done, info)
        terminated, given = done if told is None else told, info.pop(FINAL, None)
        final_obs = given if self.auto_reset else obs
        if _shapes(final_obs) != _shapes(obs):  # a wrapper has changed one, and not the other
            final_obs = None

        if longer := self._one_step_longer(key, state, action, params):
            later_obs, still_done = longer[0], jnp.asarray(longer[3], bool)
            if final_obs is None or told is None:
                terminated = done & still_done
            at_the_end = later_obs if final_obs is None else final_obs
            final_obs = jax.tree.map(
                partial(jnp.where, still_done.reshape(())), at_the_end, later_obs
            )
        elif told is None:
            final_obs = obs  # with no time limit, nothing reads it
        info |= {} if final_obs is None else {FINAL: final_obs}
        return obs, next_state, reward, terminated, done & ~terminated, info


class WrapperAdapter(_Adapter):
    """A user's wrappers with six values, over a gymnax environment."""

    hides_final_obs = False

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        result = self.wrapped.step(key, state, action, params)
        *outcome, info = result
        if len(result) != 6 or not isinstance(info, Mapping) or FINAL not in info:
            return result  # for the check of the interface to name
        if not (longer := self._one_step_longer(key, state, action, params)):
            return result
        later_obs, _, _, terminated, truncated, later_info = longer
        final_obs = later_obs
        if _shapes(info[FINAL]) == _shapes(later_obs):
            # Where gymnax's episode goes on, the two are the same, unless a wrapper forgot one.
            are_same = jax.tree.map(jnp.array_equal, later_obs, later_info.get(FINAL, info[FINAL]))
            is_kept = jnp.array(jax.tree.leaves(are_same)).all()
            still_ends = jnp.logical_or(terminated, truncated).reshape(())
            final_obs = jax.tree.map(
                partial(jnp.where, is_kept | still_ends), info[FINAL], later_obs
            )
        return *outcome, {**info, FINAL: final_obs}


def reported_termination(done: Any, info: Any) -> Array | None:
    """Return whether the task has ended, if `info` tells that apart from a time limit."""
    info = info if isinstance(info, Mapping) else {}
    if "terminated" in info:
        return jnp.asarray(info["terminated"], bool)
    flag = info.get("truncated", info.get("truncation"))
    return None if flag is None else jnp.asarray(done, bool) & (flag == 0)


def declared_limits(env: Any) -> dict[str, int]:
    """Return the time limits that are attributes of the environment itself."""
    found = {x: inspect.getattr_static(env, x, None) for x in ("time_limit", GYMNAX_LIMIT)}
    return {name: limit for name, limit in found.items() if type(limit) is int}


def with_later_limits(env: Any) -> Any:
    """Copy `env` with each limit that it or a layer in it declares one step later, if any does."""
    changes: dict[str, Any] = {name: limit + 1 for name, limit in declared_limits(env).items()}
    if name := inner_name(env):
        inner = with_later_limits(vars(env)[name])
        changes |= {} if inner is vars(env)[name] else {name: inner}
    return copied(env, **changes) if changes and hasattr(env, "__dict__") else env


def copied(env: Any, /, **changes: Any) -> Any:
    """`copy.copy` never ends on a wrapper that forwards its attributes."""
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy


def _shapes(obs: PyTree) -> list[Any]:
    return [(path, jnp.shape(x)) for path, x in jax.tree.leaves_with_path(obs)]
