"""What Brax and MuJoCo Playground share: one `State`, actions from -1 to 1, and no time limit.

Their own wrappers for training reset to one cached first state and lose the final observation, so
the bare environment is used.
"""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.spaces import Box
from purejaxppo.envs.suites.shared import Timed, raw_key
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import full_precision


@struct.dataclass
class PhysicsParams:
    max_steps_in_episode: int


@struct.dataclass
class ModelParams(PhysicsParams):
    """These also have fields of Playground's model, as a randomiser has drawn them."""

    model: dict[str, Array]


class PhysicsAdapter:
    auto_reset = False
    info_reduction = "sum"  # as in Brax's own reports, since most metrics are terms of the reward

    def __init__(self, env: Any, episode_length: int, action_repeat: int = 1) -> None:
        model = jax.tree.leaves([getattr(env, name, None) for name in ("sys", "mjx_model")])
        if not all(getattr(x, "is_fully_addressable", True) for x in model):
            raise ValueError(
                "MJX has put this environment's model on a device of process 0. On several hosts, "
                "give env as a name, or as a function that makes it."
            )
        self._env, self._action_repeat = env, action_repeat
        self.name = type(env).__name__
        self.default_params = PhysicsParams(-(-episode_length // action_repeat))
        with full_precision():
            key = jax.random.key(0)
            self._obs = call(env, "reset", jax.eval_shape, self.reset, key, None)[0]

    def observation_space(self, params: PhysicsParams) -> PyTree:
        return jax.tree.map(lambda x: Box(-jnp.inf, jnp.inf, x.shape), self._obs)

    def action_space(self, params: PhysicsParams) -> Box:
        return Box(-1.0, 1.0, (self._env.action_size,))

    def reset(self, key: Array, params: PhysicsParams) -> tuple[PyTree, Timed]:
        inner = self._reset(raw_key(key), getattr(params, "model", {}))
        return _observe(inner), Timed(inner, jnp.int32(0))

    def step(self, key: Array, state: Timed, action: Array, params: PhysicsParams) -> PyTree:
        inner, reward, terminated = self._step(state.inner, action, getattr(params, "model", {}))
        time = state.time + 1
        truncated = time >= params.max_steps_in_episode
        info = {**inner.info, **inner.metrics}
        return _observe(inner), Timed(inner, time), reward, terminated, truncated, info

    # Physics takes seconds to trace, and `jit` remembers the trace.
    @partial(jax.jit, static_argnums=0)
    def _reset(self, key_data: Array, model: dict[str, Array]) -> PyTree:
        return _strongly_typed(self._with_model(model).reset(key_data))

    @partial(jax.jit, static_argnums=0)
    def _step(self, inner: PyTree, action: Array, model: dict[str, Array]) -> PyTree:
        reward = jnp.float32(0)
        for _ in range(self._action_repeat):  # as in Brax's EpisodeWrapper, the last `done` counts
            inner = self._with_model(model).step(inner, action)
            reward += inner.reward
        return _strongly_typed(inner), reward, inner.done != 0

    def _with_model(self, fields: dict[str, Array]) -> Any:
        if not fields:
            return self._env
        env = copy.copy(self._env)
        env._mjx_model = env.mjx_model.tree_replace(fields)
        return env

    def draw(self, states: list[Timed]) -> Any:
        steps = [getattr(state.inner, "pipeline_state", state.inner) for state in states]
        try:
            return self._env.render(steps)
        except Exception as error:  # each way of getting OpenGL fails in its own way
            raise ValueError(
                f"MuJoCo can't draw here ({summarize(error)}). Without a screen, set MUJOCO_GL=egl "
                "on a GPU, or else apt install libosmesa6 and set MUJOCO_GL=osmesa."
            ) from error

    @property
    def frames_per_second(self) -> float:
        return 1 / float(self._env.dt * self._action_repeat)


def models_on_this_host() -> AbstractContextManager[Any]:
    """Make MJX put new models on a device of this process. Its default belongs to process 0."""
    if jax.process_index() > 0:
        with suppress(ImportError):
            from unittest.mock import patch

            from mujoco import mjx

            put_model = partial(mjx.put_model, device=jax.local_devices()[0])
            return patch.object(mjx, "put_model", put_model)
    return nullcontext()


def _observe(inner: PyTree) -> PyTree:
    if not isinstance(inner.obs, Mapping):
        return inner.obs
    return {PRIVILEGED if key == "privileged_state" else key: x for key, x in inner.obs.items()}


def _strongly_typed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)
