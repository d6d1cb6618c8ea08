"""Environments in the style of gymnax 0.x, whose `step` has one `done` for both kinds of end."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import time_limits, with_one_more_step
from purejaxppo.envs.suites.shared import innermost, layers_of

NEVER_TRUNCATES = "_never_truncates"  # an attribute of an environment that is known not to
_TRUNCATION_NAMES = ("truncated", "truncation")


class FiveValueAdapter:
    """Only `step` differs. It never looks inside the environment, so wrappers keep their effect."""

    def __init__(self, env: Any) -> None:
        self.wrapped = env
        self.auto_reset = getattr(env, "auto_reset", not _is_craftax_without_reset(env))
        self._has_no_limit = getattr(innermost(env), NEVER_TRUNCATES, False)
        self.reset, self.action_space = env.reset, env.action_space

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        obs, next_state, reward, done, info = self.wrapped.step(key, state, action, params)
        info = info if isinstance(info, Mapping) else {}
        done = terminated = jnp.asarray(done, bool)
        flag = next((info[name] for name in _TRUNCATION_NAMES if name in info), None)
        if "terminated" in info:
            terminated = jnp.asarray(info["terminated"], bool)
        elif flag is not None:
            terminated = done & (flag == 0)
        is_told = flag is not None or "terminated" in info
        final_obs = info.get("final_observation") if self.auto_reset else obs
        if _shapes(final_obs) != _shapes(obs):  # a wrapper has changed one, and not the other
            final_obs = None

        if time_limits(params):
            # The same step with one more allowed shows how the episode would have gone on, as
            # every wrapper sees it. The compiler merges nearly all of the two.
            later = with_one_more_step(params)
            later_obs, _, _, still_done, _ = self.wrapped.step(key, state, action, later)
            still_done = jnp.asarray(still_done, bool)
            if final_obs is None or not is_told:
                terminated = done & still_done
            own = later_obs if final_obs is None else final_obs
            final_obs = jax.tree.map(partial(jnp.where, still_done.reshape(())), own, later_obs)
        elif not is_told or self._has_no_limit:
            final_obs = obs  # with no time limit, nothing reads it
        info = {} if final_obs is None else {"final_observation": final_obs}
        return obs, next_state, reward, terminated, done & ~terminated, info


def _shapes(obs: PyTree) -> list[Any]:
    return [(path, jnp.shape(x)) for path, x in jax.tree.leaves_with_path(obs)]


def _is_craftax_without_reset(env: Any) -> bool:
    kinds = (kind for layer in layers_of(env) for kind in type(layer).__mro__)
    return any(kind.__name__ == "EnvironmentNoAutoReset" for kind in kinds)
