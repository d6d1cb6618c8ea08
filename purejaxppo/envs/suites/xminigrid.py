"""XLand-MiniGrid."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import xminigrid
from jax import Array
from xminigrid.envs.xland import XLandEnvParams, XLandMiniGrid

from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.protocol import Environment, Traits
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.suites.shared import raw_key, refuse_wrappers
from purejaxppo.envs.wrappers import innermost
from purejaxppo.util.errors import refuse_if_new


def names() -> list[str]:
    return list(xminigrid.registered_environments())


def build(name: str, **kwargs: Any) -> Any:
    return xminigrid.make(name, **kwargs)


def traits(env: Any) -> Traits:
    return Traits(limit_field="max_steps")


class XMinigridAdapter(Environment):
    """An XLand-MiniGrid environment as an `Environment`. Its state is the whole timestep."""

    auto_reset = False

    def __init__(self, env: Any) -> None:
        refuse_wrappers(env, "xminigrid.make")
        self._env, self.name = env, type(env).__name__
        self.traits = traits(env)

    @cached_property
    def default_params(self) -> PyTree:
        """The params for an object that came without the ones that `xminigrid.make` returns."""
        return call(self.name, "default_params()", self._env.default_params)

    def observation_space(self, params: Any) -> PyTree:
        if type(innermost(self._env)) is XLandMiniGrid and params.ruleset is XLandEnvParams.ruleset:
            refuse_if_new(
                "XLand has no goal without a ruleset, and never pays. Give it one: env_params="
                "{'ruleset': xminigrid.load_benchmark('trivial-21k').get_ruleset(0)}."
            )
        shapes = jax.eval_shape(self.reset, jax.random.key(0), params)[0]
        return jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape), shapes)

    def action_space(self, params: Any) -> Discrete:
        return Discrete(self._env.num_actions(params))

    def reset(self, key: Array, params: Any) -> tuple[PyTree, PyTree]:
        timestep = self._env.reset(params, raw_key(key))
        return timestep.observation, timestep

    def step(self, key: Array, timestep: PyTree, action: Array, params: Any) -> PyTree:
        timestep = self._env.step(params, timestep, action)
        terminated = timestep.last() & (timestep.discount == 0)
        truncated = timestep.last() & ~terminated
        return timestep.observation, timestep, timestep.reward, terminated, truncated, {}

    def render(self, timestep: PyTree, params: Any) -> Any:
        return self._env.render(params, timestep)


adapt = XMinigridAdapter
