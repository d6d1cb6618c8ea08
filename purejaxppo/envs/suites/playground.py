"""MuJoCo Playground."""

from typing import Any

from mujoco_playground import registry

from purejaxppo.envs.suites.physics import PhysicsAdapter
from purejaxppo.envs.suites.shared import refuse_wrappers


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def build(name: str, **kwargs: Any) -> Any:
    # Its default, Warp, shares buffers among environments, so that one can't be reset alone.
    impl = {"impl": "jax"} if "impl" in registry.get_default_config(name) else {}
    return registry.load(name, config_overrides=impl | kwargs)


def adapt(env: Any) -> PhysicsAdapter:
    refuse_wrappers(env, "mujoco_playground.registry.load")
    settings = env.unwrapped._config
    if settings.get("impl", "jax") != "jax":
        raise ValueError(
            f"This Playground environment has impl={settings.impl!r}, but only 'jax' can be reset "
            "one environment at a time. Load it with config_overrides={'impl': 'jax'}."
        )
    return PhysicsAdapter(
        env, settings.get("episode_length", 1000), settings.get("action_repeat", 1)
    )
