"""MuJoCo Playground. `physics.py` has the adapter, which it shares with Brax."""

from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from mujoco_playground import registry

from purejaxppo.envs.protocol import Traits
from purejaxppo.envs.suites.physics import PhysicsAdapter
from purejaxppo.envs.suites.shared import refuse_wrappers
from purejaxppo.envs.wrappers import is_stock

_GROUPS = ("dm_control_suite", "locomotion", "manipulation")
# The modules of the tasks whose reset lets the simulator settle, for 125 to 200 steps.
_SETTLING = (".dm_control_suite.cheetah", ".locomotion.go1.getup", ".locomotion.spot.getup")


def names() -> list[str]:
    # `registry.ALL_ENVS` is fixed at import, so it lacks the tasks from `register_environment`.
    return [name for group in _GROUPS for name in getattr(registry, group).ALL_ENVS]


def build(name: str, **kwargs: Any) -> Any:
    # Playground's default is Warp. Ours is JAX, until the two have been timed on a GPU.
    impl = {"impl": "jax"} if "impl" in registry.get_default_config(name) else {}
    return registry.load(name, config_overrides=impl | kwargs)


def adapt(env: Any) -> PhysicsAdapter:
    refuse_wrappers(env, "mujoco_playground.registry.load")
    settings = env.unwrapped._config
    length, repeat = settings.get("episode_length", 1000), settings.get("action_repeat", 1)
    on_warp = getattr(getattr(env.mjx_model, "impl", None), "value", None) == "warp"
    traits = _traits(env)
    if on_warp and traits.pool == "kept":  # Warp's steps can't be taken apart, as that pool needs
        traits = traits._replace(pool=None)
    # The faster sums round differently, so a task with no pool keeps the bits of earlier releases.
    fast_sums = traits.pool is not None and not on_warp
    adapter = PhysicsAdapter(env, length, repeat, fast_sums=fast_sums, on_warp=on_warp)
    adapter.traits = traits
    return adapter


def _traits(env: Any) -> Traits:
    module = type(env).__module__
    if not is_stock(env, "mujoco_playground"):
        return Traits()
    if module.endswith(_SETTLING):
        return Traits(has_costly_reset=True, pool="kept")
    # A legged robot falls often, and each reset is a pass of the simulator over a large model.
    return Traits(pool="drawn" if ".locomotion." in module else None)


def ppo_arguments(name: str) -> dict[str, Any] | None:
    """Return Playground's settings for Brax's PPO on a task, or None if it has none for it."""
    if name not in registry.ALL_ENVS:  # a user's task, which would get the control suite's settings
        return None
    group = next(x for x in _GROUPS if name in getattr(registry, x).ALL_ENVS)
    settings = import_module(f"mujoco_playground.config.{group}_params")
    try:
        return dict(settings.brax_ppo_config(name).to_dict())
    except ValueError:  # how Playground says that it has none
        return None


def action_repeat(name: str) -> int:
    """Return the simulator steps for each action, in a task's default config."""
    return int(registry.get_default_config(name).get("action_repeat", 1))


def randomizer(name: str) -> Callable[..., Any] | None:
    """Return Playground's domain randomiser for a task, or None if it has none."""
    with redirect_stdout(None):  # it prints if there is none
        found: Callable[..., Any] | None = registry.get_domain_randomizer(name)
    return found
