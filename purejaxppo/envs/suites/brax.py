"""Brax. `physics.py` has the adapter, which it shares with MuJoCo Playground."""

from typing import Any

import brax.envs

from purejaxppo.config import checks
from purejaxppo.envs.suites.physics import PhysicsAdapter
from purejaxppo.envs.suites.shared import refuse_wrappers

_EPISODE_LENGTH = 1000  # the default of brax.envs.create


def names() -> list[str]:
    return list(brax.envs._envs)


def build(name: str, action_repeat: int = 1, **kwargs: Any) -> Any:
    if "episode_length" in kwargs:
        raise ValueError("set the time limit with env_params={'max_steps_in_episode': ...}.")
    env = brax.envs.get_environment(name, **kwargs)
    repeat = checks.count("action_repeat", action_repeat)
    return env if repeat == 1 else PhysicsAdapter(env, _EPISODE_LENGTH, repeat)


def adapt(env: Any) -> PhysicsAdapter:
    refuse_wrappers(env, "brax.envs.get_environment")
    return PhysicsAdapter(env, _EPISODE_LENGTH)
