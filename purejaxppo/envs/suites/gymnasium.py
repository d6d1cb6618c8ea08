"""Gymnasium. Its environments aren't JAX, so `envs/host.py` steps them on the host."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces, vector

from purejaxppo.core.types import PyTree
from purejaxppo.envs.spaces import Box, Discrete


def names() -> list[str]:
    return list(gymnasium.registry)


def build(name: str, **kwargs: Any) -> Any:
    try:
        return gymnasium.make(name, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:  # which say what to install
        raise ValueError(str(error)) from error


class GymnasiumAdapter:
    """It makes vector environments, and speaks of their spaces as the trainer does."""

    auto_reset = False

    def __init__(self, env: Any, make: Callable[[], Any]) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ValueError(
                f"env is a {type(env).__name__}, but the trainer batches environments itself. Pass "
                "a function that makes one."
            )
        self.example, self.make, self.name = env, make, type(env.unwrapped).__name__
        self.time_limit = env.spec and env.spec.max_episode_steps

    def observation_space(self, params: None) -> PyTree:
        return _observed(self.example.observation_space)

    def action_space(self, params: None) -> Any:
        space = self.example.action_space
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape)
            return tuple(Discrete(int(size)) for size in sizes.ravel())
        return Discrete(int(space.n)) if isinstance(space, spaces.Discrete) else space

    def observation_dtypes(self) -> PyTree:
        return _dtypes(self.example.observation_space)

    def vectorized(self, count: int) -> Any:
        """With no automatic reset, a step's observation is the final one, as the trainer needs."""
        mode = vector.AutoresetMode.DISABLED
        return vector.SyncVectorEnv([self.make] * count, copy=False, autoreset_mode=mode)

    def own_actions(self, actions: PyTree) -> Any:
        """Return a batch of actions as the environment's space has them."""
        space = self.example.action_space
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            actions = np.stack(actions, axis=-1).reshape(-1, *space.shape)
        if isinstance(space, spaces.Tuple):
            return actions
        return (actions + getattr(space, "start", 0)).astype(space.dtype)


def _observed(space: Any) -> PyTree:
    if isinstance(space, spaces.Dict):
        return {name: _observed(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_observed, space))
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return Box(0, getattr(space, "nvec", 2) - 1, space.shape)
    return space


def _dtypes(space: Any) -> PyTree:
    if isinstance(space, Mapping):
        return {name: _dtypes(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_dtypes, space))
    return jax.dtypes.canonicalize_dtype(space.dtype)
