"""The adapter for Brax and MuJoCo Playground.

The two have the same `State`, take actions from -1 to 1, and have no time limit. Their training
wrappers add one, but also reset to one cached first state and lose the final observation. So this
adapter takes the bare environment, and counts the steps itself.
"""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box
from purejaxppo.envs.suites.shared import Timed, raw_key
from purejaxppo.envs.sums import with_fast_sums
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import full_precision


@struct.dataclass
class PhysicsParams:
    max_steps_in_episode: int


@struct.dataclass
class ModelParams(PhysicsParams):
    """Params that also replace fields of a Playground task's model, for domain randomisation."""

    model: dict[str, Array]


class PhysicsAdapter(Environment):
    """A Brax or Playground environment as an `Environment`.

    Args:
        env: The bare environment.
        episode_length: The time limit, in steps of `env`.
        action_repeat: The steps of `env` for each action.
        fast_sums: Whether to rewrite the sums of MuJoCo's solver, as `sums.py` explains.
    """

    auto_reset = False
    info_reduction = "sum"  # as in Brax's own reports, since most metrics are terms of the reward

    def __init__(
        self, env: Any, episode_length: int, action_repeat: int = 1, *, fast_sums: bool = False
    ) -> None:
        model = jax.tree.leaves([getattr(env, name, None) for name in ("sys", "mjx_model")])
        if not all(getattr(x, "is_fully_addressable", True) for x in model):
            raise ValueError(
                "MJX has put this environment's model on a device of process 0. On several hosts, "
                "give env as a name, or as a function that makes it."
            )
        self.env, self._action_repeat, self._fast_sums = env, action_repeat, fast_sums
        self.name = type(env).__name__
        self.default_params = PhysicsParams(math.ceil(episode_length / action_repeat))
        with full_precision():
            key = jax.random.key(0)
            self._obs = call(self.name, "reset", jax.eval_shape, self.reset, key, None)[0]

    def observation_space(self, params: PhysicsParams) -> PyTree:
        return jax.tree.map(lambda x: Box(-jnp.inf, jnp.inf, x.shape), self._obs)

    def action_space(self, params: PhysicsParams) -> Box:
        return Box(-1.0, 1.0, (self.env.action_size,))

    def reset(self, key: Array, params: PhysicsParams) -> tuple[PyTree, Timed]:
        inner = self._reset(raw_key(key), getattr(params, "model", {}))
        return _observe(inner), Timed(inner, jnp.int32(0))

    def step(self, key: Array, state: Timed, action: Array, params: PhysicsParams) -> PyTree:
        inner, reward, terminated = self._step(state.inner, action, getattr(params, "model", {}))
        time = state.time + 1
        truncated = time >= params.max_steps_in_episode
        info = {**inner.info, **inner.metrics}
        return _observe(inner), Timed(inner, time), reward, terminated, truncated, info

    # Physics takes seconds to trace, and `jit` caches the trace.
    @partial(jax.jit, static_argnums=0)
    def _reset(self, key_data: Array, model: dict[str, Array]) -> PyTree:
        return _strongly_typed(self._with_model(model).reset(key_data))

    @partial(jax.jit, static_argnums=0)
    def _step(self, inner: PyTree, action: Array, model: dict[str, Array]) -> PyTree:
        reward, step = jnp.float32(0), self._with_model(model).step
        if self._fast_sums:
            step = with_fast_sums(step)
        for _ in range(self._action_repeat):  # as in Brax's EpisodeWrapper, the last `done` counts
            inner = step(inner, action)
            reward += inner.reward
        return _strongly_typed(inner), reward, inner.done != 0

    def _with_model(self, fields: dict[str, Array]) -> Any:
        """Return the environment with these fields of its model replaced."""
        if not fields:
            return self.env
        env = copy.copy(self.env)
        env._mjx_model = env.mjx_model.tree_replace(fields)
        return env

    def draw(self, states: Sequence[Timed], params: PhysicsParams) -> Any:
        steps = [getattr(state.inner, "pipeline_state", state.inner) for state in states]
        try:
            with redirect_stdout(sys.stderr):
                return self.env.render(steps)
        except Exception as error:  # each way of getting OpenGL fails in its own way
            raise ValueError(
                f"MuJoCo can't draw here ({summarize(error)}). Without a screen, set MUJOCO_GL=egl "
                "on a GPU, or else apt install libosmesa6 and set MUJOCO_GL=osmesa."
            ) from error

    @cached_property
    def frames_per_second(self) -> float:  # type: ignore[override]
        return 1 / float(self.env.dt * self._action_repeat)


def models_on_this_host() -> AbstractContextManager[Any]:
    """Return a context in which MJX puts models on a local device, and not on process 0's."""
    if jax.process_index() > 0:
        with suppress(ImportError):
            from unittest.mock import patch

            from mujoco import mjx

            put_model = partial(mjx.put_model, device=jax.local_devices()[0])
            return patch.object(mjx, "put_model", put_model)
    return nullcontext()


def _observe(inner: PyTree) -> PyTree:
    """Return the observation, with `"privileged_state"` renamed to our key for the critic."""
    if not isinstance(inner.obs, Mapping):
        return inner.obs
    return {PRIVILEGED if key == "privileged_state" else key: x for key, x in inner.obs.items()}


def _strongly_typed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)
