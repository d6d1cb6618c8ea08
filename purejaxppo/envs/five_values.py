"""Environments in the style of gymnax 0.x, whose `step` has one `done` for both kinds of end."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import time_limits, with_one_more_step
from purejaxppo.envs.suites.shared import layers_of

# An attribute that holds the same wrappers over a core that neither truncates nor restarts.
UNLIMITED = "_without_time_limit"
_TRUNCATION_NAMES = ("truncated", "truncation")


class FiveValueAdapter:
    """Only `step` differs. It never looks inside the environment, so wrappers keep their effect."""

    hides_final_obs = True  # at a termination, where the trainer itself doesn't need it

    def __init__(self, env: Any) -> None:
        self.wrapped = env
        self.auto_reset = getattr(env, "auto_reset", not _is_craftax_without_reset(env))
        self._unlimited = getattr(env, "__dict__", {}).get(UNLIMITED)
        self.reset, self.action_space = env.reset, env.action_space

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = info if isinstance(info, Mapping) else {}
        done, told = jnp.asarray(done, bool), reported_termination(done, info)
        terminated, is_told = done if told is None else told, told is not None
        final_obs = info.get("final_observation") if self.auto_reset else obs
        if _shapes(final_obs) != _shapes(obs):  # a wrapper has changed one, and not the other
            final_obs = None

        if time_limits(params) or self._unlimited is not None:
            # The same step with one more allowed shows how the episode would have gone on, as
            # every wrapper sees it. The compiler merges nearly all of the two.
            env = self.wrapped if self._unlimited is None else self._unlimited
            later_obs, _, _, still_done, _ = env.step(
                key, state, action, with_one_more_step(params)
            )
            still_done = jnp.asarray(still_done, bool)
            if final_obs is None or not is_told:
                terminated = done & still_done
            at_the_end = later_obs if final_obs is None else final_obs
            final_obs = jax.tree.map(
                partial(jnp.where, still_done.reshape(())), at_the_end, later_obs
            )
        elif not is_told:
            final_obs = obs  # with no time limit, nothing reads it
        info = {name: value for name, value in info.items() if name != "final_observation"}
        info |= {} if final_obs is None else {"final_observation": final_obs}
        return obs, next_state, reward, terminated, done & ~terminated, info


def reported_termination(done: Any, info: Any) -> Array | None:
    """Return whether the task has ended, if `info` tells that apart from a time limit."""
    info = info if isinstance(info, Mapping) else {}
    if "terminated" in info:
        return jnp.asarray(info["terminated"], bool)
    flag = next((info[name] for name in _TRUNCATION_NAMES if name in info), None)
    return None if flag is None else jnp.asarray(done, bool) & (flag == 0)


def _shapes(obs: PyTree) -> list[Any]:
    return [(path, jnp.shape(x)) for path, x in jax.tree.leaves_with_path(obs)]


def _is_craftax_without_reset(env: Any) -> bool:
    kinds = (kind for layer in layers_of(env) for kind in type(layer).__mro__)
    return any(kind.__name__ == "EnvironmentNoAutoReset" for kind in kinds)
