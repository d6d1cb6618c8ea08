"""MuJoCo Playground. `physics.py` has the adapter, which it shares with Brax."""

from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from typing import Any

import jax
from jax import Array
from mujoco_playground import registry

from purejaxppo.envs.protocol import Traits
from purejaxppo.envs.randomized import Randomizer
from purejaxppo.envs.suites.physics import ModelParams, PhysicsAdapter, PhysicsParams
from purejaxppo.envs.suites.shared import raw_key, refuse_wrappers
from purejaxppo.envs.wrappers import is_stock

# The modules of the tasks whose reset lets the simulator settle, for 125 to 200 steps.
_SETTLING = (".dm_control_suite.cheetah", ".locomotion.go1.getup", ".locomotion.spot.getup")


def names() -> list[str]:
    return list(registry.ALL_ENVS)


def build(name: str, **kwargs: Any) -> Any:
    # The default back end, Warp, shares buffers among environments, so one can't be reset alone.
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
    length, repeat = settings.get("episode_length", 1000), settings.get("action_repeat", 1)
    traits = _traits(env)
    # The faster sums round differently, so a task with no pool keeps the bits of earlier releases.
    adapter = PhysicsAdapter(env, length, repeat, fast_sums=traits.pool is not None)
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
    groups = ("dm_control_suite", "locomotion", "manipulation")
    group = next(x for x in groups if name in getattr(registry, x).ALL_ENVS)
    settings = import_module(f"mujoco_playground.config.{group}_params")
    try:
        return dict(settings.brax_ppo_config(name).to_dict())
    except (ValueError, AttributeError):
        return None


def action_repeat(name: str) -> int:
    """Return the simulator steps for each action, in a task's default config."""
    return int(registry.get_default_config(name).get("action_repeat", 1))


def has_randomizer(name: str) -> bool:
    """Say whether Playground has a domain randomiser for a task."""
    with redirect_stdout(None):  # it prints if there is none
        return registry.get_domain_randomizer(name) is not None


class ModelRandomizer(Randomizer):
    """A task's domain randomiser. Playground calls it once for a run, and we do at every reset.

    It draws fields of the MuJoCo model, and so replaces no field of `env_params`.
    """

    def __init__(self, name: str, adapter: Any) -> None:
        self._randomize, self._model = registry.get_domain_randomizer(name), adapter.env.mjx_model
        if self._randomize is None:
            raise ValueError(
                f"randomize=True can't be used: Playground has no randomiser for {name}."
            )

    def draw(self, key: Array, params: PhysicsParams) -> dict[str, Array]:
        # The randomiser takes a batch of keys. `axes` marks the fields that it gave a batch axis.
        model, axes = self._randomize(self._model, raw_key(key)[None])
        drawn = (jax.tree_util.keystr(path)[1:] for path, _ in jax.tree.leaves_with_path(axes))
        return {name: attrgetter(name)(model)[0] for name in drawn}

    def applied(self, params: PhysicsParams, drawn: dict[str, Array]) -> ModelParams:
        return ModelParams(params.max_steps_in_episode, drawn)
