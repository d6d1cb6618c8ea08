"""Adapters for objects that follow the gymnax 1.x interface: gymnax's own, and users'."""

import inspect
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs import suites
from purejaxppo.envs.check import FINAL_OBS, call
from purejaxppo.envs.params import step_limit, with_one_more_step
from purejaxppo.envs.protocol import Wrapper
from purejaxppo.envs.wrappers import layers_of, package_of, packages_of, with_later_limits


def adapt(env: Any, unlimited: Any = None) -> "NativeAdapter":
    """Return the adapter for an environment whose `step` returns six values."""
    adapter = NativeAdapter(env)
    *wrappers, core = layers_of(env)
    has_custom_wrapper = any(package_of(type(wrapper)) != "gymnax" for wrapper in wrappers)
    if has_custom_wrapper and "gymnax" in packages_of(core) and adapter.auto_reset:
        return FinalObsAdapter(env, unlimited)
    return adapter


class NativeAdapter(Wrapper):
    """An object as an `Environment`. This is the one place that reads its optional members.

    Args:
        env: The object.
        unlimited: A copy of it that neither truncates nor resets, if `old_gymnax.py` has made one.
    """

    def __init__(self, env: Any, unlimited: Any = None) -> None:
        self.wrapped, self._unlimited = env, unlimited
        self.name = type(env).__name__
        self.traits = suites.traits_of(env)
        self.auto_reset = bool(getattr(env, "auto_reset", True))
        self.time_limit = getattr(env, "time_limit", None)
        if callable(getattr(env, "render", None)):
            self.render = env.render
        if package_of(type(env)) == "gymnax":
            from purejaxppo.envs.suites import gymnax

            self.name = getattr(env, "name", self.name)
            self.draw, self.frames_per_second = gymnax.drawer(env, self.name)

    @cached_property
    def default_params(self) -> PyTree:
        params = getattr(self.wrapped, "default_params", None)
        if inspect.isroutine(params):  # its author left out @property
            return call(self.name, "default_params()", params)
        return params

    def _step_with_later_limit(
        self, key: Array, state: PyTree, action: PyTree, params: PyTree
    ) -> PyTree | None:
        """Repeat a step with the time limit one higher. Return None if there is no time limit.

        An end that then vanishes was a truncation. And as no reset follows, the observation is the
        final one, after every wrapper has changed it. XLA merges nearly all of the two steps.
        """
        field = self.traits.limit_field
        if self._longer is self.wrapped and step_limit(params, field) is None:
            return None
        return self._longer.step(key, state, action, with_one_more_step(params, field))

    @cached_property
    def _longer(self) -> Any:
        return with_later_limits(self.wrapped) if self._unlimited is None else self._unlimited


class FinalObsAdapter(NativeAdapter):
    """A user's wrappers over a gymnax environment.

    A wrapper often changes `obs` and forgets `info["final_observation"]`, from which a truncation
    bootstraps. This adapter gets the final observation through the wrappers instead.
    """

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        result = self.wrapped.step(key, state, action, params)
        *outcome, info = result
        if len(result) != 6 or not isinstance(info, Mapping) or FINAL_OBS not in info:
            return result  # `check.py` will say what is wrong with it
        later = self._step_with_later_limit(key, state, action, params)
        if later is None:
            return result
        later_obs, _, _, terminated, truncated, later_info = later
        final_obs = later_obs
        if have_same_shapes(info[FINAL_OBS], later_obs):
            # While an episode goes on, gymnax's `obs` and final observation are equal. If they
            # still are after the wrappers, then the wrappers keep the final one up to date.
            later_final = later_info.get(FINAL_OBS, info[FINAL_OBS])
            are_equal = jax.tree.map(jnp.array_equal, later_obs, later_final)
            is_up_to_date = jnp.array(jax.tree.leaves(are_equal)).all()
            still_ends = jnp.logical_or(terminated, truncated).reshape(())
            choose = partial(jnp.where, is_up_to_date | still_ends)
            final_obs = jax.tree.map(choose, info[FINAL_OBS], later_obs)
        return *outcome, {**info, FINAL_OBS: final_obs}


def have_same_shapes(first: PyTree, second: PyTree) -> bool:
    """Say whether two pytrees have leaves of the same shapes, at the same paths."""

    def shapes(tree: PyTree) -> list[Any]:
        return [(path, jnp.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]

    return shapes(first) == shapes(second)
