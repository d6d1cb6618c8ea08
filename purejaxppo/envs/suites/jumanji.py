"""Jumanji."""

import math
import tempfile
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import specs
from matplotlib import pyplot
from PIL import Image

from purejaxppo.agent.distributions import ActionArray
from purejaxppo.agent.observations import MASK
from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.suites.shared import Timed, raw_key, refuse_wrappers


def names() -> list[str]:
    return sorted(jumanji.registered_environments())


def build(name: str, **kwargs: Any) -> Any:
    return jumanji.make(name, **kwargs)


class JumanjiAdapter(Environment):
    """A Jumanji environment as an `Environment`.

    An end with a discount of 0 is a termination. Jumanji ends most tasks that way at their time
    limit too, because it counts the limit as a part of the task.
    """

    auto_reset = False

    def __init__(self, env: Any) -> None:
        refuse_wrappers(env, "jumanji.make")
        if env.reward_spec.shape != ():
            raise ValueError(
                f"{type(env).__name__} gives a reward to each of several agents, and PPO trains "
                "one. Wrap it in jumanji.wrappers.MultiToSingleWrapper for their sum."
            )
        self._obs_space = _read_space(env.observation_spec)
        self._env, self._action_spec = env, env.action_spec
        self.name = type(env).__name__
        self.time_limit = getattr(env, "time_limit", None)

        mask = self._obs_space.get(MASK) if isinstance(self._obs_space, dict) else None
        self._sizes = _action_sizes(self._action_spec, mask)
        # A mask over combinations, such as rows by columns, needs one choice among them all.
        self._joint = mask is not None and len(self._sizes) > 1 and mask.shape == self._sizes
        spec = self._action_spec
        if self._sizes and (spec.shape or spec.minimum):
            start = tuple(np.broadcast_to(spec.minimum, spec.shape).ravel().tolist())
            joint_sizes = self._sizes if self._joint else ()
            self.action_array = ActionArray(spec.shape, spec.dtype.name, joint_sizes, start)

    def observation_space(self, params: None) -> PyTree:
        return self._obs_space

    def action_space(self, params: None) -> PyTree:
        spec = self._action_spec
        if not self._sizes:
            return Box(spec.minimum, spec.maximum, spec.shape, spec.dtype)
        if self._joint or spec.shape == ():
            return Discrete(math.prod(self._sizes))
        return tuple(map(Discrete, self._sizes))

    def reset(self, key: Array, params: None) -> tuple[PyTree, Timed]:
        inner, timestep = self._env.reset(raw_key(key))
        return _select(self._obs_space, timestep.observation), Timed(inner, jnp.int32(0))

    def step(self, key: Array, state: Timed, action: PyTree, params: None) -> PyTree:
        action = jnp.unravel_index(action, self._sizes) if self._joint else action
        spec = self._action_spec
        action = jnp.asarray(action).reshape(spec.shape) + (spec.minimum if self._sizes else 0)
        inner, timestep = self._env.step(state.inner, action.astype(spec.dtype))
        terminated = timestep.last() & (timestep.discount == 0)
        truncated = timestep.last() & ~terminated
        obs = _select(self._obs_space, timestep.observation)
        info = dict(timestep.extras or {})
        return obs, Timed(inner, state.time + 1), timestep.reward, terminated, truncated, info

    def render(self, state: Timed, params: None) -> Any:
        # Jumanji's viewers open a window, or return nothing, unless they make an animation.
        animation = self._env.animate([state.inner] * 2)  # some draw pairs of states
        with tempfile.TemporaryDirectory() as folder:
            animation.save(f"{folder}/frame.gif", writer="pillow", dpi=50)
            pyplot.close("all")
            return np.array(Image.open(f"{folder}/frame.gif").convert("RGB"))


adapt = JumanjiAdapter


def _read_space(spec: Any, name: str = "") -> PyTree:
    """Convert an observation spec to spaces. `name` is the spec's key in its parent."""
    if not isinstance(spec, specs.Array):
        return {name: _read_space(part, name) for name, part in spec._specs.items()}
    # A step count is a quantity, though some specs make it thousands of categories.
    if isinstance(spec, specs.DiscreteArray) and name != "step_count":
        return Discrete(spec.num_values)
    return Box(getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf), spec.shape)


def _select(space: PyTree, obs: Any) -> PyTree:
    """Convert an observation's named tuples and dataclasses to the dicts that `space` describes."""
    if not isinstance(space, dict):
        return obs
    return {
        name: _select(part, obs[name] if isinstance(obs, Mapping) else getattr(obs, name))
        for name, part in space.items()
    }


def _action_sizes(spec: Any, mask: Box | None) -> tuple[int, ...]:
    """Return the number of choices in each part of an action; empty if it is continuous."""
    if not jnp.issubdtype(spec.dtype, jnp.integer):
        return ()
    sizes = tuple(
        np.broadcast_to(np.subtract(spec.maximum, spec.minimum) + 1, spec.shape).ravel().tolist()
    )
    if mask is not None and mask.shape != sizes and mask.shape[:-1] == spec.shape:
        return (mask.shape[-1],) * len(sizes)  # MultiCVRP's spec allows one more than its mask
    return sizes
