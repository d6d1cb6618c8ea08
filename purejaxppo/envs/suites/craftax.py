"""Craftax."""

from functools import cache
from importlib import import_module
from typing import Any

import jax
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentNoAutoReset
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Traits, Wrapper
from purejaxppo.envs.wrappers import innermost, is_stock


def names() -> list[str]:
    return [
        f"{game}-{view}-v1"
        for game in ("Craftax", "Craftax-Classic")
        for view in ("Symbolic", "Pixels")
    ]


def build(name: str, **kwargs: Any) -> Any:
    env = make_craftax_env_from_name(name, auto_reset=False)
    return type(env)(**kwargs) if kwargs else env


def traits(env: Any) -> Traits:
    return Traits(
        limit_field="max_timesteps",
        auto_reset=not isinstance(env, EnvironmentNoAutoReset),
        # A reset builds a world. Craftax-Classic's are small enough to build at every step.
        has_costly_reset=type(env).__module__.startswith("craftax.craftax."),
    )


class CraftaxAdapter(Wrapper):
    """Calls Craftax's `step_env`, which doesn't reset, and tells a death from the time limit."""

    auto_reset = False

    def __init__(self, env: Any) -> None:
        self.wrapped, self.name = env, type(env).__name__
        self.default_params, self.traits = env.default_params, traits(innermost(env))
        if self.traits.has_costly_reset and is_stock(env, "craftax"):
            self.traits = self.traits._replace(pool="drawn")
        self._step_env = jax.jit(env.step_env)  # it takes seconds to trace, and `jit` caches that

    def step(self, key: Array, state: PyTree, action: Array, params: Any) -> PyTree:
        obs, state, reward, done, info = self._step_env(key, state, action, params)
        # `done` includes the time limit, so ask whether a later limit would end the episode too.
        ended_anyway = self.wrapped.is_terminal(
            state, params.replace(max_timesteps=state.timestep + 1)
        )
        truncated = done & (state.timestep >= params.max_timesteps) & ~ended_anyway
        return obs, state, reward, done & ~truncated, truncated, info

    def render(self, state: PyTree, params: Any) -> Array:
        package = type(self.wrapped).__module__.partition(".envs.")[0]
        pixels: Array = _renderer(package)(state)
        return pixels / 255


@cache
def _renderer(package: str) -> Any:
    size = import_module(f"{package}.constants").BLOCK_PIXEL_SIZE_IMG
    return jax.jit(import_module(f"{package}.renderer").make_craftax_pixel_renderer(size))


adapt = CraftaxAdapter
