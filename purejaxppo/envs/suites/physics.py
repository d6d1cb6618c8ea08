"""What Brax and MuJoCo Playground share: one `State`, actions from -1 to 1, and no time limit.

Their own wrappers for training reset to one cached first state and lose the final observation, so
the bare environment is used.
"""

from collections.abc import Mapping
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
from purejaxppo.util.platforms import full_precision


@struct.dataclass
class PhysicsParams:
    max_steps_in_episode: int


class PhysicsAdapter:
    auto_reset = False
    info_reduction = "sum"  # as in Brax's own reports, since most metrics are terms of the reward

    def __init__(self, env: Any, episode_length: int, action_repeat: int = 1) -> None:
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
        inner = self._reset(raw_key(key))
        return _observe(inner), Timed(inner, jnp.int32(0))

    def step(self, key: Array, state: Timed, action: Array, params: PhysicsParams) -> PyTree:
        inner, reward, terminated = self._step(state.inner, action)
        time = state.time + 1
        truncated = time >= params.max_steps_in_episode
        info = {**inner.info, **inner.metrics}
        return _observe(inner), Timed(inner, time), reward, terminated, truncated, info

    # Physics takes seconds to trace, and `jit` remembers the trace.
    @partial(jax.jit, static_argnums=0)
    def _reset(self, key_data: Array) -> PyTree:
        return _strongly_typed(self._env.reset(key_data))

    @partial(jax.jit, static_argnums=0)
    def _step(self, inner: PyTree, action: Array) -> tuple[PyTree, Array, Array]:
        reward, terminated = jnp.float32(0), jnp.array(False)
        for _ in range(self._action_repeat):
            inner = self._env.step(inner, action)
            reward += jnp.where(terminated, 0, inner.reward)
            terminated |= inner.done != 0
        return _strongly_typed(inner), reward, terminated


def _observe(inner: PyTree) -> PyTree:
    if not isinstance(inner.obs, Mapping):
        return inner.obs
    return {PRIVILEGED if key == "privileged_state" else key: x for key, x in inner.obs.items()}


def _strongly_typed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)
