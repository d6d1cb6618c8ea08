"""Environments in the style of gymnax 0.x, whose `step` has one `done` for both kinds of end."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxppo.envs.params import fields_of, override_params
from purejaxppo.types import PyTree

_LIMIT_NAMES = ("max_steps_in_episode", "max_timesteps")  # gymnax's and Craftax's
_TRUNCATION_NAMES = ("truncated", "truncation")


class FiveValueAdapter:
    """Only `step` differs. It never looks inside the environment, so wrappers keep their effect."""

    def __init__(self, env: Any) -> None:
        self.wrapped = env
        self.auto_reset = getattr(env, "auto_reset", True)
        self.reset, self.action_space = env.reset, env.action_space

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = info if isinstance(info, Mapping) else {}
        done = terminated = jnp.asarray(done, bool)
        flag = next((info[name] for name in _TRUNCATION_NAMES if name in info), None)
        limit = next((name for name in _LIMIT_NAMES if name in fields_of(params)), None)
        if limit is not None:
            # The same step with one more allowed shows how the episode would have gone on. The
            # compiler merges nearly all of the two, or drops this one if `info` says as much.
            later = override_params(params, {limit: fields_of(params)[limit] + 1})
            final_obs, _, _, still_done, _ = self.wrapped.step(key, state, action, later)
            terminated = done & jnp.asarray(still_done, bool)
            info = {"final_observation": final_obs, **info}
        elif flag is None:
            info = {"final_observation": obs}  # with no time limit, nothing reads it
        if flag is not None:
            terminated = jnp.asarray(info.get("terminated", done & (flag == 0)), bool)
        return obs, next_state, reward, terminated, done & ~terminated, info
