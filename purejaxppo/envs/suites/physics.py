"""The adapter for Brax and MuJoCo Playground.

The two have the same `State`, take actions from -1 to 1, and have no time limit. Their training
wrappers add one, but also reset to one cached first state and lose the final observation. So this
adapter takes the bare environment, and counts the steps itself.
"""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from functools import cached_property, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.agent.observations import PRIVILEGED
from purejaxppo.core.types import PyTree
from purejaxppo.envs.check import call
from purejaxppo.envs.model_params import ModelFields, ModelParams
from purejaxppo.envs.params import GYMNAX_LIMIT, field_named
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box
from purejaxppo.envs.suites import models, warp
from purejaxppo.envs.suites.compiled import with_derived_fields
from purejaxppo.envs.suites.shared import Timed, raw_key
from purejaxppo.envs.sums import with_fast_sums
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import full_precision


class PhysicsAdapter(Environment):
    """A Brax or Playground environment as an `Environment`.

    Args:
        env: The bare environment.
        episode_length: The time limit, in steps of `env`.
        action_repeat: The steps of `env` for each action.
        fast_sums: Whether to rewrite the sums of MuJoCo's solver, as `sums.py` explains.
        on_warp: Whether the simulator is MuJoCo Warp.
    """

    auto_reset = False
    info_reduction = "sum"  # as in Brax's own reports, since most metrics are terms of the reward

    def __init__(
        self,
        env: Any,
        episode_length: int,
        action_repeat: int = 1,
        *,
        fast_sums: bool = False,
        on_warp: bool = False,
    ) -> None:
        self.model = models.model_of(env)
        if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(self.model)):
            raise ValueError(
                "MJX has put this environment's model on a device of process 0. On several hosts, "
                "give env as a name, or as a function that makes it."
            )
        self.env, self._action_repeat, self._fast_sums = env, action_repeat, fast_sums
        self.name, self._on_warp = type(env).__name__, on_warp
        limit = math.ceil(episode_length / action_repeat)
        self.default_params = ModelParams({GYMNAX_LIMIT: limit}, ModelFields(self.model))
        self._known_to_be_read = {GYMNAX_LIMIT}
        self._reset_env: Callable[..., Any] = lambda key, fields: self._with(fields).reset(key)
        self._step_env: Callable[..., Any] = lambda x, u, fields: self._with(fields).step(x, u)
        with full_precision():
            if on_warp:
                task = call(self.name, "reset", warp.OnWarp, self._reset_env, self._step_env)
                self._reset_env, self._step_env = task.reset, task.step
            first = partial(self.reset, params=self.default_params)
            self._obs = call(self.name, "reset", jax.eval_shape, first, jax.random.key(0))[0]

    def observation_space(self, params: ModelParams) -> PyTree:
        return jax.tree.map(lambda x: Box(-jnp.inf, jnp.inf, x.shape), self._obs)

    def action_space(self, params: ModelParams) -> Box:
        return Box(-1.0, 1.0, (self.env.action_size,))

    def reset(self, key: Array, params: ModelParams) -> tuple[PyTree, Timed]:
        inner = self._reset(raw_key(key), params.model_changes)
        return _observe(inner), Timed(inner, jnp.int32(0))

    def step(self, key: Array, state: Timed, action: Array, params: ModelParams) -> PyTree:
        inner, reward, terminated = self._step(state.inner, action, params.model_changes)
        time = state.time + 1
        truncated = time >= params.max_steps_in_episode
        info = {**inner.info, **inner.metrics}
        return _observe(inner), Timed(inner, time), reward, terminated, truncated, info

    # Physics takes seconds to trace, and `jit` caches the trace.
    @partial(jax.jit, static_argnums=0)
    def _reset(self, key_data: Array, fields: dict[str, Array]) -> PyTree:
        return _strongly_typed(self._reset_env(key_data, fields))

    @partial(jax.jit, static_argnums=0)
    def _step(self, inner: PyTree, action: Array, fields: dict[str, Array]) -> PyTree:
        reward, step = jnp.float32(0), self._step_env
        if self._fast_sums:
            step = with_fast_sums(step)
        for _ in range(self._action_repeat):  # as in Brax's EpisodeWrapper, the last `done` counts
            inner = step(inner, action, fields)
            reward += inner.reward
        return _strongly_typed(inner), reward, inner.done != 0

    def _with(self, fields: dict[str, Array]) -> Any:
        """Return the environment with these fields of its model replaced."""
        if not fields:
            return self.env
        model = models.changed_model(self.model, with_derived_fields(self.model, fields))
        if self._on_warp:
            model = warp.following_poses(model, fields)
        return models.with_model(self.env, self.model, model)

    def check_overrides(self, names: Collection[str]) -> None:
        known = self.default_params.fields
        names = {field_named(name, known) for name in names}
        if names <= self._known_to_be_read:
            return
        fields = {name: known[name] for name in sorted(names - {GYMNAX_LIMIT})}
        if self._on_warp:
            models.refuse_unread(warp.unread_fields(fields, known), self.name, known)

        def first_step(fields: dict[str, Array]) -> PyTree:
            start = self._reset(jax.random.PRNGKey(0), fields)
            return self._step(start, jnp.zeros(self.env.action_size), fields)

        with full_precision():
            jaxpr = call(self.name, "step", jax.make_jaxpr(first_step), fields).jaxpr
        _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        models.refuse_unread(fields.keys() - compress(fields, is_read), self.name, known)
        self._known_to_be_read |= names

    def draw(self, states: Sequence[Timed], params: ModelParams) -> Any:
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
