"""Small environments, each of which needs one feature of the trainer."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import spaces


class PixelCatch:
    """bsuite's Catch, seen as 40 by 40 RGB bytes. A catch pays 1, and a miss -1."""

    def __init__(self) -> None:
        self._env, self.default_params = gymnax.make("Catch-bsuite")
        self.action_space = self._env.action_space

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(0, 255, (40, 40, 3), jnp.uint8)

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, Any]:
        board, state = self._env.reset(key, params)
        return _picture(board), state

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
        board, *rest, info = self._env.step(key, state, action, params)
        return _picture(board), *rest, {"final_observation": _picture(info["final_observation"])}


def _picture(board: jax.Array, shape: tuple[int, int] = (40, 40)) -> jax.Array:
    is_object = jax.image.resize(board, shape, "nearest")[..., None] > 0
    return jnp.where(is_object, jnp.uint8([250, 200, 40]), jnp.uint8([30, 60, 120]))


class EncodersOnly:
    """gymnax's CartPole, whose actor sees the two positions. The speeds are privileged."""

    auto_reset = False

    def __init__(self) -> None:
        self._env, self.default_params = gymnax.make("CartPole-v1")
        self.action_space = self._env.action_space

    def observation_space(self, params: Any) -> dict[str, spaces.Box]:
        return dict.fromkeys(("state", "privileged"), spaces.Box(-jnp.inf, jnp.inf, (2,)))

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, Any]:
        obs, state = self._env.reset(key, params)
        return {"state": obs[::2], "privileged": obs[1::2]}, state

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
        obs, *rest, _ = self._env.step(key, state, action, params)
        return {"state": obs[::2], "privileged": obs[1::2]}, *rest, {}


class CatchParams(struct.PyTreeNode):
    columns: int = 5  # that the ball may fall in, counted from the left


class Catch:
    """bsuite's Catch, on a board of 10 rows and 5 columns. A catch pays 1, and a miss -1."""

    auto_reset, default_params = False, CatchParams()

    def __init__(self) -> None:
        self._env, self._params = gymnax.make("Catch-bsuite")
        self.action_space, self.observation_space = (
            self._env.action_space,
            self._env.observation_space,
        )

    def reset(self, key: jax.Array, params: CatchParams) -> tuple[jax.Array, Any]:
        _, state = self._env.reset_env(key, self._params)
        state = state.replace(ball_x=jax.random.randint(key, (), 0, params.columns))
        return self._seen(state), state

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: CatchParams) -> Any:
        _, state, reward, done, _ = self._env.step_env(key, state, action, self._params)
        return self._seen(state), state, reward, done, False, {}

    def _seen(self, state: Any) -> jax.Array:
        return self._env.get_obs(state)


class DarkCatch(Catch):
    """Catch as 20 by 10 RGB bytes, in which the ball shows only before the first step."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = lambda params: spaces.Box(0, 255, (20, 10, 3), jnp.uint8)

    def _seen(self, state: Any) -> jax.Array:
        is_lit = (state.time == 0) | (jnp.arange(10)[:, None] == 9)
        board = super()._seen(state.replace(ball_y=jnp.minimum(state.ball_y, 8)))
        return _picture(board * is_lit, (20, 10))
