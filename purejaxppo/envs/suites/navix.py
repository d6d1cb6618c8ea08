"""NAVIX."""

from typing import Any

import jax
import jax.numpy as jnp
import navix
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.suites.shared import raw_key, refuse_wrappers


def names() -> list[str]:
    return list(navix.registry())


def build(name: str, **kwargs: Any) -> Any:
    return navix.make(name, **kwargs)


class NavixAdapter(Environment):
    """A NAVIX environment as an `Environment`. Its state is NAVIX's whole timestep."""

    auto_reset = False

    def __init__(self, env: Any) -> None:
        refuse_wrappers(env, "navix.make")
        self._env, self.name, self.time_limit = env, type(env).__name__, env.max_steps

    def observation_space(self, params: None) -> Box:
        space = self._env.observation_space
        return Box(space.minimum, space.maximum, space.shape)

    def action_space(self, params: None) -> Discrete:
        return Discrete(int(self._env.action_space.maximum) + 1)

    def reset(self, key: Array, params: None) -> tuple[Array, PyTree]:
        timestep = self._env.reset(raw_key(key))
        return timestep.observation, timestep

    def step(self, key: Array, timestep: PyTree, action: Array, params: None) -> PyTree:
        # NAVIX resets on the step after an end, but `EnvSpec` has reset by then. A constant
        # `step_type` lets XLA drop that branch.
        timestep = self._env.step(timestep.replace(step_type=jnp.int32(0)), action)
        terminated, truncated = timestep.is_termination(), timestep.is_truncation()
        return timestep.observation, timestep, timestep.reward, terminated, truncated, {}

    def render(self, timestep: PyTree, params: None) -> Array:
        image: Array = jax.jit(navix.observations.rgb)(timestep.state)
        return image


adapt = NavixAdapter
