"""A task that is seen only as a picture."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces

_SIDE = 40
_BACKGROUND, _OBJECT = (30, 60, 120), (250, 200, 40)


class PixelCatch:
    """bsuite's Catch in 40 by 40 RGB bytes. A catch pays 1, and a miss -1."""

    def __init__(self) -> None:
        self._env, self.default_params = gymnax.make("Catch-bsuite")
        self.action_space = self._env.action_space

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(0, 255, (_SIDE, _SIDE, 3), jnp.uint8)

    def reset(self, key: jax.Array, params: Any) -> tuple[jax.Array, Any]:
        board, state = self._env.reset(key, params)
        return _picture(board), state

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
        board, *rest, info = self._env.step(key, state, action, params)
        return _picture(board), *rest, {"final_observation": _picture(info["final_observation"])}


def _picture(board: jax.Array) -> jax.Array:
    is_object = jax.image.resize(board, (_SIDE, _SIDE), "nearest")[..., None] > 0
    return jnp.where(is_object, jnp.array(_OBJECT, jnp.uint8), jnp.array(_BACKGROUND, jnp.uint8))
