"""Brax."""

from typing import Any

import brax.envs

from purejaxppo.envs.suites.physics import PhysicsAdapter
from purejaxppo.envs.suites.shared import refuse_wrappers

_EPISODE_LENGTH = 1000  # the default of brax.envs.create


def names() -> list[str]:
    return list(brax.envs._envs)


def build(name: str, **kwargs: Any) -> Any:
    if "episode_length" in kwargs:
        raise ValueError("set the time limit with env_params={'max_steps_in_episode': ...}.")
    return brax.envs.get_environment(name, **kwargs)


def adapt(env: Any) -> PhysicsAdapter:
    refuse_wrappers(env, "brax.envs.get_environment")
    return PhysicsAdapter(env, _EPISODE_LENGTH)
